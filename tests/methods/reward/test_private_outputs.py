"""Whom a private reward run protects, and that what it shows of the data is paid for."""

import dataclasses
import json
import math
import shutil

import numpy as np
import pytest
import torch
from helpers import TESTS, contents, curves, stop_at, summary
from hypothesis import given
from hypothesis import strategies as st
from reward_helpers import weights_of
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import trl_unlearn
from trl_unlearn import RunError, export, load, resume
from trl_unlearn.core import seeding
from trl_unlearn.core.format_1 import privacy as format_1
from trl_unlearn.methods.reward import building, plans
from trl_unlearn.privacy.labels import Labels
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.rewards import held_out, learner
from trl_unlearn.store import checkpoints

pytestmark = pytest.mark.usefixtures("seeded_noise")

QUICK = {"device": "cpu", "steps": 6, "reward.sparsity": 2}


def votes(path, users, seed=0):
    """On four features, of which the first decides nine votes in ten."""
    rng = np.random.default_rng(seed)
    chosen = rng.choice([-0.1, 0.1], (len(users), 4))
    chosen[:, 0] = rng.choice([1, -1], len(users), p=[0.9, 0.1])
    np.savez(path, chosen=chosen, rejected=0 * chosen, user_id=users)
    return path


@pytest.fixture
def files(tmp_path):
    """The same 3,001 people vote in both."""
    people = np.arange(6000) % 3001
    paths = {"path": tmp_path / "train.npz", "test_path": tmp_path / "test.npz"}
    return {f"data.{key}": votes(path, people, len(key)) for key, path in paths.items()}


def test_ids_make_the_user_the_unit_even_if_no_one_votes_twice(train, tmp_path):
    path = votes(tmp_path / "votes.npz", np.arange(300))
    named, unnamed = (
        summary(train("reward_sparse", QUICK, {"data.path": path}, more))["privacy"]
        for more in ({}, {"data.user_column": None})
    )
    assert (named["unit"], unnamed["unit"]) == ("user", "pair")
    assert ["people" in each["not_covered"][0] for each in (named, unnamed)] == [False, True]


@pytest.mark.parametrize(("settings", "holds"), [({}, True), ({"privacy.unit": "pair"}, False)])
def test_200_votes_by_one_person_weigh_as_one(train, tmp_path, monkeypatch, settings, holds):
    monkeypatch.setattr(seeding, "secret_generator", lambda: np.random.default_rng(0))
    # So that both runs get the same noise, the labels draw from another generator.
    monkeypatch.setattr(learner, "Labels", lambda *how: Labels(*how[:3], np.random.default_rng(0)))
    found = []
    for names in (["Ann"], ["Ann"] * 200):
        chosen = np.eye(4)[[0] * 300 + [1] * len(names)]
        users = [*map(str, range(300)), *names]
        np.savez(tmp_path / "votes", chosen=chosen, rejected=0 * chosen, user_id=users)
        run = train("reward_sparse", QUICK, {"data.path": tmp_path / "votes.npz"}, settings)
        found.append(weights_of(load(run), 4))
    assert np.allclose(*found, atol=1e-4) == holds


@pytest.mark.parametrize(("people", "is_warned"), [(20, True), (2000, False)])
def test_too_few_people_are_pointed_out_before_training(train, tmp_path, caplog, people, is_warned):
    data = {"data.path": votes(tmp_path / "votes.npz", np.arange(2000) % people)}
    said = []
    train("reward_sparse", data, "log.every=1", callback=lambda _: said.append(caplog.text))
    assert ("too few people" in said[0]) == is_warned


def test_exact_counts_and_times_stay_out_of_the_public_files(train, files):
    run = train("reward_sparse", QUICK, files, "reward.sparsity=null", "steps=3")
    stated, exported = summary(run), contents(run) | contents(export(run))
    assert 0 < abs(stated["privacy"]["units"] - 3001) < 200
    assert stated["data"] == {"train": {"estimated_users": stated["privacy"]["units"]}}
    assert json.loads((run / "private/counts.json").read_text())["test"]["users"] == 3001
    for count in (b" 3001", b" 3,001", b" 6000", b" 6,000"):
        assert all("private" in path.parts for path in exported if count in exported[path])
    assert "time/steps_per_second" not in stated["metrics"]
    (events,) = run.glob("events.*")
    logged = [each for each in LegacyEventFileLoader(str(events)).Load() if each.step]
    assert len({each.wall_time for each in logged}) == 1 < len(logged)


def test_the_count_is_drawn_once_whenever_a_run_stops(tmp_path, files, monkeypatch):
    draws, draw = [], plans.noisy_count
    monkeypatch.setattr(plans, "noisy_count", lambda *how: draws.append(draw(*how)) or draws[-1])
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save_state", lambda *_: open(tmp_path))  # noqa: PTH123, SIM115
        with pytest.raises(RunError):
            trl_unlearn.train("reward_sparse", QUICK, files, "seeds=[0,1]", out=tmp_path / "run")
    run = resume(resume(tmp_path / "run", callback=stop_at(3)))
    assert [summary(run / "seed_1")["privacy"]["units"]] == draws
    trl_unlearn.forget(run, "0", retrain=True)  # The old count told of this person too.
    assert summary(run / "seed_1")["privacy"]["units"] == draws[1]


@pytest.mark.parametrize("every", [1, 4, 99])
def test_the_evaluations_spend_the_held_out_budget_once(train, files, monkeypatch, every):
    shares, share = [], Plan.evaluation_share
    monkeypatch.setattr(
        Plan, "evaluation_share", lambda *how: shares.append(share(*how)) or shares[-1]
    )
    run = resume(train("reward_sparse", QUICK, files, {"eval.every": every}, callback=stop_at(4)))
    assert sum(shares) == pytest.approx(1)
    assert len(shares) == len(curves(run)["eval/accuracy_noise"]) == math.ceil(6 / every)


def test_private_metrics_are_near_the_truth_and_public_ones_are_exact(train, files):
    private, public = (
        train("reward_sparse", QUICK, files, {"data.test_is_public": each})
        for each in (False, True)
    )
    shown, exact = summary(private)["metrics"], trl_unlearn.eval(private)
    assert 0 < abs(shown["eval/accuracy"] - exact["accuracy"]) < 3 * shown["eval/accuracy_noise"]
    assert shown["eval/accuracy_noise"] < 0.01
    assert 1e-4 < abs(shown["eval/loss"] - exact["loss"]) < 0.1
    assert summary(public)["metrics"]["eval/loss"] == pytest.approx(
        trl_unlearn.eval(public)["loss"]
    )
    assert summary(public)["privacy"]["noise"] < summary(private)["privacy"]["noise"]
    assert "test_is_public" in summary(public)["privacy"]["not_covered"][0]


def test_a_person_counts_once_in_the_held_out_metrics(train, files, monkeypatch):
    seen, metrics = [], building.private_metrics
    monkeypatch.setattr(
        building, "private_metrics", lambda *how: seen.append(how[2]) or metrics(*how)
    )
    train("reward_sparse", QUICK, files)
    assert len(set(seen[0])) == 3001


def plan_for(mechanism, unit):
    return Plan(mechanism, unit, 1, 0, 1, 5, 1, 1, None, evaluations=5, held_out_noise=3)


@given(
    theirs=st.lists(st.floats(width=32), min_size=1, max_size=9),
    mechanism=st.sampled_from(["dp_sgd", "randomised_response"]),
)
def test_one_unit_moves_the_held_out_sums_by_their_bound(theirs, mechanism):
    def sums(own):
        margins = torch.tensor([0.5, -1, *own])
        return held_out.unit_sums(
            margins, margins.nan_to_num(), np.r_[0, 0, [1] * len(own)].astype(int)
        )

    order, user = 2 if mechanism == "dp_sgd" else 1, plan_for(mechanism, "user")
    bound = held_out.sensitivity(4, user)
    assert np.linalg.norm(sums(theirs) - sums([]), order) <= bound + 1e-9
    bound = held_out.sensitivity(4, dataclasses.replace(user, unit="label"))
    assert np.linalg.norm(sums(theirs[:1]) - sums([-theirs[0]]), order) <= bound + 1e-9


@pytest.mark.parametrize(
    ("mechanism", "unit", "step", "spread"),
    [
        ("dp_sgd", "pair", 5, 3 * math.sqrt(1.25 * 2)),
        ("dp_sgd", "pair", 1, 3 * math.sqrt(1.25 * 8)),
        ("randomised_response", "label", 5, math.sqrt(2) * 3 * 1.5 * 2 * 2),
    ],
)
def test_the_metrics_have_the_planned_noise_and_say_so(mechanism, unit, step, spread):
    margins, rng = torch.tensor([1.0, 1, 1, -1] * 250), np.random.default_rng(0)
    how = margins, None, np.arange(1000), plan_for(mechanism, unit), step, rng
    draws = [held_out.private_metrics(*how) for _ in range(1500)]
    accuracy, stated = ([each[name] for each in draws] for name in ("accuracy", "accuracy_noise"))
    expected = spread * math.hypot(0.75, 0.25) / 1000
    assert [np.std(accuracy), np.mean(stated)] == pytest.approx([expected] * 2, rel=0.07)
    assert np.mean(accuracy) == pytest.approx(0.75, abs=0.003)


def test_a_run_of_format_1_exports_no_count_and_claims_no_more_than_holds(tmp_path):
    run = shutil.copytree(TESTS / "stored_runs/format_1_reward_sparse", tmp_path / "run")

    def exported(name):
        out = export(run, out=tmp_path / name)
        assert "0.65" not in (out / "README.md").read_text()  # Its exact held-out accuracy.
        return json.loads((out / "privacy.json").read_text())

    before = exported("before")
    assert summary(resume(run))["metrics"].keys() == {"privacy/epsilon"}
    for stated in (before, exported("resumed"), summary(run)["privacy"]):
        assert stated["count_is_public"]
        assert stated.keys().isdisjoint({"units", "sample_rate"})
        assert "whether someone took part" in str(stated["not_covered"])
    assert trl_unlearn.audit(run, trials=100)["files"] is None

    receipt = trl_unlearn.forget(run, "0", retrain=True, by_row=True)
    assert receipt["privacy"]["count_is_public"]
    assert not summary(run)["privacy"]["count_is_public"]
    assert "eval/accuracy_noise" in summary(run)["metrics"]


def test_nothing_that_format_1_worked_out_from_the_count_is_exported():
    def exported(count):
        old = Plan("dp_sgd", "user", 2, 0.1 / count, count, 9, 64 / count, 1, None, count**-0.1)
        total = {"delta": old.delta, "total_delta": 2 * old.delta, "fits": 2}
        marked = dataclasses.replace(old, count_is_public=True)
        stated = dataclasses.asdict(marked) | {"epsilon": old.noise, "neighbours": ""}
        receipt = format_1.receipt({"privacy": total})
        return format_1.public_statement(stated), marked.spent(3), receipt

    assert exported(20_000) == exported(20_001)
