"""The noisy learner's counts, plans and runs."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from forgetting_helpers import MARKED, SETTINGS
from gymnasium.utils.env_checker import check_env
from helpers import curves, job_state, model_bytes, stop_at, summary
from hypothesis import given
from hypothesis import strategies as st

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.spaces import describe
from trl_unlearn.envs import RandomRewardGrid
from trl_unlearn.envs.models import known_model
from trl_unlearn.methods.noisy import unlearn
from trl_unlearn.noisy_counts.codes import SoftCodes, StateCodes
from trl_unlearn.noisy_counts.counting import TransitionCounter, largest_norm
from trl_unlearn.noisy_counts.episodes import Episodes
from trl_unlearn.ops import planning
from trl_unlearn.unlearning import filing

TABULAR = "trl_unlearn/TabularMdp-v0"
STATES = StateCodes(ObservationCodec(describe(gym.spaces.Discrete(3))))
SOFT = SoftCodes(SimpleNamespace(q_values=lambda seen: seen * np.array([2.0, 0, -1])), 3)
SHORT_RIVER = {"steps": 24_000, "env.kwargs.states": 3, "planner.horizon": 6, "log.every": 2400}


def looped_counts(codes, episodes, at, by_step):
    horizon, length = episodes.actions.shape[1], episodes.lengths[at]
    seen = codes.of(episodes.observations[at])
    seen = np.eye(3)[seen] if codes is STATES else seen
    counts = np.zeros((horizon if by_step else 1, 2, 3, 5))
    for step in range(length):
        ends = step == length - 1 and episodes.terminated[at]
        outcome = [
            *seen[step + 1] * (not ends),
            ends,
            np.clip(episodes.rewards[at, step] / 2, -1, 1),
        ]
        counts[step * by_step, episodes.actions[at, step]] += np.outer(seen[step], outcome)
    return counts


@given(st.sampled_from([STATES, SOFT]), st.booleans(), st.floats(0.1, 2), st.integers(0, 999))
def test_counts_equal_a_plain_loop_and_no_episode_passes_the_norm(codes, by_step, share, seed):
    rng, count, horizon = np.random.default_rng(seed), 6, 4
    lengths = rng.integers(horizon + 1, size=count)
    episodes = Episodes(
        rng.integers(rng.integers(1, 4), size=(count, horizon + 1, 1)),
        rng.integers(rng.integers(1, 3), size=(count, horizon)),
        rng.normal(2, 3, (count, horizon)),
        lengths,
        rng.random(count) < 0.5,
    )
    largest = largest_norm(horizon, by_step)
    counter = TransitionCounter(codes, 2, horizon, by_step, 2.0, min(share, 1) * largest)
    each = [looped_counts(codes, episodes, at, by_step) for at in range(count)]
    assert max(map(np.linalg.norm, each)) <= largest + 1e-9
    clipped = [own * counter.norm / max(counter.norm, np.linalg.norm(own)) for own in each]
    assert counter(episodes) == pytest.approx(sum(clipped))


def test_a_plan_on_paper():
    # In state 0, action 0 pays 0.5 and ends, and action 1 leads to state 1, where action 0 pays 1.
    counts = np.zeros((1, 2, 2, 4))
    counts[0, 0, 0], counts[0, 1, 0], counts[0, 0, 1] = [0, 0, 10, 5], [1, 10, 0, -1], [0, 0, 8, 8]
    known = planning.estimate(counts, floor=2)
    assert known.visits.tolist() == [[[10, 8], [10, 0]]]
    q = planning.value_iteration(known, 0.0, 0.0, horizon=2)
    assert q[:, :, 0].tolist() == [[0.5, 1], [0.5, 0]]
    assert planning.value_iteration(known, 0.0, 1.0, horizon=2)[0, 1, 1] == 2


def test_known_models_give_the_values_that_episodes_average():
    grid = RandomRewardGrid(3, 2, 4, slip=0.3)
    assert planning.optimal_value(*known_model(grid)) == pytest.approx(grid.optimal_value())

    river, returns = gym.make("trl_unlearn/RiverSwim-v0"), []
    for seed in range(1500):
        river.reset(seed=seed)
        returns.append(sum(river.step(1)[1] for _ in range(20)))
    value = planning.policy_value(known_model(river)[0], np.ones((20, 6), int))
    assert np.mean(returns) == pytest.approx(value, abs=4 * np.std(returns) / 1500**0.5)


@pytest.mark.parametrize(
    "variant",
    [
        {"unlearning.rho": None, "planner.by_step": True},
        {"unlearning.rho": 0.5},
        {"unlearning.rho": 0.5, "unlearning.release": "epochs", "unlearning.leaf": 400},
    ],
)
def test_it_learns_a_short_river_and_logs_its_regret(train, seeded_noise, variant):
    run = train("exact_riverswim", SHORT_RIVER, variant)
    assert summary(run)["metrics"]["eval/value_share"] > 0.98
    regret = np.diff([0] + [value for _, value in curves(run)["train/regret"]])
    assert 0 <= regret[-1] < regret[0] / 2
    assert trl_unlearn.load(run).act(0) == 1


def test_it_learns_continuous_states_through_the_encoder(train, seeded_noise):
    settings = {"steps": 30_000, "unlearning.leaf": 1000, "encoder.codes": 16, "eval.every": 0}
    run = train("exact_hills", settings, "unlearning.rho=0.9", "encoder.episodes=100")
    assert trl_unlearn.eval(run)["return"] > 3.5  # Random play gets about 1.4.


def test_the_noise_is_fresh_has_its_size_and_is_not_stored(train):
    settings = {"steps": 2560, "unlearning.leaf": 2, "eval.every": 0}
    first, second = (train("exact_riverswim", settings) for _ in range(2))
    nodes = job_state(first)["nodes"].numpy()
    assert not np.isin(nodes, job_state(second)["nodes"].numpy()).any()
    assert nodes.std() == pytest.approx(summary(first)["unlearning"]["sigma"], rel=0.05)
    saved = {"episodes", "nodes", "values", "reward_bound", "encoder", "spaces", "logged"}
    assert set(job_state(first)) == saved

    resumed = train("exact_riverswim", settings, callback=stop_at(1000))
    released = job_state(resumed)["nodes"].clone()
    assert job_state(trl_unlearn.resume(resumed))["nodes"][: len(released)].equal(released)


def test_with_much_noise_a_deletion_keeps_the_model(train):
    run = train(SETTINGS["noisy"], "unlearning.rho=1e-9")
    before, receipt = model_bytes(run), trl_unlearn.forget(run, MARKED)
    assert (receipt["episodes_replayed"], model_bytes(run)) == (0, before)
    assert receipt["cost"]["replay_probability"] < 1e-6
    assert not job_state(run)["episodes"]["lengths"][[4, 10]].any()


def test_a_deletion_that_is_run_again_tosses_the_same_coins(train, monkeypatch):
    run, tossed = train(SETTINGS["noisy"], "unlearning.rho=0.5"), []
    coins = unlearn._coins
    monkeypatch.setattr(
        unlearn, "_coins", lambda *how: tossed.append(coins(*how).random()) or coins(*how)
    )
    with monkeypatch.context() as failing:
        failing.setattr(filing, "write_receipt", None)
        with pytest.raises(TypeError):
            trl_unlearn.forget(run, MARKED)
    trl_unlearn.forget(run, MARKED)
    assert tossed[0] == tossed[1]
    assert not (run / "private" / "coins").exists()


def test_the_cost_of_rho_is_told_first_and_what_cannot_fit_is_refused(command, tmp_path, caplog):
    _, _, told = command("train", "exact_riverswim", "steps=200", "--out", "small")
    assert told.startswith("At rho 0.1, a count has noise of up to ±")
    assert "expect to learn little" in caplog.text
    for arguments, cause in (
        (["env.kwargs.states=1000", "planner.by_step=true"], "raise unlearning.leaf"),
        (["env.id=CartPole-v1"], "set encoder.codes"),
    ):
        status, _, error = command("train", "exact_riverswim", *arguments, "--out", "no")
        assert (status, cause in error, (tmp_path / "no").exists()) == (2, True, False)


@pytest.fixture
def tables():
    """Action 1 reaches state 2, which pays and ends, more often than action 0."""
    transitions, rewards = np.zeros((3, 2, 3)), np.zeros((3, 2, 3))
    transitions[0], transitions[1:, :, 1] = [[0, 0.8, 0.2], [0, 0.1, 0.9]], 1
    rewards[0, :, 2] = 1
    return {"transitions": transitions, "rewards": rewards, "start": [1, 0, 0], "rows": np.eye(3)}


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_a_task_from_an_npz_under_either_set_of_names(train, tmp_path, tables):
    other = {"transitions": "tx_mat", "rewards": "r_mat", "start": "d_0", "rows": "rows"}
    np.savez(tmp_path / "a.npz", **tables)
    np.savez(tmp_path / "b.npz", **{other[name]: value for name, value in tables.items()})
    for name in ("a.npz", "b.npz"):
        path = str(tmp_path / name)
        check_env(gym.make(TABULAR, path=path, features="rows"), skip_render_check=True)
        settings = {"env": {"id": TABULAR, "kwargs.path": path}, "steps": 8000}
        metrics = summary(train("exact_riverswim", settings, "unlearning.rho=null"))["metrics"]
        assert (metrics["eval/value"], metrics["eval/episode_length"]) == pytest.approx((0.9, 1))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"start": [1, 1, 0]}, "start should be chances"),
        ({"transitions": np.ones((3, 2, 3))}, r"transitions\[0, 0\] should be chances"),
        ({"transitions": np.ones((2, 3, 3))}, "states, actions, states"),
        ({"rewards": np.full((3, 2), np.nan)}, "rewards should be finite"),
        ({"start": None}, "has no array 'start'"),
    ],
)
def test_a_bad_npz_names_its_cause(train, tmp_path, tables, change, cause):
    np.savez(tmp_path / "a.npz", **{k: v for k, v in (tables | change).items() if v is not None})
    with pytest.raises(UserError, match=cause):
        train("exact_riverswim", {"env": {"id": TABULAR, "kwargs.path": str(tmp_path / "a.npz")}})
