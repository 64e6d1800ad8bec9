import pytest
from helpers import TINY

import trl_unlearn
from trl_unlearn.configs.loading import bundled, load_config, with_every_key
from trl_unlearn.methods.reward.plans import eval_period
from trl_unlearn.store.events import read_curve

AGENTS = [name for name in bundled() if load_config(name).value_of("eval.episodes")]


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("steps", [400, 12_345, 1_000_000])
def test_every_bundled_agent_has_some_twenty_evaluations(name, steps):
    for source in (name, with_every_key(name)):
        assert steps / load_config(source, {"steps": steps}).eval.every == pytest.approx(20, 0.01)


@pytest.mark.parametrize(
    ("name", "overrides", "every", "keep_best"),
    [
        ("dqn", [], 5_000, True),
        ("dqn", ["steps=7"], 1, True),
        ("dqn", ["eval.every=7", "eval.keep_best=false"], 7, False),
        ("dqn", ["eval.every=0"], 0, False),
        ("dqn", ["eval.every=null", "eval.keep_best=null"], 5_000, True),
        ("dqn", ["method=sharded"], 5_000, False),
        ("dqn", ["method=logged"], 5_000, False),
        ("dqn", ["mentor.id=env"], 5_000, False),
        ("dqn", ["mentor.id=env", "eval.keep_best=true"], 5_000, True),
        ("dqn", ["mentor.id=terminal"], 0, False),
        ("dqn", ["reward.run=runs/reward"], 5_000, False),
        ("rwt_tabular_grid", [], 64, False),
        ("ask_for_help_track", [], 2_500, False),
        ("ask_for_help_track", ["mentor.regret=false"], 0, False),
        ("ask_for_help_track", ["mentor.id=terminal"], 0, False),
    ],
)
def test_the_defaults_follow_the_rest_of_the_config(name, overrides, every, keep_best):
    for source in (name, with_every_key(name)):
        keys = load_config(source, overrides).eval
        assert (keys.every, keys.keep_best) == (every, keep_best)


def test_a_longer_run_keeps_the_period_that_it_began_with(train):
    run = train("dqn", TINY, "method=sharded", "eval.every=null", "unlearning.shards=2", "steps=64")
    trl_unlearn.resume(run, steps=160)
    assert [step for step in read_curve(run, "eval/return") if step] == list(range(4, 161, 4))


@pytest.mark.parametrize(
    ("name", "overrides", "every"),
    [
        ("reward_text", [], 5),
        ("reward_sparse", [], 3),
        ("reward_lora", ["steps=400"], 20),
        ("reward_lora", ["eval.every=0"], 0),
        ("bayes_logistic", [], 1),
        ("bayes_logistic", ["model.posterior=flow"], 20),
    ],
)
def test_a_supervised_run_is_evaluated_as_often(name, overrides, every):
    for source in (name, with_every_key(name)):
        assert load_config(source, overrides).eval.every == every


def test_a_stored_private_run_makes_no_more_evaluations_than_it_planned():
    stored = load_config({"method": "reward", "eval": {"every": None}}, stored=True)
    assert eval_period(stored) == 10
