"""TorchRL environments as input."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TINY, TINY_SAC, model_bytes, replay, stop_at
from tensordict import TensorDict
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, GymEnv, GymWrapper, SerialEnv, StepCounter, TransformedEnv
from toy_algorithm import Aim

import trl_unlearn
from trl_unlearn.envs.torchrl_adapter import TorchRlAdapter


class Drift(EnvBase):
    """Native to TorchRL: it has two observations, and draws on torch's global generator."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(place=Unbounded(2), last=Categorical(3))
        self.action_spec, self.reward_spec = Categorical(3), Unbounded(1)

    def _set_seed(self, seed):
        torch.manual_seed(seed)

    def _reset(self, tensordict):
        return TensorDict(place=torch.randn(2), last=torch.tensor(0))

    def _step(self, tensordict):
        place = tensordict["place"] + torch.randn(2)
        over = place.abs().max().view(1) > 4
        return TensorDict(
            place=place, last=tensordict["action"], reward=place[:1], done=over, terminated=over
        )


@pytest.mark.parametrize("categorical", [False, True])
def test_a_wrapped_task_gives_the_tasks_own_transitions(train, categorical):
    run = train(TINY, env=lambda: GymEnv("CartPole-v1", categorical_action_encoding=categorical))
    rows, cartpole = replay(run).items(), gym.make("CartPole-v1").unwrapped
    for step in range(50):
        row = {name: column[step, 0].numpy() for name, column in rows}
        cartpole.reset()
        cartpole.state = row["observation"]
        following, reward, terminated, *_ = cartpole.step(int(row["action"]))
        assert row["next_observation"] == pytest.approx(following, abs=1e-5)
        assert (row["reward"], row["terminated"]) == (reward, terminated)
    assert replay(run)["terminated"].any()


def test_a_step_counter_truncates_and_is_not_observed(train):
    rows = replay(train(TINY, env=lambda: TransformedEnv(GymEnv("CartPole-v1"), StepCounter(5))))
    assert rows["observation"].shape[-1] == 4
    assert (rows["truncated"].sum(), rows["terminated"].sum()) == (10, 0)


def test_a_native_environment_resumes_and_keeps_seeds_apart(train):
    run = trl_unlearn.resume(train(TINY, "seeds=[0,1]", env=Drift, callback=stop_at(30)))
    assert model_bytes(run / "seed_1") == model_bytes(train(TINY, "seed=1", env=Drift()))
    assert trl_unlearn.load(run / "seed_1").act(Drift().reset()) in range(3)


@pytest.mark.parametrize(
    ("make", "cause"),
    [(lambda: SerialEnv(2, Drift), "a batch of"), (lambda: GymEnv("Pendulum-v1"), "continuous")],
)
def test_refusals(train, make, cause):
    with pytest.raises(trl_unlearn.UserError, match=cause):
        train(TINY, env=make)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_continuous_actions_keep_their_bounds(train, dtype):
    def make():
        task = Aim()
        task.action_space = gym.spaces.Box(np.array([[0.1], [-7]], dtype), 0.3, dtype=dtype)
        return GymWrapper(task)

    assert TorchRlAdapter(make()).action_space == make().unwrapped.action_space
    agent, env = trl_unlearn.load(train(TINY_SAC, "steps=30", env=make)), make()
    steps = env.rollout(3, agent.module.for_env(env))
    np.testing.assert_allclose(steps["action"][0], agent.act(steps["observation"][0]), rtol=1e-5)
