"""`exact_aligned` with `privacy.epsilon`."""

import dataclasses

import numpy as np
import pytest
from align_helpers import aligned, people_rows
from docs_helpers import swings
from forgetting_helpers import write_csv
from helpers import model_bytes, slow, stop_at, summary

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.alignment import private
from trl_unlearn.configs.aligned import GapPrivacySection
from trl_unlearn.core.errors import NeedsConsentError
from trl_unlearn.methods.aligned import calibration
from trl_unlearn.methods.aligned.private_audit import canary_scores
from trl_unlearn.ops.auditing import epsilon_lower_bound
from trl_unlearn.privacy.accounting import gaussian_epsilon

pytestmark = pytest.mark.usefixtures("seeded_noise")


@pytest.fixture
def on(train, tmp_path):
    def run(people, *overrides, **options):
        keys = aligned(tmp_path / "log.csv", people_rows(people))
        return train(keys, "privacy.epsilon=1", *overrides, **options)

    return run


def test_it_finds_the_gap_within_its_budget_and_shows_nothing_else_of_people(on, monkeypatch):
    made, mean = [], private.Releases.mean
    monkeypatch.setattr(private.Releases, "mean", lambda *call: made.append(1) or mean(*call))
    found = summary(on(500))
    stated = found["privacy"]
    spent = gaussian_epsilon(stated["noise"], len(made), stated["delta"]) + stated["count_epsilon"]
    assert 0.99 < spent == pytest.approx(stated["epsilon"])
    assert stated["epsilon"] <= 1
    assert stated["units"] != 500
    assert found["metrics"]["gap_moved/input_1"] == pytest.approx(0.05, rel=0.2)
    families = {tag.partition("/")[0] for tag in found["metrics"]}
    assert families == {"eval", "train", "time", "privacy", "gap_moved"}
    assert "unlearning" not in found


def test_a_reward_too_far_to_reach_is_refused(train, tmp_path):
    rows = [row | {"reward": -10 * row["reward"]} for row in people_rows(400)]
    with pytest.raises(UserError, match="too far from the simulator for a private fit"):
        train(aligned(tmp_path / "log.csv", rows), "privacy.epsilon=3")


def test_a_log_that_no_gap_explains_is_refused(train, tmp_path):
    rows = people_rows(400)
    for row, speed in zip(rows, np.random.default_rng(0).normal(size=len(rows)), strict=True):
        row["next_obs_1"] = speed
    with pytest.raises(UserError, match="too far from the simulator for a private fit"):
        train(aligned(tmp_path / "log.csv", rows), "privacy.epsilon=3")


def test_a_second_fit_says_if_it_is_poor(on, caplog):
    run = on(10)
    caplog.clear()
    trl_unlearn.forget(run, "p3", retrain=True)
    assert "no gap stands out from the noise" in caplog.text


def test_too_few_people_move_nothing_and_are_told_so(on, caplog):
    assert not summary(on(10))["metrics"]["gap_moved/input_1"]
    assert "no gap stands out from the noise" in caplog.text


def test_resuming_draws_no_more_noise(on, monkeypatch):
    run = on(20, callback=stop_at(24))
    stored = (run / "private" / "inputs" / "gap.safetensors").read_bytes()
    monkeypatch.setattr(private.Releases, "mean", None)
    assert summary(trl_unlearn.resume(run))["finished"]
    assert (run / "private" / "inputs" / "gap.safetensors").read_bytes() == stored


def test_a_deletion_keeps_the_agent_or_is_a_second_fit_that_is_counted(on, tmp_path):
    run = on(20)
    before = model_bytes(run)
    assert trl_unlearn.forget(run, "p2")["certified"]["epsilon"] == 1
    assert model_bytes(run) == before
    assert b'"p2"' not in (run / "private" / "log.safetensors").read_bytes()
    with pytest.raises(UserError, match="spend a private run's epsilon again"):
        trl_unlearn.add(run, tmp_path / "log.csv")
    assert 2**0.5 < trl_unlearn.forget(run, "p3", retrain=True)["privacy"]["total_epsilon"] < 1.5
    assert model_bytes(run) != before
    card = (trl_unlearn.export(run) / "README.md").read_text()
    assert "Differentially private for each **user**" in card
    assert "the total: **ε = 1.4" in card


def test_a_simulator_that_people_pay_leaves_nothing_to_certify(train, tmp_path):
    votes = {"data.generate": {"env": "Pendulum-v1", "pairs": 20, "users": 4}}
    paying = train({"method": "reward", "steps": 1, "privacy.epsilon": None}, votes)
    paid = {"run": str(paying), "task": "Pendulum-v1"}
    keys = {"transfer.source": {"id": "trl_unlearn/LearnedReward-v0", "kwargs": paid}}
    keys |= {"data.path": write_csv(tmp_path / "log.csv", swings(["p3", "p4"])), "steps": 2}
    run = train("exact_aligned", keys, "privacy.epsilon=1", "transfer.survey=256", "eval.every=0")
    with pytest.raises(NeedsConsentError):
        trl_unlearn.forget(run, "p3")


def test_a_log_without_ids_is_refused(train, tmp_path):
    rows = [{k: v for k, v in row.items() if k != "user_id"} for row in people_rows(9)]
    with pytest.raises(UserError, match="could not be for each person"):
        train(aligned(tmp_path / "log.csv", rows), "privacy.epsilon=1")


@pytest.mark.parametrize("fault", [None, "no clipping", "too little noise"])
def test_the_canary_refutes_only_a_broken_mechanism(fault, monkeypatch):
    plan = calibration.make_plan(GapPrivacySection(epsilon=0.5), 100, np.random.default_rng(0))
    if fault == "no clipping":
        monkeypatch.setattr(private, "clipped_sum", lambda rows, _bound: rows.sum(0))
    elif fault:
        plan = dataclasses.replace(plan, noise=plan.noise / 30)
    present = np.arange(200) % 2 == 0
    bound = epsilon_lower_bound(canary_scores(plan, present), present, plan.delta)
    assert (bound > 0.5) == bool(fault)


@pytest.mark.parametrize("leaks", [slow(False), slow(True)])
def test_the_audit_reads_the_public_files(on, monkeypatch, leaks):
    run, calibrate = on(20), calibration.calibrate

    def leaking(task, seed):
        found = calibrate(task, seed)
        return dataclasses.replace(found, metrics=found.metrics | {"train/rows": len(task.log)})

    if leaks:
        monkeypatch.setattr("trl_unlearn.methods.aligned.building.calibrate", leaking)
    assert trl_unlearn.audit(run, trials=200)["audit"]["passed"] is not leaks
