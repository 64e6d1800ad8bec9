"""Creates environments from an id, or from a class, function or instance passed in Python."""

import copy
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.utils import EzPickle

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.importing import import_attribute


def _is_env_class(candidate: object) -> bool:
    # Importing torchrl is slow and changes how processes start, so use it only if already loaded.
    torchrl_envs = sys.modules.get("torchrl.envs")
    bases = (gym.Env, torchrl_envs.EnvBase) if torchrl_envs else (gym.Env,)
    return isinstance(candidate, type) and issubclass(candidate, bases)


def _from_id(env_id: str, kwargs: dict[str, Any]) -> object:
    named: Any = import_attribute(env_id) if ":" in env_id else None
    if _is_env_class(named):
        return named(**kwargs)
    # Gymnasium's warnings would bury its errors. The codec checks observations instead.
    with warnings.catch_warnings(action="ignore"):
        return gym.make(env_id, **{"disable_env_checker": True, **kwargs})


@dataclass(frozen=True)
class EnvMaker:
    """Makes an environment on each call. `is_uniform` if the copies are known to be identical."""

    make: Callable[[], gym.Env[Any, Any]]
    is_uniform: bool

    def __call__(self) -> gym.Env[Any, Any]:
        return self.make()


def env_maker(given: Any, kwargs: Mapping[str, Any], role: str) -> EnvMaker:
    """Return a maker for an id, an instance to copy, a class or a function, named `role`."""
    is_instance = _is_env_class(type(given))
    if isinstance(given, gym.vector.VectorEnv):
        raise UserError(f"{role} is a vector environment; pass a single one, and use `seeds`")
    if isinstance(given, gym.Env) and isinstance(given.unwrapped, EzPickle):
        raise UserError(
            f"a copy of {role} would lose what was changed since it was made; "
            "pass a function that makes it"
        )
    if is_instance and kwargs:
        raise UserError(f"{role}.kwargs cannot change an environment that is already made")

    def make() -> gym.Env[Any, Any]:
        try:
            if is_instance:
                env = copy.deepcopy(given)
            elif isinstance(given, str):
                env = _from_id(given, copy.deepcopy(dict(kwargs)))
            else:
                env = given(**copy.deepcopy(kwargs))
        except Exception as error:
            if is_instance:
                raise UserError(
                    f"cannot copy {role} ({error}); pass a function that makes it"
                ) from error
            name = given if isinstance(given, str) else getattr(given, "__name__", given)
            cause = str(error).partition(" was raised from the environment creator")[0]
            raise UserError(f"cannot make {role} {name!r}: {cause}") from error

        if isinstance(env, gym.Env):
            return env
        if not _is_env_class(type(env)):
            raise UserError(
                f"{role} is a {type(env).__name__}, not a Gymnasium or TorchRL environment"
            )
        from trl_unlearn.envs.torchrl_adapter import TorchRlAdapter

        return TorchRlAdapter(env)

    ids = given, kwargs.get("task", "CartPole-v1")
    known = ("CartPole-v", "trl_unlearn/")
    return EnvMaker(make, all(isinstance(id_, str) and id_.startswith(known) for id_ in ids))
