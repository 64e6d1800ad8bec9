"""`transfer.mode=align`, which is what naming a source does."""

from types import SimpleNamespace

import pytest
from align_helpers import KnownPuck, people_rows
from forgetting_helpers import write_csv
from helpers import LEARNS, TINY, TINY_SAC, curves, job_state, model_bytes, stop_at, summary
from hypothesis import given
from hypothesis import strategies as st

import trl_unlearn
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.training.best_model import ModelSelection
from trl_unlearn.training.clock import Clock

WINDY = {"env": {"id": "align_helpers:Puck", "kwargs": {"wind": 0.05}}}
SHORT = {"transfer": {"source.id": "align_helpers:KnownPuck", "pretrain": 30, "adapt": 90}}
PENDULUM = {
    "env": {"id": "Pendulum-v1", "kwargs": {"g": 14}},
    "eval.max_steps": 5,
    "transfer": {"source.kwargs.g": 10, "pretrain": 30, "adapt": 90},
}


def test_naming_a_source_aligns_it_from_a_start():
    def transfer(*overrides):
        keys = load_config(*overrides).transfer
        return keys.mode, keys.pretrain, keys.adapt

    source = "transfer.source.id=CartPole-v1"
    assert transfer("dqn", source) == ("align", 100_000, 100_000)
    assert transfer("sac", source, "steps=500") == ("align", 5_000, 5_000)
    assert transfer("dqn", source, "transfer.pretrain=0") == ("align", 0, 100_000)
    assert transfer("dqn", "transfer.source.path=log.csv") == ("align", 0, 100_000)
    assert transfer("dqn", source, "method=sharded") == ("align", 100_000, 0)
    for asks_for_rwt in ("mode=rwt", "guard=true", "density_ratio.method=kernel"):
        assert transfer("dqn", source, f"transfer.{asks_for_rwt}") == ("rwt", 0, 0)
    assert transfer("sac", source, "sac.warmup=25000") == ("align", 50_000, 20_000)
    assert transfer("dqn") == ("none", 0, 0)


@given(st.integers(1, 3000), st.integers(0, 10**5), st.floats(0, 1))
def test_the_clock_adds_all_its_ticks_and_can_be_read_back(steps, extra, share):
    clock = Clock(steps, extra)
    assert clock.ticks(steps) == steps + extra * (steps > 64)
    step = clock.step_at(tick := max(1, int(share * clock.ticks(steps))))
    assert clock.ticks(step - 1) < tick <= clock.ticks(step)


@pytest.mark.parametrize(
    "settings", [(TINY, WINDY, SHORT), (TINY_SAC, PENDULUM)], ids=["dqn", "sac"]
)
def test_a_seed_is_the_same_resumed_or_beside_another(train, settings):
    alone = train(*settings, "seed=1")
    resumed = trl_unlearn.resume(train(*settings, "seeds=[0,1]", callback=stop_at(90)))
    assert job_state(alone)["aligning"]["gaps"]["0"]["gap"]["inputs"].any()
    assert (model_bytes(alone), curves(alone)) == (
        model_bytes(resumed / "seed_1"),
        curves(resumed / "seed_1"),
    )


def test_the_gap_is_shown_for_each_input_in_its_own_units(train):
    metrics = summary(train(TINY, WINDY, SHORT))["metrics"]
    for name in ("input_0", "input_1"):
        assert metrics[f"gap_before/{name}"] == pytest.approx(0.05, rel=0.01)
        assert metrics[f"gap_after/{name}"] < 0.005
    assert metrics["gap_before/reward"] < 1e-6
    assert metrics["transfer/share"] > 0.99


def test_the_simulator_goes_on_from_the_moved_state(train):
    records = job_state(train(TINY, WINDY, SHORT))["source_replay"]["records"]
    goes_on = records["episode"][1:] == records["episode"][:-1]
    jumps = (records["observation"][1:] - records["next_observation"][:-1])[goes_on]
    assert jumps.median(0).values.tolist() == pytest.approx([0.05, 0.05], abs=0.005)


def test_a_reversed_motor_is_learned_from_a_few_real_steps(train):
    def score(mode):
        keys = {"transfer": {"mode": mode, "pretrain": 300, "adapt": 600}, "steps": 100, "lr": 3e-3}
        run = train(LEARNS, WINDY, SHORT, keys, {"env.kwargs": {"motor": -0.1}, "gamma": 0.5})
        return trl_unlearn.eval(run, episodes=40)["return"]

    assert score(None) > 0.15 > 0 > score("pool")


def test_a_start_from_a_negated_source_is_dropped_for_that_seed_alone(train, caplog):
    keys = TINY, WINDY, SHORT, "transfer.source.kwargs.pay=-1"
    both, alone = train(*keys, "seeds=[0,1]"), train(*keys, "seed=1")
    assert "seed 1 drops its start" in caplog.text
    assert not job_state(alone)["aligning"]["has_start"]
    assert model_bytes(both / "seed_1") == model_bytes(alone)


def test_an_unrelated_source_gets_no_share_beside_a_good_one(train):
    sources = [{"id": "align_helpers:KnownPuck", "kwargs": own} for own in ({}, {"noise": 0.5})]
    metrics = summary(train(TINY, WINDY, SHORT, {"transfer.sources": sources}))["metrics"]
    assert metrics["transfer/share"] > 0.99
    assert metrics["transfer/share/source_1"] == 0


def test_a_log_is_a_source_through_a_learned_model(train, tmp_path):
    log = write_csv(tmp_path / "log.csv", people_rows(200, wind=-0.1))
    metrics = summary(train(TINY, WINDY, {"transfer": {"source.path": log, "adapt": 0}}))["metrics"]
    assert metrics["gap_after/input_1"] < 0.2 * metrics["gap_before/input_1"]


def test_shards_of_a_log_are_aligned_and_forget_exactly(train, tmp_path):
    keys = {"method": "logged", "data.path": write_csv(tmp_path / "log.csv", people_rows(30))}
    keys |= {"unlearning": {"shards": 2, "slices": 2, "snapshot_every": 40}, "transfer.adapt": 0}
    run, fresh = (train(TINY, SHORT, keys, {"exclude_users": out}) for out in ([], ["p3"]))
    assert summary(run)["metrics"]["gap_after/input_1"] < 0.02
    assert trl_unlearn.forget(run, "p3")["guarantee"] == "exact"
    assert model_bytes(run) == model_bytes(fresh)


@pytest.mark.parametrize(
    ("later", "favours_start", "saved"),
    [([9, -3, 1], True, 0), ([9, -3, 1], False, 5), ([2, 3, 4], True, 5), ([1, 2, 3], True, 5)],
)
def test_a_lucky_episode_does_not_displace_the_start(later, favours_start, saved):
    played = iter([[1, 2, 3], later])

    def evaluator():
        returns = next(played)
        return [Metrics({"eval/return": sum(returns) / 3}, returns=returns)]

    learner = SimpleNamespace(weights=lambda _member: {})
    selection = ModelSelection(learner, {}, 1, [evaluator], True, favours_start=favours_start)
    for step in (0, 5):
        selection.evaluate(step)
    assert selection.model(5, 0)["step"] == saved


def test_a_wrong_hook_is_named_before_any_pretraining(train, tmp_path):
    class Wrong(KnownPuck):
        def reward_of(self, observations, *_):
            return 1 + observations[:, 0]

    with pytest.raises(trl_unlearn.UserError, match="does not give its own rewards"):
        train(TINY, WINDY, source=Wrong)
    assert not list(tmp_path.iterdir())


def test_an_observation_too_wide_to_align_still_gets_a_start(train, caplog):
    stack = [{"gymnasium.wrappers:FrameStackObservation": {"stack_size": 70}}]
    run = train(TINY, WINDY, SHORT, {"env.wrappers": stack, "transfer.source.wrappers": stack})
    assert "its start and nothing more" in caplog.text
    assert "source_replay" not in job_state(run)


@pytest.mark.gpu
def test_it_aligns_on_a_gpu(train):
    metrics = summary(train(TINY, WINDY, SHORT, "device=cuda"))["metrics"]
    assert metrics["gap_after/input_1"] < 0.005
