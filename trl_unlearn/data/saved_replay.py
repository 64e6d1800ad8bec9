"""Cuts, joins and reads one member's saved replay, whether that is in records or in blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.memory import require_memory
from trl_unlearn.core.state import State
from trl_unlearn.data.image_replay import CPU, SIDES, packed_records


def records_since(state: State, written: int) -> State:
    """Return the state with only its later records, oldest first, or the blocks that have any."""
    if "blocks" in state:
        first, blocks = written // state["block_steps"], state["blocks"]
        return state | {"blocks": {at: blocks[at] for at in blocks if int(at) >= first}}
    steps = torch.arange(written, state["written"])
    recent = {
        name: ring[steps.to(ring.device) % len(ring)] for name, ring in state["records"].items()
    }
    return state | {"records": recent}


def rejoin(pieces: Sequence[State], capacity: int) -> State:
    """Rebuild the state that `records_since` cut into these consecutive pieces."""
    last, rings = pieces[-1], {}
    if "blocks" in last:
        return last | {"blocks": {at: own for p in pieces for at, own in p["blocks"].items()}}
    for name in last["records"]:
        kept = torch.cat([piece["records"][name] for piece in pieces])[-capacity:]
        rings[name] = kept.roll(last["written"] % len(kept), 0)
    return last | {"records": rings}


@dataclass(frozen=True)
class PackedColumn:
    """Observations that are unpacked only as they are read, to spare memory."""

    packed: Array
    unpack: Callable[[Array], Array]

    def __getitem__(self, rows: Any) -> Array:
        chosen = self.packed[rows]
        require_memory(len(chosen) * self.unpack(self.packed[:1]).nbytes, CPU, "a run's images")
        return self.unpack(chosen)


def records_of_copy(state: State) -> list[dict[str, Any]]:
    """Return each copy's records, oldest first. A column may only be indexed, as by `[:]`."""
    if "blocks" in state:
        records, unpack = packed_records(state)
    else:
        rings = state["records"].items()
        records = {name: np.roll(ring.numpy(), -state["written"], 0) for name, ring in rings}
    copies: list[dict[str, Any]] = [
        {name: column[:, at] for name, column in records.items()}
        for at in range(records["reward"].shape[1])
    ]
    for own in copies if "blocks" in state else ():
        own |= {side: PackedColumn(own[side], unpack) for side in SIDES}
    return copies
