"""A printed config stands for its name, and a hint works with the config that it is shown with."""

import pytest
from helpers import ROOT

from trl_unlearn import UserError
from trl_unlearn.configs.loading import METHODS, bundled, load_config, schema_keys, to_yaml

SOURCE, RATIO = "transfer.source.id=CartPole-v1", "transfer.density_ratio.method="
OVERRIDES = [
    "",
    "steps=4096 seed=3",
    "data.path=a.csv",
    "data.path=a.csv data.actions=3",
    "env.id=Acrobot-v1",
    SOURCE,
    'transfer.sources=[{"path":"a.csv"}]',
    "transfer.start=runs/first",
    f"{SOURCE} {RATIO}kernel",
    f"{SOURCE} transfer.mode=darc",
    "mentor.id=env",
    "mentor.id=terminal",
    "mentor.run=runs/teacher",
    "reward.sparsity=null",
    "privacy.epsilon=null",
    "network.hidden=[8]",
]


def outcome(config, overrides):
    try:
        return load_config(config, [each for each in overrides.split(" ") if each])
    except UserError as error:
        return str(error)


@pytest.mark.parametrize("name", bundled())
def test_a_printed_config_is_its_name_under_any_overrides(command, tmp_path, name):
    (printed := tmp_path / "printed.yaml").write_text(command("configs", name)[1])
    assert printed.read_text().count(":") >= len(schema_keys(type(load_config(name))))
    for overrides in OVERRIDES:
        assert outcome(printed, overrides) == outcome(name, overrides), overrides
    # Another method refuses the keys that it lacks, and is never given other values.
    for switch in (f"method={method}" for method in METHODS):
        if not isinstance(found := outcome(printed, switch), str):
            assert found == outcome(name, switch), switch


def test_a_runs_config_keeps_what_was_derived(tmp_path):
    (stored := tmp_path / "config.yaml").write_text(to_yaml(load_config("dqn", SOURCE)))
    config = load_config(stored)
    assert (config.transfer.mode, config.dqn.n_step) == ("align", 3)


@pytest.mark.parametrize("hint", [f"{RATIO}kernel", f"{RATIO}classifier", "transfer.mode=darc"])
def test_dqn_takes_a_density_ratio(train, hint):
    run = train("dqn", SOURCE, hint, "steps=20", "eval.every=0", "device=cpu")
    assert load_config(run / "config.yaml").dqn.n_step == 1


@pytest.mark.parametrize(
    ("page", "config", "hint"),
    [
        ("tables", "bayes_logistic", "model.task=regression"),
        ("tables", "bayes_logistic", "network.hidden=[32,16]"),
        ("tables", "bayes_gp", "unlearning.keep_rows=false"),
        ("methods/bayes", "bayes_gp", "unlearning.relearn=false"),
        (
            "reference/environments",
            "chain_agent reward.run=votes",
            "reward.features=observation_action",
        ),
        ("methods/mentor", "ask_for_help_track", "env.kwargs.half_width=0.04"),
        ("mentor", "ask_for_help_track", "mentor.id=terminal"),
        ("mentor", "ask_for_help_track", "mentor.run=runs/teacher"),
        ("mentor", "chain_agent", "mentor.run=runs/teacher"),
        ("methods/noisy", "exact_riverswim", "unlearning.release=epochs"),
        ("methods/noisy", "exact_riverswim", "unlearning.rho=null"),
        ("votes", "reward_text", "reward.sparsity=50 privacy.clip=0.5"),
        ("methods/rewards", "reward_text", "reward.length_feature=true"),
        ("votes", "reward_lora", "reward.tune=full"),
        ("votes", "reward_sparse", "reward.sparsity=null"),
        ("votes", "reward_sparse reward.sparsity=null", "network.hidden=[64]"),
        ("methods/rewards", "reward_sparse privacy.unit=label", "privacy.delta=0"),
        ("methods/rwt", f"rwt_dqn_cartpole {RATIO}kernel", "dqn.n_step=1"),
        ("simulators", "rwt_dqn_grid", "transfer.mode=pool"),
    ],
)
def test_a_hint_in_the_docs_suits_its_config(page, config, hint):
    assert f"{hint}`" in (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    load_config(*config.split(), hint.split())
