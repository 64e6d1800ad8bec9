"""Canaries stay under the claim, and go over it when the mechanism is broken."""

import json
import math

import numpy as np
import pytest
from reward_helpers import DENSE, FEATURE_CASES, SMALL

from trl_unlearn import audit
from trl_unlearn.ops import accounting
from trl_unlearn.ops.auditing import epsilon_lower_bound
from trl_unlearn.rewards import comparisons, sparse

pytestmark = pytest.mark.usefixtures("seeded_noise")


@pytest.mark.parametrize("case", FEATURE_CASES)
def test_under_the_claim_and_over_it_without_noise(train, case):
    result = audit(train("reward_sparse", SMALL, *FEATURE_CASES[case], "steps=3"), trials=200)
    assert result["lower_bound"] <= result["epsilon"] < result["lower_bound_without_noise"]
    assert not result["refuted"]


@pytest.mark.parametrize(("case", "module"), [("pursuit", sparse), ("dense", comparisons)])
def test_a_missing_clip_is_refuted(train, monkeypatch, case, module):
    run = train("reward_sparse", SMALL, *FEATURE_CASES[case], "steps=3")
    monkeypatch.setattr(module, "clipping_factor", lambda norm, _: norm * 0 + 1)
    assert audit(run, trials=200)["refuted"]


def test_a_support_chosen_without_noise_is_refuted(train, monkeypatch):
    run = train("reward_sparse", SMALL, "reward.sparsity=3", "steps=3")
    monkeypatch.setattr(
        sparse, "gumbel_top_k", lambda scores, count, *_: np.argsort(-scores, kind="stable")[:count]
    )
    assert audit(run, trials=400)["refuted"]


def test_too_little_noise_is_refuted_by_the_command(train, command, monkeypatch):
    assert "The claim stands" in command("audit", train("reward_sparse", SMALL, DENSE))[1]
    calibrate = accounting.calibrate
    monkeypatch.setattr(accounting, "calibrate", lambda *how: calibrate(*how) / 10)
    status, out, _ = command(
        "audit", train("reward_sparse", SMALL, DENSE, "eval.every=0"), "--json"
    )
    assert (status, json.loads(out)["refuted"]) == (1, True)


def test_the_bound_is_close_under_a_known_epsilon():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        present = rng.random(20_000) < 0.5
        told = present ^ (rng.random(20_000) < 1 / (1 + math.e))
        assert 0.85 < epsilon_lower_bound(told.astype(float), present, 0) < 1
