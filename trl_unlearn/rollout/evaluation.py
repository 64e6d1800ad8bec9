"""Evaluates a policy on whole episodes, in environments and from seeds of its own."""

import logging
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from trl_unlearn.core.answers import is_ask
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import MentorError, RunError, UserError
from trl_unlearn.core.interfaces import ASK, Array, Mentor, Metrics, Policy
from trl_unlearn.core.rewards import one_reward
from trl_unlearn.envs.batched import BatchedEnv

logger = logging.getLogger(__name__)

# This many copies of the environment for each member share one pass of the network.
MAX_COPIES = 10

Envs = Sequence[Sequence[gym.Env[Any, Any]]]


class EpisodeEvaluator:
    """Plays the same episodes at each call, so that two evaluations differ by the policy alone.

    `envs` is `[members][copies]`, or their batched form. `reset_seeds` is `[members][episodes]`.
    Where the policy asks, the `mentor` acts, and nothing is learned from that.
    """

    def __init__(
        self,
        envs: Envs | BatchedEnv,
        reset_seeds: Sequence[Sequence[int]],
        codecs: Codecs,
        policy: Policy,
        max_steps: int,
        cut_is_expected: bool = False,
        mentor: Mentor | None = None,
    ) -> None:
        self._mentor = mentor
        self._envs, self._reset_seeds = envs, np.array(reset_seeds)
        self._codecs, self._policy, self._max_steps = codecs, policy, max_steps
        self._has_warned = cut_is_expected or mentor is not None

    def __call__(self) -> list[Metrics]:
        played = self.play()
        return [
            Metrics(
                {f"eval/{name}": float(each[member].mean()) for name, each in played.items()},
                returns=returns.tolist(),
            )
            for member, returns in enumerate(played["return"])
        ]

    def play(self) -> dict[str, Array]:
        """Return each episode's metrics by name, `[members, episodes]`."""
        envs, seeds = self._envs, self._reset_seeds
        try:
            rounds = [
                self._in_turn(envs, own) if isinstance(envs, Sequence) else self._at_once(envs, own)
                for own in np.split(seeds, range(MAX_COPIES, seeds.shape[1], MAX_COPIES), 1)
            ]
        except (MentorError, UserError) as error:
            kind = MentorError if isinstance(error, MentorError) else RunError
            raise kind(f"in an evaluation episode, {error}") from error
        returns, lengths, queries, harms = np.concatenate(rounds, 2)
        if not np.isfinite(returns).all():
            raise RunError("in an evaluation episode, the reward is not finite")
        helped = {"query_rate": queries / lengths, "catastrophes": harms} if self._mentor else {}
        return {"return": returns, "episode_length": lengths} | helped

    def _in_turn(self, envs: Envs, seeds: Array) -> Array:
        encode, decode = self._codecs.observations.encode, self._codecs.actions.decode
        running = {(member, copy): envs[member][copy] for member, copy in np.ndindex(seeds.shape)}
        raw = {at: env.reset(seed=int(seeds[at]))[0] for at, env in running.items()}
        observations = np.array([*map(encode, raw.values())]).reshape(*seeds.shape, -1)
        totals = np.zeros((4, *seeds.shape))
        returns, lengths, queries, harms = totals

        for step in range(self._max_steps):
            chosen = self._policy.act(observations, step)
            actions = chosen.tolist()
            for at, env in list(running.items()):
                action = actions[at[0]][at[1]]
                assert self._mentor or action != ASK  # It would pass for the last action.
                if self._mentor and is_ask(chosen[at]):
                    action = self._mentor(env, "an evaluation episode", raw[at])
                    queries[at] += 1
                raw[at], reward, terminated, truncated, info = env.step(decode(action))
                observations[at] = encode(raw[at])
                returns[at] += one_reward(reward)
                lengths[at] += 1
                if info and info.get("catastrophe"):
                    harms[at] += 1
                if terminated or truncated:
                    del running[at]
            if not running:
                return totals
        self._warn_of_a_cut()
        return totals

    def _at_once(self, task: BatchedEnv, seeds: Array) -> Array:
        starts, generators = zip(*map(task.begin, seeds.ravel().tolist()), strict=True)
        steps = int(min(self._max_steps, task.length))
        noise = np.empty((steps, 0))
        if task.draws:
            noise = np.stack([task.noise(rng, steps) for rng in generators], -1)
        state, is_over = np.array(starts, float).T, np.zeros(seeds.size, bool)
        for step, own_noise in enumerate(noise):
            seen = task.observe(state).astype(self._codecs.observations.dtype, order="C")
            actions = self._policy.act(seen.reshape(*seeds.shape, -1), step)
            actions = actions.reshape(seeds.size, *actions.shape[2:])
            reached, _, terminated, truncated = task.step(state, actions, own_noise)
            state, is_over = np.where(is_over, state, reached), is_over | terminated | truncated
            if is_over.all():
                break
        else:
            self._warn_of_a_cut()
        if not np.isfinite(state[:-1]).all():
            raise UserError("the observation is not finite")
        none = np.zeros(seeds.size)
        return np.reshape([state[-1], state[-2], none, none], (4, *seeds.shape))

    def _warn_of_a_cut(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "an evaluation episode was cut off at eval.max_steps=%d", self._max_steps
            )
