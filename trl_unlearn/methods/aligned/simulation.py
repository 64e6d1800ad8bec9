"""The aligned simulator, as the experience that an agent trains on and is evaluated in."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trl_unlearn.alignment.gap import Mover
from trl_unlearn.alignment.survey import as_steps
from trl_unlearn.core.interfaces import Array, Metrics, Policy
from trl_unlearn.core.people import source_visit
from trl_unlearn.core.records import Transitions
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.core.state import State
from trl_unlearn.data.replay import single_steps
from trl_unlearn.methods.aligned.task import AlignedTask
from trl_unlearn.rollout.averages import Averages
from trl_unlearn.rollout.env_runner import EnvSlot, Step
from trl_unlearn.rollout.evaluation import MAX_COPIES
from trl_unlearn.rollout.steering import SteeredRunner
from trl_unlearn.training.experience import OnlineExperience, note_episodes

MEASURE = "simulated_return"
BLOCK = 32


@dataclass(frozen=True)
class MovedExperience(OnlineExperience):
    """Stores each member's steps as its gap moves them. That gap never changes."""

    movers: Sequence[Mover]

    def collect(self, start: int, end: int, averages: Averages) -> Transitions:
        taken, episodes = self.collector.collect(start, end)
        columns = {name: column.cpu().numpy().copy() for name, column in taken.items()}
        for member, mover in enumerate(self.movers):
            own = {name: column[member] for name, column in columns.items()}
            for first in range(start - start % BLOCK, end, BLOCK):
                _move_block(mover, own, first - start)
            if not mover.makes_episodes:  # No longer return may join a step to the next.
                own["episode"][:] = np.arange(start, end)[:, None]
        tensors: State = {name: torch.from_numpy(column) for name, column in columns.items()}
        self.replay.add(transitions := Transitions(**tensors, batch_size=taken.shape))
        note_episodes(episodes, self.tag, averages)
        return transitions


def _move_block(mover: Mover, columns: dict[str, Array], first: int) -> None:
    """Move, in place, those of `BLOCK` steps from `first` that the `[steps, copies]` columns have.

    A row's rounding depends on its place in an array. So a block is always filled up, and a step's
    bits do not depend on where a checkpoint cuts it.
    """
    steps = np.arange(first, first + BLOCK)
    nearest = steps.clip(0, len(columns["reward"]) - 1)
    rows = {name: np.concatenate(column[nearest]) for name, column in columns.items()}
    moved, is_there = mover(single_steps(rows, 1.0)), steps == nearest
    for name, column in (
        ("reward", moved.reward),
        ("next_observation", moved.next_observation),
        ("terminated", moved.discount == 0),
    ):
        by_step = column.reshape(BLOCK, *columns[name].shape[1:])
        columns[name][steps[is_there]] = by_step[is_there]


class SimulatedEvaluator:
    """Plays greedy episodes in each member's aligned simulator, if that can be steered."""

    def __init__(self, task: AlignedTask, movers: Sequence[Mover], policy: Policy) -> None:
        self._task, self._movers, self._policy = task, movers, policy
        copies = min(task.config.eval.episodes, MAX_COPIES)
        self._envs = [[task.source.make() for _ in range(copies)] for _ in movers]

    def __call__(self) -> list[Metrics]:
        episodes, returns = self._task.config.eval.episodes, [list[float]() for _ in self._movers]
        for first in range(0, episodes, MAX_COPIES):
            for (member, _), records in self._play(range(first, episodes)[:MAX_COPIES]).items():
                moved = self._movers[member](as_steps(records, 1.0))
                goes_on = np.cumprod([1, *(moved.discount[:-1] > 0)])
                returns[member].append(float(moved.reward @ goes_on))
        return [Metrics({f"eval/{MEASURE}": float(np.mean(own))} if own else {}) for own in returns]

    def _runner(self, member: int, copy: int, episode: int) -> SteeredRunner:
        seed = derive_seed(self._task.context.seeds[member], "eval")
        slot = EnvSlot(lambda _: source_visit(seed, 0, episode), "an evaluation episode")
        env, steer = self._envs[member][copy], self._movers[member].steer
        return SteeredRunner(env, self._task.codecs, slot, steer)

    def _play(self, episodes: range) -> dict[tuple[int, int], list[Step]]:
        codec = self._task.codecs.observations
        running = {
            (member, copy): self._runner(member, copy, episode)
            for member, mover in enumerate(self._movers)
            for copy, episode in enumerate(episodes if mover.makes_episodes else ())
        }
        played = {at: list[Step]() for at in running}
        seen = np.zeros((len(self._movers), len(episodes), codec.width), codec.dtype)
        for _ in range(self._task.config.eval.max_steps):
            if not running:
                break
            for at, runner in running.items():
                seen[at] = runner.observe()
            actions = self._policy.act(seen).tolist()
            for at, runner in list(running.items()):
                record, finished = runner.step(actions[at[0]][at[1]])
                played[at].append(record)
                if finished:
                    del running[at]
        return played
