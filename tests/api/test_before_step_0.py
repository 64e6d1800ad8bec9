"""Pretraining and embedding are shown, drawn and checkpointed, and curves begin at step 0."""

import math
import signal

import pytest
from forgetting_helpers import MARKED, SETTINGS, SOURCE, logged_rows, write_csv
from helpers import TINY, curves, model_bytes, same_weights, summary
from reward_helpers import DENSE, SMALL, tiny_text, write_rows

import trl_unlearn
from trl_unlearn.core.state import load_state
from trl_unlearn.methods.off_policy.pretraining import PretrainingPhase
from trl_unlearn.rewards.embedding import Embedding
from trl_unlearn.training.trainer import Trainer

CLINIC = TINY | {"env.id": "toys:Clinic"}
PRETRAINED = {"transfer": {"source.id": "toys:Clinic", "ratio": 2, "pretrain": 90}}
AGENTS = {
    "online": [CLINIC, PRETRAINED, {"seeds": [0, 1], "roster": ["ann", MARKED, "bob"]}],
    "shared by shards": [SETTINGS["sharded"], PRETRAINED],
    "each seed's shards": [SETTINGS["sharded"], SOURCE, "unlearning.pretrain=90", "seeds=[0,1]"],
}


class KillError(BaseException):
    """Ends a run with nothing more saved, as kill -9 does."""


def kill():
    raise KillError


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def seeds_of(run):
    return sorted(run.glob("seed_*")) or [run]


def phase_files(run):
    return list(run.rglob("phase.safetensors"))


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """Trains until a phase reaches a step. Gives the run, and the steps it later advances from."""

    def run(phase, step, stop, *settings):
        seen, real, stops = [], phase.advance, [stop]

        def advance(self, period):
            seen.append(self.step)
            real(self, period)
            if self.step >= step and stops:
                stops.pop()()

        monkeypatch.setattr(phase, "advance", advance)
        with pytest.raises((KeyboardInterrupt, KillError)):
            trl_unlearn.train(*settings, out=tmp_path / "stopped")
        seen.clear()
        return tmp_path / "stopped", seen

    return run


def assert_same(run, other):
    for ours, theirs in zip(seeds_of(run), seeds_of(other), strict=True):
        assert model_bytes(ours) == model_bytes(theirs)
        assert curves(ours) == curves(theirs)
    assert not phase_files(run)


@pytest.mark.parametrize("stop", [ctrl_c, kill])
@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.slow
def test_pretraining_resumes_from_where_it_stopped(train, stopped, kind, stop):
    whole = train(*AGENTS[kind])
    run, seen = stopped(PretrainingPhase, 75, stop, *AGENTS[kind])
    assert "pretrain/return" in curves(seeds_of(run)[-1])
    assert_same(trl_unlearn.resume(run), whole)
    assert seen[0] == 75 if stop is ctrl_c else 0 < seen[0] < 75
    drawn = curves(seeds_of(run)[-1])
    assert drawn["pretrain/return"][-1][0] > 75
    assert "pretrain/loss" in drawn
    assert [step for step, _ in drawn["eval/return"]].count(0) == 1


@pytest.mark.parametrize("stop", [ctrl_c, kill])
def test_forgetting_in_the_middle_of_pretraining_drops_what_it_learned(
    train, stopped, tmp_path, stop
):
    log = write_csv(tmp_path / "log.csv", logged_rows())
    settings = [CLINIC, {"transfer": {"source.path": log, "pretrain": 90}}]
    run, _ = stopped(PretrainingPhase, 50, stop, *settings)
    assert phase_files(run)
    assert curves(run)
    trl_unlearn.forget(run, MARKED, retrain=True)
    assert not phase_files(run)
    assert not curves(run)
    assert_same(trl_unlearn.resume(run), train(*settings, {"exclude_users": [MARKED]}))


@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.slow
def test_a_deletion_draws_the_curves_of_a_start_that_it_keeps(train, monkeypatch, kind):
    run, fresh = train(*AGENTS[kind]), train(*AGENTS[kind], {"exclude_users": [MARKED]})
    monkeypatch.delattr(PretrainingPhase, "advance")
    trl_unlearn.forget(run, MARKED, retrain=True)
    assert_same(run, fresh)


@pytest.mark.parametrize("settings", [[CLINIC], AGENTS["shared by shards"]])
def test_a_stop_at_step_0_leaves_one_evaluation_there(train, tmp_path, monkeypatch, settings):
    whole, real = train(*settings), Trainer.evaluate_start

    def stop(trainer):
        real(trainer)
        trainer.save()
        kill()

    monkeypatch.setattr(Trainer, "evaluate_start", stop)
    with pytest.raises(KillError):
        trl_unlearn.train(*settings, out=tmp_path / "stopped")
    monkeypatch.undo()
    assert_same(trl_unlearn.resume(tmp_path / "stopped"), whole)
    assert curves(whole)["eval/return"][0][0] == 0


def test_step_0_evaluates_the_start_and_changes_no_training(train):
    fork = {"env.id": "ToyFork-v0", "lr": 0.05, "exploration.end": 1, "dqn.updates": 5}
    for base in (TINY, SETTINGS["sharded"]):
        for pay, expected in (([0, 2], 0), ([2, 0], 1)):
            start = {"mode": "finetune", "source.kwargs.pay": pay, "pretrain": 200}
            run = train(base, fork, {"transfer": start})
            assert curves(run)["eval/return"][0] == (0, expected)
    assert same_weights(train(CLINIC), train(CLINIC, "eval.every=0"))


def test_a_callback_is_first_called_after_step_0(train):
    steps = []
    train(TINY, callback=lambda report: steps.append(report.step))
    assert steps[0] == 10


def test_a_private_run_reads_no_held_out_vote_at_step_0(train):
    private = ["reward_sparse", SMALL, DENSE, "privacy.epsilon=4"]
    linear = curves(train(*private))
    assert linear["eval/accuracy"][0] == (0, 0.5)
    assert linear["eval/loss"][0] == (0, pytest.approx(math.log(2)))
    exact = curves(train(*private, "privacy.epsilon=null"))
    assert exact["eval/loss"][0] == (0, pytest.approx(math.log(2)))
    assert exact["eval/accuracy"][0] == (0, 0.5)
    assert curves(train(*private, "network.hidden=[5]"))["eval/accuracy"][0][0] > 0


@pytest.fixture
def votes(tmp_path):
    rows = [
        {"user_id": f"u{at % 6}", "chosen": "yes " + "a" * at, "rejected": f"no {at}"}
        for at in range(30)
    ]
    return {"data.path": str(write_rows(tmp_path / "votes.jsonl", rows))}


@pytest.mark.parametrize("stop", [ctrl_c, kill])
def test_embedding_resumes_and_is_not_done_again(train, stopped, tiny_model, stop):
    settings = ["reward_text", tiny_text(tiny_model("bert")), "privacy.epsilon=null"]
    settings += ["checkpoint.every=20", "log.every=1"]
    whole = train(*settings)
    run, seen = stopped(Embedding, 50, stop, *settings)
    trl_unlearn.resume(run, callback=lambda _report: False)
    assert (seen[0], summary(run)["step"]) == (50 if stop is ctrl_c else 40, 1)
    seen.clear()
    assert_same(trl_unlearn.resume(run), whole)
    assert not seen
    assert len(curves(run)["pretrain/texts"]) == 100


def test_a_private_embedding_hides_its_size_and_can_forget(train, stopped, tiny_model, votes):
    settings = ["reward_text", tiny_text(tiny_model("bert")), "privacy.epsilon=4"]
    run, _ = stopped(Embedding, 50, ctrl_c, *settings, votes)
    assert load_state(*phase_files(run))["state"]["features"]["train"].any()
    trl_unlearn.forget(run, "u1", retrain=True)
    assert not phase_files(run)
    small, large = (
        {tag: points for tag, points in curves(each).items() if tag.startswith("pretrain/")}
        for each in (trl_unlearn.resume(run), train(*settings, "data.generate.pairs=90"))
    )
    assert small == large
    assert list(small) == ["pretrain/embedded"]


def test_a_phase_has_a_bar_of_its_own(train, capsys):
    train(CLINIC, PRETRAINED, progress=True)
    # A slow machine also prints lines of progress, which have a percentage.
    first, second = [line for line in capsys.readouterr().err.splitlines() if "%" not in line][-2:]
    assert first.startswith("pretraining")
    assert "90/90" in first
    assert "120/120" in second


@pytest.mark.parametrize("keep_rows", [True, False])
def test_a_bayesian_models_embedding_resumes(train, stopped, tiny_model, votes, keep_rows):
    backbone = {"reward.backbone": str(tiny_model("bert")), "unlearning.keep_rows": keep_rows}
    settings = ["bayes_reward", backbone, votes, {"device": "cpu", "steps": 4}]
    whole = train(*settings)
    run, seen = stopped(Embedding, 50, ctrl_c, *settings)
    assert_same(trl_unlearn.resume(run), whole)
    assert seen[0] == 50
    assert curves(run)["train/accuracy"][0][0] == 0
