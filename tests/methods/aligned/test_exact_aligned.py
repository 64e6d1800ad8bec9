"""`exact_aligned`: deletion by the rounded gap, and what is built on an unchanged agent."""

from contextlib import ExitStack

import numpy as np
import pytest
from align_helpers import Puck, aligned, people_rows, play
from contract_helpers import differences, stored_values
from forgetting_helpers import write_csv
from helpers import TINY, contents, model_bytes, stop_at, summary

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.alignment.gap import Gap
from trl_unlearn.methods.aligned.calibration import calibrate, rounded_calibration
from trl_unlearn.methods.aligned.task import AlignedTask
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.store.lineage import outdated_by
from trl_unlearn.store.opening import open_run
from trl_unlearn.store.run_folder import RunFolder

# Every deletion changes the first gap, and with this seed none of those below changes the second.
UNROUNDED, COARSE = {"unlearning.rounding_error": 0}, {}


@pytest.fixture
def on(train, tmp_path):
    """Train on 60 people less some, from one path, as if those had never been in the file."""

    def run(*overrides, absent=(), **options):
        rows = [row for row in people_rows(60) if row["user_id"] not in absent]
        return train(aligned(tmp_path / "log.csv", rows), *overrides, **options)

    return run


@pytest.mark.parametrize(
    ("keys", "retrained"),
    [
        (COARSE, 0),
        (UNROUNDED, 2),
        ({"transfer.source.id": "align_helpers:Puck"} | UNROUNDED, 2),
        ({"transfer.source.kwargs.noise": 0.005}, 0),
    ],
    ids=["kept", "trained again", "learned model", "noisy simulator"],
)
def test_every_stored_value_is_that_of_a_run_without_the_person(on, keys, retrained):
    run, fresh = on(keys, "seeds=[0,1]"), on(keys, "seeds=[0,1]", absent=["p3"])
    assert differences(run, fresh)
    receipt = trl_unlearn.forget(run, "p3")
    assert (receipt["guarantee"], receipt["equal_bits"]) == ("exact", True)
    assert receipt["cost"]["seeds_retrained"] == retrained
    assert bool(receipt["cost"]["updates"]) == bool(retrained)
    assert not differences(run, fresh)


def test_the_audit_passes_and_fails_if_a_changed_gap_is_kept(on, monkeypatch):
    right, wrong = on(UNROUNDED), on(UNROUNDED)
    assert trl_unlearn.forget(right, "p3", audit=True)["audit"]["passed"]
    with monkeypatch.context() as patched:
        patched.setattr(Gap, "equals", lambda *_: True)
        trl_unlearn.forget(wrong, "p3")
    assert trl_unlearn.audit(wrong)["refuted"]


def test_no_file_says_whether_a_deletion_trained_again(on, monkeypatch):
    kept, trained = on(), on()
    assert not trl_unlearn.forget(kept, "p3")["cost"]["updates"]
    monkeypatch.setattr(Gap, "equals", lambda *_: False)
    assert trl_unlearn.forget(trained, "p3")["cost"]["updates"]
    secret_or_dated = r"forgotten\.json", r"json:(users|date|run)$", r"\.txt:", r":events\."
    assert not differences(kept, trained, but=secret_or_dated)
    assert not any("time/" in name for name in stored_values(kept))
    assert "train" not in (kept / "receipts" / "0001.txt").read_text().replace("Training again", "")


def test_the_share_that_it_announces_is_that_of_the_people_who_cause_retraining(on):
    run, said, true = on("unlearning.rounding_error=0.002"), [], []
    with ExitStack() as cleanup:
        task = AlignedTask.open(*StoredRun(*open_run(run)).contexts(cleanup))
        for seed in range(6):
            whole = calibrate(task, seed)
            said.append(whole.metrics["forget/retrain_share"])
            rests = (task.without(frozenset([user])) for user in task.log.users)
            gaps = (rounded_calibration(r, seed, whole.source, whole.compared).gap for r in rests)
            true.append(np.mean([not gap.equals(whole.gap) for gap in gaps]))
    assert summary(run)["unlearning"]["retrain_share"] == said[0]
    assert np.mean(true) > 0.05
    assert said == pytest.approx(true, abs=0.12)


def test_a_stopped_run_forgets_and_goes_on(on):
    run = on(UNROUNDED, callback=stop_at(24))
    trl_unlearn.forget(run, "p3")
    assert summary(run)["step"] == 24
    assert not differences(trl_unlearn.resume(run), on(UNROUNDED, absent=["p3"]))


def test_a_run_that_was_killed_between_two_updates_forgets_and_goes_on(on, tmp_path):
    def kill(report):
        assert report.step < 48

    with pytest.raises(AssertionError):
        on(UNROUNDED, callback=kill)
    run = tmp_path / "run0"
    assert summary(run)["step"] == 33
    trl_unlearn.forget(run, "p3")
    assert not differences(trl_unlearn.resume(run), on(UNROUNDED, absent=["p3"]))


def test_a_batch_that_spoils_the_fit_is_refused(on, tmp_path):
    before = contents(run := on())
    noisy = write_csv(tmp_path / "more.csv", people_rows(200, first=60, noise=0.3))
    with pytest.raises(UserError, match="still gets"):
        trl_unlearn.add(run, noisy)
    assert contents(run) == before


@pytest.mark.parametrize(("scale", "offset"), [(1, 20), (1000, 0), (-1, 3), (0.01, 0)])
def test_a_reward_in_other_units_survives_rounding_under_every_offset(
    train, tmp_path, scale, offset
):
    rows = [row | {"reward": scale * row["reward"] + offset} for row in people_rows(30)]
    run, steps = train(aligned(tmp_path / "log.csv", rows), "steps=1"), play(Puck(), 100)
    with ExitStack() as cleanup:
        task = AlignedTask.open(*StoredRun(*open_run(run)).contexts(cleanup))
        whole = calibrate(task, 0)
        for seed in range(30):
            moved = rounded_calibration(task, seed, whole.source).mover(task)(steps)
            true = abs(steps.observation[:, 0]) - abs(moved.next_observation[:, 0])
            assert np.polyfit(true, moved.reward, 1)[0] == pytest.approx(scale, rel=0.25)


def test_a_log_without_rewards_is_refused(train, tmp_path):
    rows = [row | {"reward": 0} for row in people_rows(30)]
    with pytest.raises(UserError, match="every reward in the log is 0"):
        train(aligned(tmp_path / "log.csv", rows))


@pytest.mark.parametrize("keys", [COARSE, UNROUNDED])
def test_an_added_batch_is_as_if_it_had_been_there_and_can_be_forgotten(on, train, tmp_path, keys):
    run, batch = on(keys), write_csv(tmp_path / "more.csv", people_rows(5, first=60))
    before = model_bytes(run)
    trl_unlearn.add(run, batch)
    whole = train(aligned(tmp_path / "whole.csv", people_rows(65)), keys)
    assert model_bytes(run) == model_bytes(whole)
    assert (model_bytes(run) == before) == (keys is COARSE)
    with pytest.raises(UserError, match="already has"):
        trl_unlearn.add(run, batch)
    trl_unlearn.forget(run, [f"p{at}" for at in range(60, 65)])
    assert model_bytes(run) == before


@pytest.mark.parametrize("key", ["transfer.start", "mentor.run"])
@pytest.mark.parametrize("keys", [COARSE, UNROUNDED])
def test_a_run_built_from_it_is_out_of_date_only_if_the_agent_changes(on, train, keys, key):
    parent = on(keys)
    child = train(TINY, {"env.id": "align_helpers:Puck", key: parent, "steps": 20})
    receipt = trl_unlearn.forget(parent, "p3")
    assert bool(receipt["out_of_date"]) == (keys is UNROUNDED)
    assert bool(outdated_by(RunFolder(child))) == (keys is UNROUNDED)
    assert bool(trl_unlearn.forget(parent, "p3", rebuild=True)["rebuilt"]) == (keys is UNROUNDED)
    assert not outdated_by(RunFolder(child))


def test_it_takes_a_logs_own_columns_and_words(train, tmp_path):
    words = ["left", "rest", "right"]
    rows = [
        {"who": row["user_id"], "x": row["obs_0"], "v": row["obs_1"], "push": words[row["action"]]}
        | {"paid": row["reward"], "done": row["terminated"]}
        for row in people_rows(60)
    ]
    columns = {"action": "push", "actions": words, "reward": "paid"}
    keys = aligned(tmp_path / "log.csv", rows), {"data": {"user_column": "who", "columns": columns}}
    run = train(*keys)
    assert summary(run)["metrics"]["gap_moved/input_1"] == pytest.approx(0.05, rel=0.3)
    assert trl_unlearn.load(run).act({"x": 0.1, "v": 0}) in words
    trl_unlearn.forget(run, "p3")
    assert not differences(run, train(*keys, "exclude_users=[p3]"))


def test_it_learns_a_target_that_it_never_plays_in(train, tmp_path):
    keys = aligned(tmp_path / "log.csv", people_rows(60, motor=-0.1))
    learns = {"steps": 600, "lr": 3e-3, "batch_size": 32, "gamma": 0.5, "dqn.updates": 7}
    run = train(keys, learns, "eval.every=100")
    target = {"env": {"id": "align_helpers:Puck", "kwargs": {"motor": -0.1, "wind": 0.05}}}
    assert trl_unlearn.eval(run, target, episodes=40)["return"] > 0.15
    assert trl_unlearn.eval(run, env="align_helpers:Puck", episodes=40)["return"] < 0


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"transfer.source.id": None}, "needs transfer.source.id|needs one simulator"),
        ({"transfer.mode": "rwt"}, "takes transfer.mode=align"),
        ({"transfer.pretrain": 100}, "from nothing"),
        ({"data.test_share": 0.2}, "holds no one out"),
        ({"algorithm": "sac"}, "needs continuous actions"),
        ({"transfer.source.kwargs.noise": 0.5}, "still gets .* of a logged step wrong"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(on, tmp_path, keys, cause):
    with pytest.raises(UserError, match=cause):
        on(keys)
    assert [path.name for path in contents(tmp_path)] == ["log.csv"]
