"""The job of an agent that only acts and asks. Its supervisor sees to the learning."""

from trl_unlearn.core.interfaces import Job, Metrics, Stateful
from trl_unlearn.core.state import State
from trl_unlearn.rollout.averages import Averages
from trl_unlearn.rollout.collector import MAX_CHUNK, Collector
from trl_unlearn.training.best_model import ModelSelection
from trl_unlearn.training.experience import note_episodes


class MentoredJob(Job):
    """Collects steps under a mentor, and evaluates and saves what its listeners have learned."""

    def __init__(self, collector: Collector, selection: ModelSelection, members: int) -> None:
        self.step, self._averages = 0, Averages(members)
        self._collector, self._selection = collector, selection
        self._parts: dict[str, Stateful] = {
            "shipping": selection,
            "averages": self._averages,
            "target": collector,
        }

    def advance(self, limit: int) -> None:
        end = min(limit, self.step + MAX_CHUNK)
        transitions, episodes = self._collector.collect(self.step, end)
        note_episodes(episodes, "train/{}", self._averages)
        self.step += transitions.shape[1]

    def take_metrics(self) -> list[Metrics]:
        return self._collector.add_metrics(self._averages.take())

    def evaluate(self) -> list[Metrics]:
        return self._selection.evaluate(self.step)

    def model(self, member: int) -> State:
        return self._selection.model(self.step, member)

    def member_state(self, member: int) -> State:
        return {name: part.member_state(member) for name, part in self._parts.items()}

    def load_member_state(self, member: int, state: State) -> None:
        for name, part in self._parts.items():
            part.load_member_state(member, state[name])
