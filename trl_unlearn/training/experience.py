"""Experience that is collected during training, in the target or in a source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from trl_unlearn.core.interfaces import Rows
from trl_unlearn.core.records import Transitions
from trl_unlearn.data.image_replay import ImageReplay
from trl_unlearn.data.replay import Replay
from trl_unlearn.rollout.averages import Averages
from trl_unlearn.rollout.batched_collector import BatchedCollector
from trl_unlearn.rollout.collector import Collector, Episode

AnyReplay = Replay | ImageReplay


@dataclass(frozen=True)
class OnlineExperience:
    """A collector and the replay buffer that it fills. `tag` has a `{}` for a metric's name.

    A turn, in which every copy takes a step, counts as `steps_per_turn`.
    """

    collector: Collector | BatchedCollector
    replay: AnyReplay
    tag: str
    steps_per_turn: int = field(default=1, kw_only=True)

    def collect(self, start: int, end: int, averages: Averages) -> Transitions:
        return self._keep(*self.collector.collect(start, end), averages)

    def take_turn(self, turn: int, averages: Averages, meanwhile: Callable[[], None]) -> None:
        """Act, do other work while any workers step, and only then add the turn to replay."""
        finish = self.collector.begin_turn(turn)
        meanwhile()
        self._keep(*finish(), averages)

    def _keep(self, taken: Transitions, episodes: list[Episode], averages: Averages) -> Transitions:
        self.replay.add(taken)
        note_episodes(episodes, self.tag, averages)
        return taken


def note_episodes(episodes: Sequence[Episode], tag: str, averages: Averages) -> None:
    for member, episode_return, length in episodes:
        averages.add(member, tag.format("return"), episode_return)
        averages.add(member, tag.format("episode_length"), length)


def rows_of(experience: OnlineExperience | Rows) -> Rows:
    return experience.replay if isinstance(experience, OnlineExperience) else experience
