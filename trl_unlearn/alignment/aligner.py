"""Keeps one source aligned with the target, for each member, as real steps come in."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trl_unlearn.alignment.fitting import familiar_rows, fit_gap
from trl_unlearn.alignment.gap import Gap, Mover
from trl_unlearn.alignment.scales import Encoding
from trl_unlearn.alignment.simulator import Simulator
from trl_unlearn.alignment.source_model import SourceModel
from trl_unlearn.alignment.verdict import (
    MOST_WORTH,
    Verdict,
    misfit_of,
    misfit_of_endings,
    misleads,
)
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.records import Steps
from trl_unlearn.core.state import State
from trl_unlearn.data.replay import some_of
from trl_unlearn.rollout.env_runner import Step

# Neighbouring steps are alike, so they are chosen, and held out, in blocks.
BLOCK, MOST_BLOCKS = 16, 256
LEAST_SOURCE_ROWS = 64
# The source's networks are fitted again when its rows have grown by this factor.
MODEL_GROWTH = 4


@dataclass
class _Member:
    """One member's alignment. `rows` is how many of the source's its model was fitted on."""

    mover: Mover | None = None
    rows: int = 0
    worth: float = MOST_WORTH


class Aligner:
    """Fits each member's gap from its own rows alone. `seeds` has one for each member."""

    def __init__(
        self,
        codecs: Codecs,
        simulator: Simulator | None,
        seeds: Sequence[int],
        gamma: float,
        waves: int,
    ) -> None:
        self._encoding, self._simulator, self._seeds = Encoding(codecs), simulator, seeds
        self._gamma, self._waves, self._bounds = gamma, waves, codecs.observations.bounds
        self._members = [_Member() for _ in seeds]

    def try_hooks(self, source: Steps) -> None:
        """Refuse a hook that these steps of the source show to be wrong."""
        SourceModel.fit(self._encoding, self._simulator, source, 0, 0)

    def worth(self, member: int) -> float:
        return self._members[member].worth

    def refit(self, member: int, real: Steps, source: Steps) -> tuple[Verdict | None, State]:
        """Fit the gap again, if there are enough steps. Return the verdict, and metrics by tag."""
        own, seed, rows = self._members[member], self._seeds[member], len(source.reward)
        if rows < LEAST_SOURCE_ROWS or len(real.reward) < 2 * BLOCK:
            own.worth = MOST_WORTH * (rows >= LEAST_SOURCE_ROWS)
            return None, {}
        if own.mover and rows < MODEL_GROWTH * own.rows:
            model = own.mover.source
        else:
            model = SourceModel.fit(self._encoding, self._simulator, source, self._waves, seed)
            own.rows = rows
        blocks = np.arange(len(real.reward)) // BLOCK
        real = real.at(np.isin(blocks, some_of(blocks[-1] + 1, MOST_BLOCKS)))
        compared = model.compare(real, seed)
        of_endings = misfit_of_endings(model, compared)
        compared = compared.at(familiar_rows(model, compared))
        is_second = np.arange(len(compared.reward)) // BLOCK % 2 == 1
        by_fold = compared.at(np.argsort(is_second, kind="stable"))
        fit = fit_gap(model, by_fold, int((~is_second).sum()))
        misfit = max(misfit_of(model, compared, fit), of_endings)
        verdict = Verdict(misfit, misleads(model, compared, fit))
        own.mover, own.worth = Mover(model, fit.gap(), self._bounds, self._gamma), verdict.worth
        return verdict, fit.metrics(model) | {"transfer/misfit": verdict.misfit}

    def move(self, member: int, steps: Steps) -> Steps:
        return mover(steps) if (mover := self._members[member].mover) else steps

    def steer(self, member: int, step: Step) -> Array:
        mover = self._members[member].mover
        return mover.steer(step) if mover else step.next_observation

    def member_state(self, member: int) -> State:
        own = self._members[member]
        state: State = {"rows": own.rows, "worth": own.worth}
        if own.mover:
            state |= {"source": own.mover.source.state(), "gap": own.mover.gap.state()}
        return state

    def load_member_state(self, member: int, state: State) -> None:
        own = self._members[member] = _Member(None, state["rows"], state["worth"])
        if "gap" in state:
            model = SourceModel.from_state(self._encoding, self._simulator, state["source"])
            own.mover = Mover(model, Gap.from_state(state["gap"]), self._bounds, self._gamma)
