"""One start from the source alone, for every seed and shard, and fine-tuning from it."""

import shutil

import pytest
from forgetting_helpers import MARKED, SETTINGS, logged_rows, write_csv
from helpers import LEARNS, TINY, TINY_TRANSFER, job_state, model_bytes, stop_at

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.methods.off_policy.pretraining import Pretraining

FORK = {"env.id": "ToyFork-v0", "gamma": 1, "transfer.source.kwargs.pay": [0, 2]}
PRETRAINED = {
    "env.id": "toys:Clinic",
    "transfer": {"mode": "rwt", "source.id": "toys:Clinic", "pretrain": 25},
}


@pytest.fixture
def pretrainings(monkeypatch):
    calls, real = [], Pretraining.learners
    monkeypatch.setattr(Pretraining, "learners", lambda *how: calls.append(how) or real(*how))
    return calls


def test_fine_tuning_begins_with_the_sources_values_and_ends_with_the_targets(train):
    settings = [LEARNS, FORK, {"transfer": {"mode": "finetune", "pretrain": 200}}]
    run = train(*settings, "log.every=1", callback=stop_at(1))
    assert trl_unlearn.load(run).q_values(0) == pytest.approx([0, 2], abs=0.1)
    assert trl_unlearn.load(trl_unlearn.resume(run)).q_values(0) == pytest.approx([1, 0], abs=0.1)
    assert "source_replay" not in job_state(run)


def test_a_start_is_trained_once_for_all_seeds_shards_and_later_runs(train, pretrainings):
    first = train(TINY_TRANSFER, PRETRAINED, "seeds=[0,1]")
    borrowed = {"transfer.start": first}
    later = train(TINY_TRANSFER, PRETRAINED, borrowed, "seed=1")
    assert model_bytes(later) == model_bytes(first / "seed_1")

    sharded = [SETTINGS["sharded"], PRETRAINED, borrowed, "transfer.ratio=2"]
    run, fresh = train(*sharded), train(*sharded, {"exclude_users": [MARKED]})
    shutil.rmtree(first)
    trl_unlearn.forget(run, MARKED)
    assert model_bytes(run) == model_bytes(fresh)
    assert len(pretrainings) == 1


def test_the_guards_last_expert_does_not_start_from_the_source(train):
    settings = [TINY_TRANSFER, PRETRAINED, "transfer.guard=true", "steps=1"]
    started, plain = (
        job_state(train(*settings, {"transfer.pretrain": steps}))["learner"] for steps in (25, 0)
    )
    for name, weights in started["weights"].items():
        if not name.startswith("features."):  # All the experts share the start's scales.
            assert weights.equal(plain["weights"][name]) != name.startswith("base.")
            assert weights.equal(started["target_network"][name])


def test_a_plain_run_is_a_start_and_needs_no_source(train):
    earlier = train(TINY)
    run = train(TINY, {"transfer.start": earlier}, "steps=1", "seed=5")
    first, second = (trl_unlearn.load(each).q_values([0, 0, 0, 0]) for each in (earlier, run))
    assert (first == second).all()


def test_shards_refuse_a_start_that_people_had_a_part_in(train, tmp_path):
    people = {"source.path": write_csv(tmp_path / "log.csv", logged_rows())}
    clinic = TINY | {"env.id": "toys:Clinic"}
    for settings in (
        {"transfer": people | {"pretrain": 14}},
        {"transfer": people, "unlearning.pretrain": 12},
        {"transfer.start": train(clinic, {"transfer": people | {"pretrain": 14}})},
        {"transfer.start": train(clinic)},
    ):
        with pytest.raises(UserError, match="could not forget them"):
            train(SETTINGS["sharded"], settings)


def test_a_start_that_does_not_fit_is_named(train):
    earlier, rwt = train(TINY), train(TINY_TRANSFER, "transfer={mode: rwt, source.id: CartPole-v1}")
    for change, cause in (
        ({"network.hidden": [5]}, r"transfer.start: .* has network.hidden=\[12\], and this run"),
        ({"env.id": "Acrobot-v1"}, "need the same observation space"),
        ({"transfer.start": rwt}, "has no start"),
        ({"transfer": {"start": None, "source.id": "CartPole-v1", "pretrain": 13}}, "at step 14"),
        ({"exclude_users": ["3"]}, "exclude_users cannot reach"),
    ):
        with pytest.raises(UserError, match=cause):
            train(TINY, {"transfer.start": earlier}, change)
