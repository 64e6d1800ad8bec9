"""Experience that is collected during training, in the target or in a source."""

from collections.abc import Sequence
from dataclasses import dataclass

from trl_unlearn.core.interfaces import Rows
from trl_unlearn.core.records import Transitions
from trl_unlearn.data.replay import Replay
from trl_unlearn.rollout.averages import Averages
from trl_unlearn.rollout.batched_collector import BatchedCollector
from trl_unlearn.rollout.collector import Collector, Episode


@dataclass(frozen=True)
class OnlineExperience:
    """A collector and the replay buffer that it fills. `tag` has a `{}` for a metric's name."""

    collector: Collector | BatchedCollector
    replay: Replay
    tag: str

    def collect(self, start: int, end: int, averages: Averages) -> Transitions:
        transitions, episodes = self.collector.collect(start, end)
        self.replay.add(transitions)
        note_episodes(episodes, self.tag, averages)
        return transitions


def note_episodes(episodes: Sequence[Episode], tag: str, averages: Averages) -> None:
    for member, episode_return, length in episodes:
        averages.add(member, tag.format("return"), episode_return)
        averages.add(member, tag.format("episode_length"), length)


def rows_of(experience: OnlineExperience | Rows) -> Rows:
    return experience.replay if isinstance(experience, OnlineExperience) else experience
