"""Experience from one environment: the target, or a source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trl_unlearn.core.interfaces import Array, Memory, Rows
from trl_unlearn.core.records import Transitions
from trl_unlearn.rollout.averages import Averages
from trl_unlearn.rollout.collector import Collects, Episode


@dataclass(frozen=True)
class Stream:
    """`tag` has a place for the name of a measurement."""

    collector: Collects
    memory: Memory
    exploration: Callable[[Array], Array]
    tag: str

    def collect(self, start: int, end: int, averages: Averages) -> Transitions:
        epsilons = self.exploration(np.arange(start, end))
        transitions, episodes = self.collector.collect(start, epsilons)
        self.memory.add(transitions)
        note_episodes(episodes, self.tag, averages)
        return transitions


def note_episodes(episodes: Sequence[Episode], tag: str, averages: Averages) -> None:
    for member, episode_return, length in episodes:
        averages.add(member, tag.format("return"), episode_return)
        averages.add(member, tag.format("episode_length"), length)


def rows_of(experience: Stream | Rows) -> Rows:
    return experience.memory if isinstance(experience, Stream) else experience
