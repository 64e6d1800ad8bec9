"""That a private run's claim is true wherever it is stated, and is refused where it cannot be."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import yaml
from helpers import TESTS, summary
from reward_helpers import tiny_text

import trl_unlearn
from trl_unlearn import RunError, UserError, export, forget, resume
from trl_unlearn.cli import printing
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core.state import load_state
from trl_unlearn.methods.reward import building, plans
from trl_unlearn.privacy.dp_sgd import DenseEstimator
from trl_unlearn.privacy.labels import Labels
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.rewards import learner
from trl_unlearn.unlearning.receipt_text import receipt_text

pytestmark = pytest.mark.usefixtures("seeded_noise")

QUICK = {"method": "reward", "device": "cpu", "steps": 2}


def votes(path, users, seed=0):
    chosen, rejected = np.random.default_rng(seed).normal(size=(2, len(users), 3))
    np.savez(path, chosen=chosen, rejected=rejected, user_id=users)
    return path


@pytest.fixture
def data(tmp_path):
    return {"data.path": votes(tmp_path / "votes.npz", np.arange(40) // 2)}


def in_words(receipt):
    return " ".join(receipt_text(receipt).split())


def test_a_config_cannot_leave_its_plan_before_the_first_checkpoint(tmp_path, data, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(DenseEstimator, "update", fail)
        with pytest.raises(RunError):
            trl_unlearn.train(QUICK, data, out=run)
    stored = yaml.safe_load((run / "config.yaml").read_text())

    def resume_with(section, **edit):
        (run / "config.yaml").write_text(yaml.safe_dump(stored | {section: stored[section] | edit}))
        return resume(run)

    for section, edit in [
        ("privacy", {"unit": "pair"}),
        ("privacy", {"epsilon": None}),
        ("eval", {"every": 99}),
        ("reward", {"sparsity": 1}),
        ("data", {"test_is_public": True}),
    ]:
        with pytest.raises(UserError, match=f"{section} changed in the config since the privacy"):
            resume_with(section, **edit)
    assert summary(resume_with("reward", micro_batch=1))["finished"]


@pytest.mark.parametrize("epsilon", [None, 8])
def test_a_backbones_privacy_is_stated_beside_the_runs_own(train, tiny_model, capsys, epsilon):
    def text_run(backbone, budget):
        settings = {"batch_size": None, "steps": 1, "eval.every": 0, "privacy.epsilon": budget}
        return train("reward_text", tiny_text(backbone), settings, "privacy.unit=user")

    parent = text_run(tiny_model("bert"), epsilon)
    child, before = text_run(export(parent), 0.5), summary(parent)["privacy"]["epsilon"]
    receipt = in_words(forget(child, "3", retrain=True))
    printing.run(child, False)
    printed, model = capsys.readouterr().out, load_state(child / "model.safetensors")
    for stated in (summary(child)["privacy"], model["privacy"]):
        assert "this run's alone" in stated["scope"]
        whole = stated["with_backbones"]
        assert (whole and whole["epsilon"]) == (before and before + stated["epsilon"])
    if epsilon:
        assert f"Privacy: epsilon {whole['epsilon']:.4g} and delta 2e-07 with its back" in printed
        total = re.search(f"has epsilon {before + 0.5:.4g}, .* epsilon ([\\d.]+) ", receipt)[1]
        assert float(total) == pytest.approx(before + 0.5 * 2**0.5, abs=0.02)
        assert "whatever a backbone learned" not in (export(child) / "README.md").read_text()
    else:
        assert "Privacy: none is claimed for anyone in its backbone's data" in printed
        assert "No privacy is claimed for those people" in receipt


@pytest.mark.parametrize("key", ["data.path", "data.test_path"])
def test_ids_that_may_be_one_person_or_two_must_be_settled(train, data, tmp_path, monkeypatch, key):
    data[key] = votes(tmp_path / "alike.npz", ["aB3", "Ab3", "Ab3", "c"])
    with pytest.raises(UserError, match=r"'Ab3', 'aB3'.* data\.exact_spelling=true"):
        train(QUICK, data)
    train(QUICK, data, "privacy.unit=pair")
    run = train(QUICK, data, "data.exact_spelling=true")
    seen, people = [], building._people
    monkeypatch.setattr(building, "_people", lambda *how: seen.append(people(*how)) or seen[-1])
    forget(run, "c", retrain=True)
    assert seen[-1].owners.tolist() == [0, 1, 1]


def test_warnings_that_name_ids_are_said_to_be_outside_the_claim(train, data, caplog):
    run = train(QUICK, data, {"exclude_users": ["zoe"]})
    assert "zoe" in caplog.text
    assert "warnings and errors about the data" in str(summary(run)["privacy"]["not_covered"])


def test_the_total_over_seeds_is_stated_beside_one_models(train, data, capsys):
    run = train(QUICK, data, "seeds=[0,1,2]")
    stated = summary(run)["privacy"]
    assert stated["epsilon"] == pytest.approx(2, 1e-3)
    assert stated["all_seeds"] == pytest.approx({"seeds": 3, "epsilon": 6, "delta": 3e-7}, 1e-3)
    printing.run(run, False)
    printed = capsys.readouterr().out
    assert re.search(r"All 3 spend epsilon (6|5\.99\d) ", printed)
    assert "in seed_0/private/counts.json" in printed
    text = in_words(forget(run, "3", retrain=True))
    assert "If the earlier model was released too, that comes to epsilon 2.8" in text
    assert re.search(
        r"spend epsilon 6, and with the earlier ones epsilon 8.\d+ and delta 6e-07", text
    )


def test_the_training_votes_cannot_be_declared_public_under_another_name(train, data, tmp_path):
    with np.load(data["data.path"]) as arrays:
        np.savez(tmp_path / "copy", **{key: arrays[key][::-1] for key in ("chosen", "rejected")})
    public = data | {"data.test_is_public": True}
    with pytest.raises(UserError, match="would declare the training file public"):
        train(QUICK, public, {"data.test_path": tmp_path / "copy.npz"})
    train(QUICK, public, {"data.test_path": votes(tmp_path / "other.npz", np.arange(40), 1)})


def test_the_same_flipped_labels_give_the_same_bits(train, tmp_path, monkeypatch):
    def weights(sign):
        def labels(*how):
            flipped = Labels(*how)
            flipped.signs[:], flipped.signs[7::5] = 1, sign
            return flipped

        pairs = np.random.default_rng(1).normal(size=(2, 40, 3))
        pairs[:, 7::5] = pairs[::sign, 7::5].copy()
        np.savez(tmp_path / "votes", chosen=pairs[0], rejected=pairs[1])
        monkeypatch.setattr(learner, "Labels", labels)
        settings = {"data.path": tmp_path / "votes.npz", "network.hidden": [8], "steps": 5}
        run = train(QUICK, settings, "privacy.unit=label")
        return load_state(run / "model.safetensors")["weights"]

    torch.testing.assert_close(weights(1), weights(-1), rtol=0, atol=0)


def test_a_card_says_how_rough_its_count_is_and_what_its_metrics_average(train, data):
    run = train(QUICK, data, {"data.test_path": data["data.path"], "privacy.epsilon": 0.1})
    card = (export(run) / "README.md").read_text()
    least, most = re.search(r"true one is between (\d+) and ([\d,]+)", card).groups()
    assert int(least) <= 20 < int(most.replace(",", ""))
    assert "likely to be mostly noise" in card
    assert "They are means over people" in card


def test_too_small_a_batch_is_not_blamed_on_too_few_people(caplog):
    def warning(units):
        caplog.clear()
        config = load_config(QUICK, {"batch_size": 8, "network.hidden": [9]})
        plan = Plan("dp_sgd", "user", 8, 1e-7, units, 40, 8 / units, 1, None, noise=0.6)
        plans.warn_of_the_plan(plan, config, 10_000)
        return caplog.text

    assert "batch_size=8 is too small" in warning(100_000)
    (needed,) = {re.search(r"needs about (\d+)", warning(units))[1] for units in (20, 200)}
    assert "batch_size=8 is too small" in warning(int(needed))
    assert "(network.hidden)" in warning(20)


def test_the_only_held_out_voter_can_be_forgotten(train, data, tmp_path):
    run = train(QUICK, data, {"data.test_path": votes(tmp_path / "test.npz", [3] * 5)})
    for user in ("3", "4"):
        assert forget(run, user, retrain=True)["guarantee"] == "exact"
        assert summary(run)["metrics"].keys() == {"privacy/epsilon"}
    with pytest.raises(UserError, match="has no held-out votes left"):
        trl_unlearn.eval(run)


def test_a_run_without_a_file_of_counts_does_not_point_to_one(tmp_path, capsys):
    run = shutil.copytree(TESTS / "stored_runs/format_1_reward_sparse", tmp_path / "run")
    printing.run(run, False)
    assert "counts.json" not in capsys.readouterr().out


def test_only_our_own_checksums_are_verified_in_a_backbone(train, tiny_model, tmp_path):
    def text_run(backbone):
        return train("reward_text", tiny_text(backbone), "privacy.epsilon=null", "steps=1")

    theirs = shutil.copytree(tiny_model("bert"), tmp_path / "theirs")
    foreign = json.dumps({"files": {"config.json": "an md5"}, "checksum": "another"})
    (theirs / "checksums.json").write_text(foreign)
    run = text_run(theirs)
    for ours in (exported := export(run), run / "backbone"):
        (ours / "checksums.json").write_text(foreign)
    for use in (lambda: text_run(exported), lambda: trl_unlearn.load(run)):
        with pytest.raises(UserError, match=r"checksums\.json is damaged"):
            use()
