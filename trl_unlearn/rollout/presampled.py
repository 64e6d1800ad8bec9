"""Draws a batched environment's resets and noise on the CPU, ahead of the steps."""

import math
from collections.abc import Sequence

import numpy as np

from trl_unlearn.core.interfaces import Array, BatchedTask
from trl_unlearn.rollout.env_runner import EnvSlot

# The most steps between two draws. Each of them may end an episode.
SEGMENT = 32
PLACES = SEGMENT + 1


class PresampledResets:
    """A ring of each copy's next episodes: their first states, people and generators."""

    def __init__(self, task: BatchedTask, slots: Sequence[EnvSlot]) -> None:
        self._task, self._slots = task, slots
        self._starts = np.zeros((len(task.begin(0)[0]), PLACES, len(slots)))
        self._users = np.zeros((PLACES, len(slots)), np.int64)
        self._generators: dict[tuple[int, int], np.random.Generator] = {}
        self._opened = np.zeros(len(slots), np.int64)

    def _open_next(self, env: int) -> None:
        episode = int(self._opened[env])
        visit, at = self._slots[env].visits(episode), (episode % PLACES, env)
        self._starts[:, *at], self._generators[at] = self._task.begin(visit.reset_seed)
        self._users[at], self._opened[env] = visit.user, episode + 1

    def move_to(self, env: int, episode: int, steps: int) -> Array:
        """Move one copy to that many steps into the episode, and return its first state."""
        self._opened[env] = episode
        self._open_next(env)
        if self._task.draws:
            self._task.noise(self._generators[episode % PLACES, env], steps)
        return self._starts[:, episode % PLACES, env]

    def first(self) -> Array:
        return np.stack([self.move_to(env, 0, 0) for env in range(len(self._slots))], 1)

    def ahead(self, episodes: Array, times: Array, steps: int) -> tuple[Array, Array, Array]:
        """Return the rings of states and people, and the steps' noise, `[steps, draws, envs]`."""
        task = self._task
        # Where there is noise to draw, episodes have one length whatever is done in them.
        last = episodes + (math.ceil(steps / task.length) if task.draws else steps)
        for env in np.flatnonzero(self._opened <= last).tolist():
            for _ in range(self._opened[env], last[env] + 1):
                self._open_next(env)
        noise = np.empty((steps, task.draws, len(episodes)))
        for env in range(len(episodes)) if task.draws else ():
            episode, time, done = int(episodes[env]), int(times[env]), 0
            while done < steps:
                count = int(min(steps - done, task.length - time))
                rng = self._generators[episode % PLACES, env]
                noise[done : done + count, :, env] = task.noise(rng, count)
                episode, time, done = episode + 1, 0, done + count
        return self._starts, self._users, noise
