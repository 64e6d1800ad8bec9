import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from trl_unlearn.envs import PhysicsShift, RandomRewardGrid, RewardShift

GRID, SHIFTED = "trl_unlearn/RandomRewardGrid-v0", "trl_unlearn/ShiftedTask-v0"


@pytest.mark.filterwarnings("ignore:.*(infinity|different from the unwrapped)")
@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        (GRID, {}),
        (GRID, {"size": 2, "dims": 5, "slip": 0.5, "reward_noise": 1, "shift": 1}),
        (GRID, {"size": 40, "dims": 1, "shift": 1, "shift_kind": "independent"}),
        (SHIFTED, {"reward": {"weights": [1, 2, 3, 4]}, "physics": {"length": 1}}),
        (SHIFTED, {"task": "Acrobot-v1", "physics": {"LINK_MASS_2": 2}}),
        ("trl_unlearn/RiverSwim-v0", {}),
        ("trl_unlearn/TwoHills-v0", {}),
        ("trl_unlearn/Track-v0", {"dims": 3}),
        ("trl_unlearn/HeavenOrHell-v0", {}),
        ("trl_unlearn/PermanentFailure-v0", {}),
    ],
)
def test_check_env(env_id, kwargs):
    env = gym.make(env_id, **kwargs)
    check_env(env, skip_render_check=True)
    assert gym.make(env.spec).observation_space == env.observation_space


@given(st.integers(2, 4), st.integers(1, 2), st.integers(1, 3), st.integers(0, 99))
def test_the_optimal_value_is_that_of_the_best_action_sequence(size, dims, horizon, task_seed):
    grid, returns = RandomRewardGrid(size, dims, horizon, task_seed), {}
    seeds = itertools.count()
    while len(returns) < size**dims:
        start = tuple(grid.reset(seed=(seed := next(seeds)))[0])
        if start not in returns:
            returns[start] = []
            for actions in itertools.product(range(2 * dims), repeat=horizon):
                grid.reset(seed=seed)
                returns[start].append(sum(grid.step(action)[1] for action in actions))
    table = np.array(list(returns.values()))
    assert grid.optimal_value() == pytest.approx(table.max(1).mean())
    assert grid.random_value() == pytest.approx(table.mean())


def test_the_exact_value_under_slip_is_what_episodes_average():
    grid, steady = (RandomRewardGrid(3, 1, 6, slip=slip) for slip in (0.6, 0))
    policy, returns = np.zeros((6, 3), int), []
    for seed in range(3000):
        grid.reset(seed=seed)
        returns.append(sum(grid.step(0)[1] for _ in range(6)))
    error = 4 * np.std(returns) / len(returns) ** 0.5
    assert np.mean(returns) == pytest.approx(grid.policy_value(policy), abs=error)
    assert np.mean(returns) != pytest.approx(steady.policy_value(policy), abs=error)


@pytest.mark.parametrize("kind", ["structured", "independent"])
def test_a_shift_has_its_size_and_only_the_structured_one_is_linear(kind):
    target, source = RandomRewardGrid(), RandomRewardGrid(shift=0.7, shift_kind=kind)
    difference = source.rewards - target.rewards
    assert np.sqrt(np.square(difference).mean()) == pytest.approx(0.7)
    design = np.column_stack([target.coordinates, np.ones(216)])
    unexplained = np.linalg.lstsq(design, difference)[1].sum() / np.square(difference).sum()
    assert unexplained == pytest.approx(0 if kind == "structured" else 1, abs=0.05)


@pytest.mark.parametrize(
    "kwargs", [{"size": 1}, {"dims": 2.5}, {"slip": -1}, {"shift_kind": "odd"}, {"horizon": 0}]
)
def test_a_bad_grid_argument_is_named(kwargs):
    with pytest.raises(ValueError, match=next(iter(kwargs))):
        RandomRewardGrid(**kwargs)


def test_a_grid_too_large_to_hold_is_refused():
    with pytest.raises(ValueError, match="at most"):
        RandomRewardGrid(size=100, dims=10**9)


def test_the_reward_shift_reads_the_state_that_the_action_was_chosen_in():
    env = RewardShift(gym.make("CartPole-v1"), 2, -1, [0, 10, 0, 0], action_bonus=[0, 5])
    observation, _ = env.reset(seed=0)
    for action in (1, 0, 1):
        expected = 2 - 1 + 10 * float(observation[1]) + 5 * action
        observation, reward, *_ = env.step(action)
        assert reward == pytest.approx(expected)


def test_doubling_every_mass_and_the_force_leaves_cartpoles_motion_as_it_was():
    def moved(**constants):
        env = PhysicsShift(gym.make("CartPole-v1"), **constants)
        env.reset(seed=0)
        return [env.step(1)[0] for _ in range(5)][-1]

    assert moved(masscart=2, masspole=0.2, force_mag=20) == pytest.approx(moved())
    assert moved(masspole=0.2) != pytest.approx(moved())


def test_a_misspelt_constant_is_refused():
    with pytest.raises(ValueError, match="did you mean 'length'"):
        gym.make(SHIFTED, physics={"lenght": 1})
