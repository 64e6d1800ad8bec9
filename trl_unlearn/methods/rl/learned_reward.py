"""Makes `trl_unlearn/LearnedReward-v0`: any task, with the rewards of a stored reward model."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from trl_unlearn.envs.learned_reward import LearnedReward
from trl_unlearn.methods.lookup import load_run
from trl_unlearn.methods.user_objects import UserObjects


class _FromRun(LearnedReward):
    """`LearnedReward` with plain arguments, which Gymnasium compares when it remakes a task."""

    def __init__(self, env: gym.Env[Any, Any], run: str, features: str) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, run=run, features=features)
        super().__init__(env, load_run(run, UserObjects()), features)


def task_with_learned_reward(
    run: str,
    task: str = "CartPole-v1",
    task_kwargs: Mapping[str, Any] | None = None,
    features: str = "next_observation",
    render_mode: str | None = None,
) -> gym.Env[Any, Any]:
    """Make any registered task, with the rewards of the reward model in `run`."""
    rendering: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    env = gym.make(task, disable_env_checker=True, **rendering, **(task_kwargs or {}))
    return _FromRun(env, run, features)
