"""Fills a learner's batches with real rows and aligned ones, by what each source is worth."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trl_unlearn.alignment.aligner import Aligner
from trl_unlearn.core.interfaces import Rows
from trl_unlearn.core.records import Batch
from trl_unlearn.core.state import State
from trl_unlearn.ops.schedules import has_grown
from trl_unlearn.rollout.averages import Averages

logger = logging.getLogger(__name__)

# The gap is fitted again when the target's steps have grown by this factor.
GROWTH = 1.5
# Multiples of this spread evenly over [0, 1), so every minibatch has the same mix.
GOLDEN = (5**0.5 - 1) / 2


class AlignedSource(NamedTuple):
    """A source's own rows, and what moves them. `key` names it in messages."""

    key: str
    rows: Rows
    aligner: Aligner


class Aligning:
    """Gives each source a share of a batch: its worth, over that of all of them and the real steps.

    So a source that fits badly fades as real steps come in. If the first one misleads, and the
    members began from it, `restart` gives a member untrained weights.
    """

    def __init__(
        self,
        sources: Sequence[AlignedSource],
        names: Sequence[str],
        restart: Callable[[int], None] | None,
    ) -> None:
        self._sources, self._names, self._restart = sources, names, restart
        self._real = [0] * len(names)
        self._has_start = [restart is not None] * len(names)

    def review(self, target: Rows, before: int, now: int, averages: Averages) -> list[int]:
        """Fit the gaps again if that is due, and return the members that were restarted."""
        if not has_grown(before, now, GROWTH):
            return []
        restarted = []
        for member in range(len(self._names)):
            real = target.held(member)
            self._real[member] = len(real.reward)
            for number, (key, rows, aligner) in enumerate(self._sources):
                verdict, metrics = aligner.refit(member, real, rows.held(member))
                for tag, value in metrics.items():
                    averages.add(member, tag + f"/source_{number}" * bool(number), value)
                if not number and verdict and verdict.misleads and self._has_start[member]:
                    self._drop_start(member, key)
                    restarted.append(member)
            for number, share in enumerate(self._shares(member)):
                averages.add(member, "transfer/share" + f"/source_{number}" * bool(number), share)
        return restarted

    def _drop_start(self, member: int, key: str) -> None:
        assert self._restart is not None
        self._restart(member)
        self._has_start[member] = False
        logger.warning(
            "%s does not pay for what the target does, so %s drops its start",
            key,
            self._names[member],
        )

    def _shares(self, member: int) -> list[float]:
        worths = [source.aligner.worth(member) for source in self._sources]
        return [worth / (sum(worths) + self._real[member] or 1) for worth in worths]

    def mixed(self, real: Batch) -> Batch:
        """Replace each source's share of these rows with its own, moved."""
        count, members = real.reward.shape[1], real.by_member()
        places = np.arange(1, count + 1) * GOLDEN % 1
        for number, source in enumerate(self._sources):
            for member, drawn in enumerate(source.rows.sample(count).by_member()):
                ends = np.cumsum([0, *self._shares(member)])
                if (is_own := (ends[number] <= places) & (places < ends[number + 1])).any():
                    moved = source.aligner.move(member, drawn.at(is_own))
                    for column, own in zip(members[member], moved, strict=True):
                        column[is_own] = own
        return Batch.of_members(members).to(real.reward.device)

    def member_state(self, member: int) -> State:
        gaps = {str(at): own.aligner.member_state(member) for at, own in enumerate(self._sources)}
        return {"real": self._real[member], "has_start": self._has_start[member], "gaps": gaps}

    def load_member_state(self, member: int, state: State) -> None:
        self._real[member], self._has_start[member] = state["real"], state["has_start"]
        for at, source in enumerate(self._sources):
            source.aligner.load_member_state(member, state["gaps"][str(at)])
