"""A vector reward and an ignored seed are named before training."""

import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TINY, TINY_TRANSFER

from trl_unlearn import RunError, UserError
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.spaces import describe
from trl_unlearn.rollout.probes import SeedProbe

SHORT = TINY | {"steps": 20}
DRAWS = {
    "np.random": np.random.random,
    "Python": random.random,
    "torch": lambda: torch.rand(()).item(),
    "plays differently": np.random.default_rng(0).random,
}


class Paying(gym.Env):
    """Episodes of one step, which pays `pay(self)`. `people` lists whose they were."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def __init__(self, pay, people=None):
        self.pay, self.people = pay, [] if people is None else people

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.people.append(options and options["user_id"])
        return 0, {}

    def step(self, action):
        return 1, self.pay(self), True, False, {}


def fair(env):
    return env.np_random.random()


@pytest.mark.parametrize("reward", [np.ones(2), (1, 2), {"speed": 1}], ids=str)
@pytest.mark.parametrize("role", ["env", "source"])
def test_a_vector_reward_leaves_no_folder(train, tmp_path, role, reward):
    envs = {"env": lambda: Paying(fair), role: lambda: Paying(lambda _: reward)}
    with pytest.raises(UserError, match=f"{role} fails .*the reward should be one number"):
        train(TINY_TRANSFER, **envs)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("config", [SHORT, {"method": "noisy", "steps": 40}], ids=["dqn", "noisy"])
def test_without_evaluation_it_is_named_at_the_first_step(train, config):
    with pytest.raises((UserError, RunError), match="the reward should be one number"):
        train(config, "eval.every=0", env=lambda: Paying(lambda _: np.ones(2)))


@pytest.mark.parametrize("method", ["dqn", "sharded", "mentored"])
def test_under_a_mentor_it_is_named_after_a_step_that_the_mentor_chose(train, tmp_path, method):
    config, taken = {"method": method, "eval.every": 100}, []

    class Watched(Paying):
        def step(self, action):
            taken.append(action)
            return super().step(action)

    with pytest.raises(UserError, match="the reward should be one number"):
        train(config, env=lambda: Watched(lambda _: np.ones(2)), mentor=lambda _seen: 1)
    assert taken == [1]
    assert not list(tmp_path.iterdir())


def test_a_declared_vector_reward_is_named_without_a_step(train, tmp_path):
    class TwoGoals(Paying):
        reward_space = gym.spaces.Box(0, 1, (2,))

    def make():
        return gym.wrappers.TimeLimit(TwoGoals(lambda _: np.ones(2)), 5)

    with pytest.raises(UserError, match="the reward should be one number"):
        train(SHORT, "eval.every=0", env=make)
    assert not list(tmp_path.iterdir())
    train(SHORT, "eval.every=0", env=lambda: gym.wrappers.TransformReward(make(), np.sum))


@pytest.mark.parametrize("fault", DRAWS)
def test_an_ignored_seed_gets_one_warning(train, caplog, fault):
    train(SHORT, env=lambda: Paying(lambda _: DRAWS[fault]()))
    (warning,) = [each for each in caplog.messages if "np_random" in each]
    assert fault in warning


@pytest.mark.parametrize("evaluation", [0, 20])
def test_a_sound_environment_gets_no_warning_and_no_one_an_extra_episode(train, caplog, evaluation):
    people = []
    train(SHORT, {"eval.every": evaluation}, env=lambda: Paying(fair, people))
    assert "np_random" not in caplog.text
    assert [each for each in people if each] == [str(number) for number in range(20)]
    assert (None in people) == bool(evaluation)


def test_the_comparison_leaves_the_global_generators_as_they_were():
    env = Paying(lambda _: sum(DRAWS[name]() for name in ("np.random", "Python", "torch")))
    space = describe(env.action_space)
    codecs = Codecs.from_description({"observations": space, "actions": space})

    def next_draws(is_probed):
        for seed in (np.random.seed, random.seed, torch.manual_seed):
            seed(0)
        if is_probed:
            SeedProbe("env").compare(env, codecs, lambda *_: 0)
        return env.pay(env)

    assert next_draws(is_probed=True) == next_draws(is_probed=False)
    assert env.people
