"""`load`."""

import os
from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from trl_unlearn.agents.agent import Agent
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.stored import verify_folder
from trl_unlearn.envs.learned_reward import LearnedReward
from trl_unlearn.methods.rl.networks import load_policy
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.opening import only_seed, open_run
from trl_unlearn.training.devices import resolve_device


def load(run: str | os.PathLike[str], *, network: Any = None, device: str = "cpu") -> Any:
    """Load a run's or an export's `Agent`, `RewardModel` or `BayesModel`.

    Only a model that holds people's rows, as a gate does, needs the run's `private/`.
    Pass `network` again if the run was given one that cannot be imported.
    """
    folder, config = open_run(run, {"device": device})
    verify_folder(folder.path)
    folder, user_objects = only_seed(folder, config), UserObjects(network=network)
    if isinstance(config, BayesConfig):
        from trl_unlearn.methods.bayes.model import BayesModel

        return BayesModel(folder, config, user_objects)
    if not isinstance(config, RewardConfig):
        return Agent(*load_policy(folder, user_objects, resolve_device(config.device)))
    from trl_unlearn.methods.reward.model import RewardModel

    user_objects.require_named_in(config)
    return RewardModel(folder, resolve_device(config.device))


class _FromRun(LearnedReward):
    """Gymnasium compares a wrapper's arguments when it makes a task again, so they are plain."""

    def __init__(self, env: gym.Env[Any, Any], run: str, features: str) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, run=run, features=features)
        super().__init__(env, load(run), features)


def task_with_learned_reward(
    run: str,
    task: str = "CartPole-v1",
    task_kwargs: Mapping[str, Any] | None = None,
    features: str = "next_observation",
    render_mode: str | None = None,
) -> gym.Env[Any, Any]:
    """Any registered task, paid by the reward model in `run`."""
    rendering: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    env = gym.make(task, disable_env_checker=True, **rendering, **(task_kwargs or {}))
    return _FromRun(env, run, features)
