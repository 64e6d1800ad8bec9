"""Whole episodes of a policy, in environments and from seeds that training never touches."""

import logging
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Array, Policy, Readings
from trl_unlearn.core.spaces import Codecs

logger = logging.getLogger(__name__)

# This many copies of the environment for each member share one pass of the network.
MAX_COPIES = 10


class EpisodeEvaluator:
    """`envs` is `[members][copies]` and `reset_seeds` is `[members][episodes]`.

    Every call plays the same seeds, so two evaluations differ by the policy and not by luck.
    """

    def __init__(
        self,
        envs: Sequence[Sequence[gym.Env[Any, Any]]],
        reset_seeds: Sequence[Sequence[int]],
        codecs: Codecs,
        policy: Policy,
        max_steps: int,
        cut_is_expected: bool = False,
    ) -> None:
        self._envs, self._reset_seeds = envs, np.array(reset_seeds)
        self._codecs, self._policy, self._max_steps = codecs, policy, max_steps
        self._has_warned = cut_is_expected

    def __call__(self) -> list[Readings]:
        return [
            Readings(
                {"eval/return": float(returns.mean()), "eval/episode_length": float(lengths.mean())}
            )
            for returns, lengths in zip(*self.play(), strict=True)
        ]

    def play(self) -> tuple[Array, Array]:
        """Returns and lengths, each `[members, episodes]`."""
        copies = len(self._envs[0])
        starts = range(0, self._reset_seeds.shape[1], copies)
        try:
            rounds = [self._play_round(self._reset_seeds[:, at : at + copies]) for at in starts]
        except UserError as error:
            raise RunError(f"in an evaluation episode, {error}") from error
        returns, lengths = (np.concatenate(parts, 1) for parts in zip(*rounds, strict=True))
        if not np.isfinite(returns).all():
            raise RunError("in an evaluation episode, the reward is not finite")
        return returns, lengths

    def _play_round(self, seeds: Array) -> tuple[Array, Array]:
        encode, decode = self._codecs.observations.encode, self._codecs.actions.decode
        running = {
            (member, copy): self._envs[member][copy] for member, copy in np.ndindex(seeds.shape)
        }
        first = [encode(env.reset(seed=int(seeds[at]))[0]) for at, env in running.items()]
        observations = np.array(first).reshape(*seeds.shape, -1)
        returns, lengths = np.zeros(seeds.shape), np.zeros(seeds.shape, dtype=int)

        for step in range(self._max_steps):
            actions = self._policy.act(observations, step)
            for at, env in list(running.items()):
                observation, reward, terminated, truncated, _ = env.step(decode(int(actions[at])))
                observations[at] = encode(observation)
                returns[at] += np.asarray(reward, dtype=float).item()
                lengths[at] += 1
                if terminated or truncated:
                    del running[at]
            if not running:
                return returns, lengths

        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "an evaluation episode was cut off at eval.max_steps=%d", self._max_steps
            )
        return returns, lengths
