"""Both attacks stay under the claim, and go over it when the mechanism or a file leaks."""

import json
import math

import numpy as np
import pytest
from reward_helpers import DENSE, FEATURE_CASES, SMALL, tiny_text

from trl_unlearn import audit
from trl_unlearn.methods.reward import building, plans
from trl_unlearn.ops.auditing import epsilon_lower_bound
from trl_unlearn.privacy import accounting, pair_gradients, scales
from trl_unlearn.rewards import held_out, sparse

pytestmark = pytest.mark.usefixtures("seeded_noise")


@pytest.fixture
def canaries_alone(monkeypatch):
    """The attack on files takes seconds, and has tests of its own."""
    monkeypatch.setattr("trl_unlearn.methods.reward.audit.audit_files", lambda *_: None)


@pytest.mark.usefixtures("canaries_alone")
@pytest.mark.parametrize("case", FEATURE_CASES)
def test_under_the_claim_and_over_it_without_noise(train, case):
    result = audit(train("reward_sparse", SMALL, *FEATURE_CASES[case], "steps=3"), trials=200)
    assert result["lower_bound"] <= result["epsilon"] < result["lower_bound_without_noise"]
    assert not result["refuted"]


@pytest.mark.usefixtures("canaries_alone")
@pytest.mark.parametrize(("case", "module"), [("pursuit", sparse), ("dense", pair_gradients)])
def test_a_missing_clip_is_refuted(train, monkeypatch, case, module):
    run = train("reward_sparse", SMALL, *FEATURE_CASES[case], "steps=3")
    monkeypatch.setattr(module, "clipping_factor", lambda norm, _: norm * 0 + 1)
    assert audit(run, trials=200)["refuted"]


@pytest.mark.usefixtures("canaries_alone")
def test_a_support_chosen_without_noise_is_refuted(train, monkeypatch):
    run = train("reward_sparse", SMALL, "reward.sparsity=3", "steps=3")
    monkeypatch.setattr(
        sparse, "gumbel_top_k", lambda scores, count, *_: np.argsort(-scores, kind="stable")[:count]
    )
    assert audit(run, trials=400)["refuted"]


@pytest.mark.usefixtures("canaries_alone")
def test_too_little_noise_is_refuted_by_the_command(train, command, monkeypatch):
    assert "The claim stands" in command("audit", train("reward_sparse", SMALL, DENSE))[1]
    calibrate = accounting.calibrate
    monkeypatch.setattr(accounting, "calibrate", lambda *how: calibrate(*how) / 10)
    status, out, _ = command(
        "audit", train("reward_sparse", SMALL, DENSE, "eval.every=0"), "--json"
    )
    assert (status, json.loads(out)["refuted"]) == (1, True)


@pytest.mark.usefixtures("canaries_alone")
def test_a_scaling_that_shows_one_unit_is_refuted(train, tmp_path, monkeypatch):
    chosen, rejected = np.random.default_rng(0).normal(size=(2, 50, 3))
    np.savez(path := tmp_path / "votes.npz", chosen=chosen, rejected=rejected)
    run = train("reward_sparse", DENSE, "steps=2", {"data.path": str(path)})
    result = audit(run, trials=256)
    assert result["scaling_lower_bound"] <= result["epsilon"]
    assert not result["refuted"]
    wrong_variants = {
        "noisy_exponents": lambda first, second, *_: (scales.exponent_counts(first, second), 0),
        "common_bins": lambda bins, *_: np.unique(bins, return_counts=True),
    }
    for name, wrong in wrong_variants.items():
        with monkeypatch.context() as patch:
            patch.setattr(scales, name, wrong)
            assert audit(run, trials=256)["refuted"]


def test_the_public_files_do_not_tell_who_took_part(train, caplog):
    run = train("reward_sparse", SMALL, "steps=3")
    caplog.clear()
    result = audit(run, trials=100)
    assert result["files"]["lower_bound"] <= result["files"]["epsilon"]
    assert not result["refuted"]
    assert "too few" not in caplog.text


def refuted_by(run):
    result = audit(run, trials=100)
    assert result["refuted"]
    assert result["lower_bound"] <= result["epsilon"]  # The canaries alone see nothing.
    return result["files"]["telling"]


def test_an_exact_count_is_refuted(train, monkeypatch):
    monkeypatch.setattr(plans, "noisy_count", lambda count, *_: count)
    assert refuted_by(train("reward_sparse", SMALL, "steps=3", "eval.every=0"))


@pytest.mark.slow
def test_an_exact_held_out_metric_is_refuted(train, monkeypatch):
    monkeypatch.setattr(held_out, "sensitivity", lambda *_: 0.0)
    assert "eval/" in refuted_by(train("reward_sparse", SMALL, "steps=3", "privacy.unit=label"))


@pytest.mark.slow
def test_exact_text_statistics_are_refuted(train, tiny_model, monkeypatch):
    monkeypatch.setattr(
        building,
        "_shown_counts",
        lambda _, exact: {"train": {"distinct_texts": exact["train"]["distinct_texts"]}},
    )
    run = train("reward_text", tiny_text(tiny_model("bert")), "batch_size=null")
    assert "texts" in refuted_by(run)


def test_the_bound_is_close_under_a_known_epsilon():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        present = rng.random(20_000) < 0.5
        told = present ^ (rng.random(20_000) < 1 / (1 + math.e))
        assert 0.85 < epsilon_lower_bound(told.astype(float), present, 0) < 1
