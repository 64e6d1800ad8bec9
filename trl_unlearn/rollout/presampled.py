"""All that chance decides in a batched environment, drawn on the CPU ahead of the steps."""

import math
from collections.abc import Sequence

import numpy as np

from trl_unlearn.core.interfaces import Array, BatchedTask
from trl_unlearn.rollout.env_runner import Route

# The most steps between two draws. Each of them may end an episode.
LEG = 32
PLACES = LEG + 1


class PresampledResets:
    """Each lane's next episodes, in a ring: their first states, their people, their generators."""

    def __init__(self, task: BatchedTask, routes: Sequence[Route]) -> None:
        self._task, self._routes = task, routes
        self._starts = np.zeros((len(task.begin(0)[0]), PLACES, len(routes)))
        self._users = np.zeros((PLACES, len(routes)), np.int64)
        self._generators: dict[tuple[int, int], np.random.Generator] = {}
        self._opened = np.zeros(len(routes), np.int64)

    def _open_next(self, lane: int) -> None:
        episode = int(self._opened[lane])
        visit, at = self._routes[lane].visits(episode), (episode % PLACES, lane)
        self._starts[:, *at], self._generators[at] = self._task.begin(visit.reset_seed)
        self._users[at], self._opened[lane] = visit.user, episode + 1

    def move_to(self, lane: int, episode: int, steps: int) -> Array:
        """To that many steps into the episode. Returns its first state."""
        self._opened[lane] = episode
        self._open_next(lane)
        if self._task.draws:
            self._task.noise(self._generators[episode % PLACES, lane], steps)
        return self._starts[:, episode % PLACES, lane]

    def first(self) -> Array:
        return np.stack([self.move_to(lane, 0, 0) for lane in range(len(self._routes))], 1)

    def ahead(self, episodes: Array, times: Array, steps: int) -> tuple[Array, Array, Array]:
        """The rings of states and people, and the luck of the steps, `[steps, draws, lanes]`."""
        task = self._task
        # Where there is luck to draw, episodes have one length whatever is done in them.
        last = episodes + (math.ceil(steps / task.length) if task.draws else steps)
        for lane in np.flatnonzero(self._opened <= last).tolist():
            for _ in range(self._opened[lane], last[lane] + 1):
                self._open_next(lane)
        noise = np.empty((steps, task.draws, len(episodes)))
        for lane in range(len(episodes)) if task.draws else ():
            episode, time, done = int(episodes[lane]), int(times[lane]), 0
            while done < steps:
                count = int(min(steps - done, task.length - time))
                rng = self._generators[episode % PLACES, lane]
                noise[done : done + count, :, lane] = task.noise(rng, count)
                episode, time, done = episode + 1, 0, done + count
        return self._starts, self._users, noise
