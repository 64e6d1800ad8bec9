"""A sharded agent after `forget` is, bit for bit, one that those people never came to."""

import json

import numpy as np
import pytest
import torch
from forgetting_helpers import MARKED, ROSTER, SETTINGS, logged_rows, settings_of, write_csv
from helpers import LEARNS, contents, model_bytes, slow

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.agents.nn.optimiser import MemberAdam
from trl_unlearn.core.people import deal
from trl_unlearn.core.state import load_state, save_state
from trl_unlearn.data.slices import SlicedRows
from trl_unlearn.methods.sharded import shard_trainer
from trl_unlearn.methods.sharded.unlearn import ShardedRevision
from trl_unlearn.ops.auditing import own_rank, rank_margin
from trl_unlearn.ops.losses import conservative_gradient

KINDS = ["sharded", "transfer", "logged"]
CROWD = [f"p{number}" for number in range(60)]


def shards_of(run):
    return load_state(run / "model.safetensors")["shards"]


def equals_retraining(train, settings, users):
    run = train(settings)
    trl_unlearn.forget(run, users)
    return model_bytes(run) == model_bytes(train(settings, {"exclude_users": users}))


@pytest.mark.parametrize("case", [*range(6), *map(slow, range(6, 18))])
@pytest.mark.slow
def test_random_rosters_and_requests(train, tmp_path, case):
    rng = np.random.default_rng(case)
    roster = [*rng.choice(CROWD, rng.integers(4, 60)).tolist(), "stays"]
    settings = settings_of(KINDS[case % 3], tmp_path, roster) | {
        "seed": case,
        "steps": int(rng.integers(110, 200)),
        "network.dueling": bool(rng.integers(2)),
        "dqn.double": bool(rng.integers(2)),
        "dqn.n_step": int(rng.integers(1, 4)),
        "unlearning.shards": int(rng.integers(1, 9)),
        "unlearning.snapshot_every": int(rng.integers(5, 36)),
    }
    run, gone = train(settings), set()
    for _ in range(2):
        gone |= (request := set(rng.choice(roster[:-1], rng.integers(1, 4)).tolist()))
        trl_unlearn.forget(run, request)
        assert model_bytes(run) == model_bytes(train(settings, {"exclude_users": sorted(gone)}))


@pytest.mark.parametrize("kind", KINDS)
def test_a_rewind_that_is_one_snapshot_short_is_caught(train, tmp_path, monkeypatch, kind):
    clean = ShardedRevision._clean_stops
    monkeypatch.setattr(
        ShardedRevision, "_clean_stops", lambda own, *how: own._stops[: len(clean(own, *how)) + 1]
    )
    assert not equals_retraining(train, settings_of(kind, tmp_path), [MARKED])


def test_a_normaliser_that_shards_share_is_caught(train, tmp_path, monkeypatch):
    own = shard_trainer.mean_and_scale
    monkeypatch.setattr(
        shard_trainer, "mean_and_scale", lambda seen, _: own(seen, np.arange(len(seen)))
    )
    settings = settings_of("logged", tmp_path)
    assert not equals_retraining(train, settings | {"standardise": False}, [MARKED])
    monkeypatch.setattr(
        SlicedRows, "some_observations", lambda own, *_: own._columns["observation"]
    )
    assert not equals_retraining(train, settings, [MARKED])


@pytest.mark.parametrize("kind", KINDS)
def test_one_shard_is_rewound_and_the_receipt_counts_its_updates(
    train, tmp_path, monkeypatch, kind
):
    run = train(settings_of(kind, tmp_path, CROWD))
    step, calls, costs = MemberAdam.step, [], []
    monkeypatch.setattr(
        MemberAdam, "step", lambda own, loss: calls.append(len(loss)) or step(own, loss)
    )
    for user in ("p0", "p25", "p33", "p40"):
        before, calls[:] = shards_of(run), []
        cost, after = trl_unlearn.forget(run, user)["cost"], shards_of(run)
        changed = {
            shard
            for shard, weights in before.items()
            if not all(torch.equal(value, after[shard][name]) for name, value in weights.items())
        }
        assert changed == {str(deal(0, "shard", user, 3))}
        assert sum(calls) == cost["updates"] * (2 if kind == "transfer" else 1)
        costs.append(cost["updates"] / cost["updates_to_retrain"])
    assert min(costs) < max(costs) <= 1 / 3


def test_excluding_a_person_is_removing_their_rows(train, tmp_path):
    rows = [row for row in logged_rows() if row["user_id"] != "ann"]
    shorter = train(SETTINGS["logged"], {"data.path": write_csv(tmp_path / "less.csv", rows)})
    excluding = train(settings_of("logged", tmp_path), "exclude_users=[ann]")
    assert model_bytes(shorter) == model_bytes(excluding)


def test_an_action_that_only_they_took_goes_too(train, tmp_path):
    rows = [row | {"action": 2} if row["user_id"] == MARKED else row for row in logged_rows()]
    settings = SETTINGS["logged"] | {
        "env.id": None,
        "data.path": write_csv(tmp_path / "a.csv", rows),
    }
    assert equals_retraining(train, settings, [MARKED])


def test_a_log_with_a_source(train, tmp_path):
    source = {"transfer.source.id": "toys:Clinic", "unlearning.pretrain": 12}
    assert equals_retraining(train, settings_of("logged", tmp_path) | source, [MARKED])


def test_shards_learn_by_acting(train):
    settings = {"method": "sharded", "env.id": "ToyFork-v0", "gamma": 1, "unlearning.shards": 2}
    run = train(LEARNS, settings, "steps=600")
    assert trl_unlearn.load(run).q_values(0) == pytest.approx([1, 0], abs=0.1)


def test_conservatism_lowers_an_action_that_the_log_never_takes(train, tmp_path):
    step = {"obs_0": 1, "action": 0, "reward": -2, "next_obs_0": 1, "terminated": True}
    path = write_csv(tmp_path / "log.csv", [step] * 20)
    settings = LEARNS | {"method": "logged", "data.path": path, "data.actions": 2}
    for conservatism, action in ((0, 1), (1, 0)):
        agent = trl_unlearn.load(train(settings, {"conservatism": conservatism}))
        assert agent.act([1]) == action
        assert agent.q_values([1])[0] == pytest.approx(-2, abs=0.1)


def test_the_penalty_on_paper():
    q = torch.tensor([[[0.0, 0.0], [1.0, 0.0]]])
    first = np.e / (1 + np.e)
    expected = np.array([[[-0.5, 0.5], [first, -first]]]) * 3 / 2
    assert conservative_gradient(q, torch.tensor([[0, 1]]), 3).numpy() == pytest.approx(expected)


def test_keeping_the_best_weights_is_refused(train):
    with pytest.raises(UserError, match="keep_best would let"):
        train(SETTINGS["sharded"], "eval.keep_best=true")


@pytest.mark.parametrize("kind", KINDS)
def test_the_audit_passes_a_deletion_and_fails_a_changed_model(train, tmp_path, command, kind):
    run = train(settings_of(kind, tmp_path, ROSTER + CROWD))
    trl_unlearn.forget(run, MARKED)
    before = contents(run)
    status, out, _ = command("audit", run)
    changed = {path.parent.name for path, held in contents(run).items() if before.get(path) != held}
    assert (status, changed, contents(run).keys()) == (0, {"receipts"}, before.keys())
    assert "equals retraining, bit for bit" in out
    assert "Membership test" in out

    model = load_state(run / "model.safetensors")
    weights = list(model["shards"]["1"].values())[-1]
    true = weights.clone()
    for change in (1e-3, np.nan):
        weights.copy_(true + change)
        save_state(run / "model.safetensors", model)
        status, out, _ = command("audit", run, "--json")
        assert (status, json.loads(out)["equals_retraining"]) == (1, False)


def test_the_membership_test_finds_people_until_they_are_forgotten(train, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for _ in range(400):
        seen = {f"{name}_{at}": rng.normal() for name in ("obs", "next_obs") for at in range(16)}
        rows.append(seen | {"action": 0, "reward": rng.normal(), "terminated": True})
    settings = {"method": "logged", "data.path": write_csv(tmp_path / "log.csv", rows)}
    result = trl_unlearn.audit(train(LEARNS, settings, "network.hidden=[64]"))
    found = result["runs"][0]["membership"]
    assert found["before"] > 0.9
    assert found["after"] == pytest.approx(0.5, abs=1.5 * found["margin"])


def test_the_margin_of_the_rank_is_its_spread_by_chance():
    rng = np.random.default_rng(0)
    ranks = np.array([own_rank(rng.random((50, 4)), np.zeros(50, int)) for _ in range(2000)])
    assert np.mean(np.abs(ranks - 0.5) > rank_margin(50, 4)) == pytest.approx(0.05, abs=0.02)
