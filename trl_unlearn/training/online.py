"""The job of an agent that learns while it acts: a few steps, then an update phase."""

from trl_unlearn.core.errors import RunError
from trl_unlearn.core.interfaces import Job, Metrics, Stateful
from trl_unlearn.core.state import State
from trl_unlearn.ops.schedules import next_multiple
from trl_unlearn.rollout.averages import Averages
from trl_unlearn.rollout.collector import MAX_CHUNK
from trl_unlearn.training.best_model import ModelSelection
from trl_unlearn.training.experience import OnlineExperience
from trl_unlearn.training.regret import Regret
from trl_unlearn.training.update_schedule import UpdatePhase


class OnlineJob(Job):
    """Alternates between collecting in the target and any sources, and learning.

    A job whose state is about to be loaded may begin at a later `step`.
    """

    def __init__(
        self,
        update_phase: UpdatePhase,
        selection: ModelSelection,
        *,
        step: int = 0,
        regret: Regret | None = None,
    ) -> None:
        data_sources = update_phase.data_sources
        target = data_sources.experience
        self._target = target if isinstance(target, OnlineExperience) else None
        self.step, self._names, self._selection = step, data_sources.names, selection
        self._update_phase, self._learner = update_phase, update_phase.learner
        self._regret, self._clock, self._every = regret, data_sources.clock, update_phase.every
        self._averages = Averages(len(self._names))
        self._sources = [
            sampler.experience
            for sampler in data_sources.samplers
            if isinstance(sampler.experience, OnlineExperience)
        ]
        parts: dict[str, Stateful | None] = {
            "shipping": selection,
            "learner": update_phase.learner,
            "averages": self._averages,
            "target_replay": data_sources.target,
            "target": self._target.collector if self._target else None,
            "guard": data_sources.guard,
            "aligning": data_sources.aligning,
            "regret": regret,
        }
        self.parts = {name: part for name, part in parts.items() if part is not None}
        for sampler in data_sources.samplers:
            self.parts |= sampler.parts()

    def advance(self, limit: int) -> None:
        if self._target is not None and self._target.steps_per_turn > 1:
            self._advance_in_turns(self._target, limit)
            return
        due = self._clock.step_at(next_multiple(self._clock.ticks(self.step), self._every))
        end = min(limit, due, self.step + MAX_CHUNK)
        if self._target is not None:
            transitions = self._target.collect(self.step, end, self._averages)
            end = self.step + transitions.shape[1]  # Sooner, if a mentor has failed.
            if self._regret:
                self._regret.add(transitions)
        self._learn_until(end)
        self.step = end

    def _advance_in_turns(self, target: OnlineExperience, limit: int) -> None:
        """Do all of a turn's work at its first step, so that no `limit` can change the result."""
        turn, within = divmod(self.step, target.steps_per_turn)
        end = min((turn + 1) * target.steps_per_turn, self._clock.steps)
        if not within:
            target.take_turn(turn, self._averages, lambda: self._learn_until(end))
        self.step = min(limit, end)

    def _learn_until(self, end: int) -> None:
        """Step the sources and take the updates that fall due between `step` and `end`."""
        tick, last, every = self._clock.ticks(self.step), self._clock.ticks(end), self._every
        while tick < last:
            before, tick = tick, min(last, next_multiple(tick, every), tick + MAX_CHUNK)
            for source in self._sources:
                source.collect(before, tick, self._averages)
            if tick % every == 0:
                self._update_phase.learn(tick, self._averages)

    def take_metrics(self) -> list[Metrics]:
        metrics = self._averages.take()
        if self._target is not None:
            level = self._target.collector.exploration.level(self.step)
            for member in metrics:
                member.scalars["train/exploration"] = level
            self._target.collector.add_metrics(metrics)
        if self._regret:
            for at, member in enumerate(metrics):
                member.scalars["train/regret"] = self._regret.of(at)
        return metrics

    def evaluate(self) -> list[Metrics]:
        tick = self._clock.ticks(self.step)
        return self._selection.evaluate(self.step, self._update_phase.is_trained(tick))

    def model(self, member: int) -> State:
        return self._selection.model(self.step, member)

    def member_state(self, member: int) -> State:
        # A loss is measured before its update, so it says nothing of the very last one.
        if not all(each.cpu().isfinite().all() for each in self._learner.weights(member).values()):
            raise RunError(
                f"at step {self.step}, the weights of {self._names[member]} are not finite; "
                "a lower lr may help"
            )
        return {name: part.member_state(member) for name, part in self.parts.items()}

    def load_member_state(self, member: int, state: State) -> None:
        for name, part in self.parts.items():
            part.load_member_state(member, state[name])
