"""A TorchRL environment behind Gymnasium's interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torchrl import data as specs

from trl_unlearn.core.errors import UserError

# Transforms list these among the observations, but they are not part of the task.
BOOKKEEPING = {"step_count", "episode_reward", "is_init"}


class TorchRlAdapter(gym.Env[Any, Any]):
    """Wraps a TorchRL environment. It observes the spec's one entry, or a dict of several."""

    def __init__(self, env: Any) -> None:
        if env.batch_size:
            raise UserError(
                f"the TorchRL environment is a batch of {tuple(env.batch_size)}; pass a single "
                "one, and use `seeds` to train several at once"
            )
        if len(env.action_keys) != 1 or len(env.reward_keys) != 1:
            raise UserError("the TorchRL environment must have one action and one reward")
        self._env = env
        self._action_spec = env.full_action_spec[env.action_key]
        self.action_space = _action_space(self._action_spec)
        observed = _observation_space(env.observation_spec)
        assert isinstance(observed, gym.spaces.Dict)
        self._only_key = next(iter(observed)) if len(observed) == 1 else None
        self.observation_space = observed[self._only_key] if self._only_key else observed
        self._random_state = torch.get_rng_state()
        self._current: Any = None

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Swap in this copy's state of torch's global generator, which TorchRL seeds and uses."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.set_rng_state(self._random_state)
            yield
            self._random_state = torch.get_rng_state()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        with self._own_randomness():
            if seed is not None:
                torch.default_generator.manual_seed(seed)
                self._env.set_seed(seed)
            self._current = self._env.reset()
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        spec, chosen = self._action_spec, torch.as_tensor(action)
        if isinstance(spec, specs.OneHot):
            chosen = torch.nn.functional.one_hot(chosen, spec.shape[-1])
        chosen = chosen.to(spec.device, spec.dtype).reshape(spec.shape)
        with self._own_randomness():
            stepped = self._env.step(self._current.set(self._env.action_key, chosen))
            self._current = self._env.step_mdp(stepped)
        outcome = stepped["next"]
        terminated, done = bool(outcome["terminated"]), bool(outcome["done"])
        reward = float(outcome[self._env.reward_key])
        return self._observation(), reward, terminated, done and not terminated, {}

    def _observation(self) -> Any:
        entries = self._current[self._only_key] if self._only_key else self._current
        return _to_numpy(entries, self.observation_space)

    def close(self) -> None:
        self._env.close(raise_if_closed=False)


def _to_numpy(value: Any, space: gym.Space[Any]) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: _to_numpy(value[key], part) for key, part in space.items()}
    return value.cpu().numpy().astype(space.dtype).reshape(space.shape)[()]


def _categories(spec: Any) -> gym.Space[Any] | None:
    if isinstance(spec, specs.MultiCategorical):
        return gym.spaces.MultiDiscrete(spec.nvec.cpu().numpy())
    if not isinstance(spec, specs.Categorical):
        return None
    count = 2 if isinstance(spec, specs.Binary) else spec.n
    if spec.shape.numel() == 1:
        return gym.spaces.Discrete(count)
    return gym.spaces.MultiDiscrete(np.full(spec.shape, count))


def _observation_space(spec: Any) -> gym.Space[Any]:
    if isinstance(spec, specs.Composite):
        return gym.spaces.Dict(
            {
                key: _observation_space(part)
                for key, part in spec.items()
                if key not in BOOKKEEPING and not isinstance(part, specs.NonTensor)
            }
        )
    if (categories := _categories(spec)) is not None:
        return categories
    if spec.dtype == torch.uint8:
        return gym.spaces.Box(0, 255, tuple(spec.shape), np.uint8)
    is_wide = spec.dtype in (torch.float64, torch.int32, torch.int64)
    return gym.spaces.Box(-np.inf, np.inf, tuple(spec.shape), np.float64 if is_wide else np.float32)


def _action_space(spec: Any) -> gym.Space[Any]:
    if isinstance(spec, specs.MultiOneHot):
        raise UserError(
            "MultiOneHot actions are not supported: use a MultiCategorical spec, which "
            "GymEnv gives with categorical_action_encoding=True"
        )
    if isinstance(spec, specs.OneHot):
        return gym.spaces.Discrete(spec.shape[-1])
    if isinstance(spec, specs.Bounded) and spec.dtype.is_floating_point:
        dtype = torch.promote_types(spec.dtype, torch.float32)
        bounds = spec.space.low, spec.space.high
        low, high = (each.to("cpu", dtype).expand(spec.shape).numpy() for each in bounds)
        return gym.spaces.Box(low, high, dtype=low.dtype.type)
    return _observation_space(spec)
