"""Creates environments from an id, a class, a function or an instance, and wraps them."""

import copy
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.utils import EzPickle

from trl_unlearn.core.errors import UserError, suggestion
from trl_unlearn.core.importing import import_attribute, import_path
from trl_unlearn.envs.factories import is_env_class, is_factory
from trl_unlearn.envs.frames import register_any_atari

# A wrapper's `module:Class`, and its arguments.
Wrapping = tuple[str, Mapping[str, Any]]


def _is_registered(name: str) -> bool:
    return any(spec.name == name for spec in gym.registry.values())


def is_named_factory(function: Any) -> bool:
    """Return whether a config that gave this function's name would call this very function.

    A decorator may have given it another's name, and a registered environment's name comes first.
    """
    if import_path(function, functions=True) is None or not is_factory(function):
        return False
    name, module = function.__qualname__, sys.modules.get(function.__module__)
    return getattr(module, name, None) is function and not _is_registered(name)


def _from_id(env_id: str, kwargs: dict[str, Any]) -> object:
    register_any_atari(env_id)
    named: Any = import_attribute(env_id) if ":" in env_id else None
    if is_env_class(named):
        return named(**kwargs)
    if callable(named) and not _is_registered(env_id.partition(":")[2]):
        if not is_factory(named):
            raise UserError(
                "a config calls only what is known to return an environment; if this function "
                "does, annotate it with `-> gymnasium.Env`"
            )
        return named(**kwargs)
    # Gymnasium's warnings would bury its errors. The codec checks observations instead.
    with warnings.catch_warnings(action="ignore"):
        return gym.make(env_id, **{"disable_env_checker": True, **kwargs})


def _lacks_mujoco(error: Exception) -> bool:
    """Return whether Gymnasium's MuJoCo tasks failed to import something that they need."""
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, ImportError | gym.error.DependencyNotInstalled) and any(
        frame.f_globals.get("__package__") == "gymnasium.envs.mujoco" for frame, _ in frames
    )


def _wrapper_class(path: str, role: str) -> Any:
    try:
        found = import_attribute(path)
    except UserError as error:
        raise UserError(f"{role}.wrappers: {error}") from error
    if not (isinstance(found, type) and issubclass(found, gym.Wrapper)):
        module, _, name = path.partition(":")
        hint = suggestion(name, dir(sys.modules[module]), 0.5) if found is None else ""
        raise UserError(f"{role}.wrappers: {path!r} is not a subclass of gymnasium.Wrapper{hint}")
    return found


class _MentorsView(gym.Wrapper[Any, Any, Any, Any]):
    """Shows an environment's own mentor its own observation, whatever the wrappers outside do."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        answer = self.env.reset(seed=seed, options=options)
        self._observation = answer[0]
        return answer

    def step(self, action: Any) -> Any:
        answer = self.env.step(action)
        self._observation = answer[0]
        return answer

    def mentor(self, _wrapped_observation: Any) -> Any:
        return self.env.get_wrapper_attr("mentor")(self._observation)


def _wrap(env: gym.Env[Any, Any], wrappers: Sequence[Wrapping], role: str) -> gym.Env[Any, Any]:
    """Apply the wrappers, the first one innermost. If one fails, close the environment."""
    if wrappers and env.has_wrapper_attr("mentor"):
        env = _MentorsView(env)
    for path, kwargs in wrappers:
        try:
            env = _wrapper_class(path, role)(env, **copy.deepcopy(kwargs))
        except Exception as error:
            env.close()
            cause = str(error) or type(error).__name__
            raise UserError(f"{role}.wrappers: cannot apply {path!r}: {cause}") from error
    return env


@dataclass(frozen=True)
class EnvMaker:
    """Makes an environment on each call. `is_uniform` if the copies are known to be identical."""

    make: Callable[[], gym.Env[Any, Any]]
    is_uniform: bool

    def __call__(self) -> gym.Env[Any, Any]:
        return self.make()


def env_maker(
    given: Any, kwargs: Mapping[str, Any], role: str, wrappers: Sequence[Wrapping] = ()
) -> EnvMaker:
    """Return a maker for an id, an instance to copy, a class or a function, named `role`."""
    is_instance = is_env_class(type(given))
    if isinstance(given, gym.vector.VectorEnv):
        raise UserError(f"{role} is a vector environment; pass a single one, and use `seeds`")
    if isinstance(given, gym.Env) and isinstance(given.unwrapped, EzPickle):
        raise UserError(
            f"a copy of {role} would lose what was changed since it was made; "
            "pass a function that makes it"
        )
    if is_instance and kwargs:
        raise UserError(f"{role}.kwargs cannot change an environment that is already made")
    for path, _ in wrappers:
        _wrapper_class(path, role)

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
            if _lacks_mujoco(error):
                cause = "MuJoCo tasks need the extra `mujoco`: pip install 'trl_unlearn[mujoco]'"
            raise UserError(f"cannot make {role} {name!r}: {cause}") from error

        if isinstance(env, gym.Env):
            return _wrap(env, wrappers, role)
        if not is_env_class(type(env)):
            raise UserError(
                f"{role} is a {type(env).__name__}, not a Gymnasium or TorchRL environment"
            )
        from trl_unlearn.envs.torchrl_adapter import TorchRlAdapter

        return _wrap(TorchRlAdapter(env), wrappers, role)

    ids = given, kwargs.get("task", "CartPole-v1")
    known = ("CartPole-v", "trl_unlearn/")
    is_known = all(isinstance(id_, str) and id_.startswith(known) for id_ in ids)
    return EnvMaker(make, is_known and not wrappers)
