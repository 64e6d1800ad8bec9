"""Replay for observations with images, which keeps each frame once and is saved in blocks.

A block is a fixed span of steps with all their frames. It never changes once it is full, so a
checkpoint need write only the new ones.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.core.codecs import Codecs, ObservationCodec
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.records import Batch, Steps, Transitions
from trl_unlearn.core.state import Sealed, State
from trl_unlearn.data.images import Packer, images_in, packed_width
from trl_unlearn.data.replay import Replay, bytes_per_record

CPU = torch.device("cpu")
# A block has this many records, and at least this many steps of each copy, since it repeats the
# frames of their first observations.
BLOCK_RECORDS, LEAST_BLOCK_STEPS = 2048, 256
# Room is made for this many frames a step, or for this many times as many as steps have needed.
LEAST_FRAMES, SLACK = 1.05, 1.03
SIDES = "observation", "next_observation"


def _packed(codecs: Codecs) -> Codecs:
    row = {"type": "Box", "shape": [packed_width(codecs.observations)], "bytes": True, "scale": 1}
    return Codecs(ObservationCodec(row), codecs.actions)


def bytes_per_packed_record(codecs: Codecs) -> int:
    """Return the size of a step that brings one new frame for each image."""
    frames = sum(each.pixels * each.dtype.itemsize for each in images_in(codecs.observations))
    return bytes_per_record(_packed(codecs)) + math.ceil(LEAST_FRAMES * frames)


class ImageReplay:
    """Gives the very rows that a `Replay` would. Only frames may be on the device."""

    def __init__(
        self,
        codecs: Codecs,
        generators: Sequence[np.random.Generator],
        device: torch.device,
        *,
        capacity: int,
        copies: int,
        gamma: float,
        n_step: int,
        reward_clip: float | None = None,
    ) -> None:
        self._codec, self._generators, self._device = codecs.observations, generators, device
        self._capacity, self._copies = capacity, copies
        self._block = max(BLOCK_RECORDS // copies, LEAST_BLOCK_STEPS)
        # The oldest block is kept whole until its last step is dropped.
        self._room = (math.ceil(capacity / self._block) + 1) * self._block
        self._steps = Replay(
            *(_packed(codecs), generators, CPU),
            capacity=capacity,
            copies=copies,
            gamma=gamma,
            n_step=n_step,
            reward_clip=reward_clip,
            room=self._room,
        )
        self._packers = [Packer(self._codec, copies, device) for _ in generators]
        # For each member, the number of each block's first frame in each ring.
        self._starts: list[dict[int, list[int]]] = [{} for _ in generators]

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, transitions: Transitions) -> None:
        columns, done = dict(transitions.items()), 0
        rows = np.stack([columns[side].cpu().numpy() for side in SIDES], 3)
        while done < rows.shape[1]:
            block, within = divmod(self._steps.written, self._block)
            for member in range(0 if within else len(rows)):
                self._begin(member, block)
            span = slice(done, done := min(rows.shape[1], done + self._block - within))
            packed = np.stack(
                [each.pack(own[span]) for each, own in zip(self._packers, rows, strict=True)]
            )
            sides = dict(zip(SIDES, torch.from_numpy(packed).unbind(3), strict=True))
            self._steps.add({name: column[:, span] for name, column in columns.items()} | sides)

    def _oldest(self, written: int) -> int:
        return max(0, written - self._capacity) // self._block

    def _begin(self, member: int, block: int) -> None:
        packer, starts = self._packers[member], self._starts[member]
        starts[block] = [ring.end for ring in packer.rings]
        starts.pop((oldest := self._oldest(block * self._block)) - 1, None)
        for ring, first in zip(packer.rings, starts[oldest], strict=True):
            ring.first = first
        self._make_room(packer, (block - oldest) * self._block)
        packer.start_afresh()

    def _make_room(self, packer: Packer, steps: int) -> None:
        """Size the rings by the `steps` that they hold. To grow late takes twice the memory."""
        for ring in packer.rings if steps else ():
            rate = (ring.end - ring.first) / steps
            if max(rate, self._copies) * self._room > ring.room:
                ring.reserve(math.ceil(max(SLACK * rate, LEAST_FRAMES * self._copies) * self._room))

    def _unpacked(self, batch: Batch) -> Batch:
        def rows(packed: Tensor) -> Tensor:
            each = [
                p.unpack(own, self._device) for p, own in zip(self._packers, packed, strict=True)
            ]
            return torch.stack(each) if len(each) > 1 else each[0][None]

        return batch._replace(**{side: rows(getattr(batch, side)) for side in SIDES}).to(
            self._device
        )

    def sample(self, rows: int) -> Batch:
        return self._unpacked(self._steps.sample(rows))

    def held_out(self, steps: int) -> Batch:
        return self._unpacked(self._steps.held_out(steps))

    def held(self, member: int) -> Steps:
        steps, unpack = self._steps.held(member), _on_the_cpu(self._packers[member])
        return steps._replace(**{side: unpack(getattr(steps, side)) for side in SIDES})

    def some_observations(self, member: int, most: int) -> Array:
        return _on_the_cpu(self._packers[member])(self._steps.some_observations(member, most))

    def rewards(self, member: int) -> Array:
        return self._steps.rewards(member)

    def member_state(self, member: int) -> State:
        packer, starts, written = self._packers[member], self._starts[member], self._steps.written

        def saved(block: int) -> State:
            ends = starts.get(block + 1) or [ring.end for ring in packer.rings]
            steps = _span(block, self._block, written)
            images = packer.frames_between(starts[block], ends)
            return {"records": self._steps.between(member, *steps), "images": images}

        full, within = divmod(written, self._block)
        return {
            "written": written,
            "generator": self._generators[member].bit_generator.state,
            "observations": self._codec.description,
            "block_steps": self._block,
            "blocks": Sealed({str(at): saved(at) for at in range(self._oldest(written), full)}),
            "open_block": saved(full) if within else None,
        }

    def load_member_state(self, member: int, state: State) -> None:
        self._steps.written = written = state["written"]
        self._generators[member].bit_generator.state = state["generator"]
        packer = self._packers[member] = Packer(self._codec, self._copies, self._device)
        starts = self._starts[member] = {}
        for block, saved in _blocks(state, self._oldest(written)):
            self._make_room(packer, len(starts) * self._block)
            starts[block] = packer.restore(saved["images"])
            steps = _span(block, state["block_steps"], written)
            for name, column in self._steps.between(member, *steps).items():
                column.copy_(saved["records"][name])
        if state["open_block"]:
            packer.go_on_from(state["open_block"]["records"]["next_observation"][-1])


def _span(block: int, block_steps: int, written: int) -> tuple[int, int]:
    return block * block_steps, min((block + 1) * block_steps, written)


def _blocks(state: State, first: int) -> Iterator[tuple[int, State]]:
    full = state["written"] // state["block_steps"]
    for block in range(first, full):
        yield block, state["blocks"][str(block)]
    if state["open_block"]:
        yield full, state["open_block"]


def _on_the_cpu(packer: Packer) -> Callable[[Array], Array]:
    return lambda packed: packer.unpack(torch.from_numpy(packed), CPU).numpy()


def packed_records(state: State) -> tuple[dict[str, Array], Callable[[Array], Array]]:
    """Return a state's records, `[steps, copies]` from the oldest, and what unpacks their rows."""
    packer, parts = Packer(ObservationCodec(state["observations"]), 1, CPU), []
    first = min(map(int, state["blocks"]), default=state["written"] // state["block_steps"])
    for _, saved in _blocks(state, first):
        packer.restore(saved["images"])
        parts.append({name: column.clone() for name, column in saved["records"].items()})
    records = {name: torch.cat([part[name] for part in parts]).numpy() for name in parts[0]}
    return records, _on_the_cpu(packer)
