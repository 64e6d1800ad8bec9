"""Packs observations so that each frame of their images is kept once.

A packed row has the numbers of its frames, and then its other entries, all as bytes. Frames are
found equal by their pixels, so any way of stacking them is packed, and nothing is ever lost.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.memory import home_for, require_memory
from trl_unlearn.core.state import State

# More planes than this are a board's layers, and no stack. Those of a small or a colour image with
# its channels last are not worth taking apart.
MOST_STACKED, LEAST_PLANE, COLOURS = 16, 1024, (1, 3)
NUMBER_BYTES = 8
FRAMES_PER_COPY = 4096


class Image(NamedTuple):
    """An image's `place` in a row, as a stack of frames that may be `interleaved` there."""

    place: slice
    frames: int
    pixels: int
    interleaved: bool
    dtype: np.dtype[np.generic]

    def split(self, rows: Array) -> Array:
        """Return `[..., frames, pixels]`."""
        own = rows[..., self.place].astype(self.dtype, copy=False)
        if self.interleaved:
            return own.reshape(*own.shape[:-1], -1, self.frames).swapaxes(-1, -2)
        return own.reshape(*own.shape[:-1], self.frames, -1)

    def join(self, frames: Tensor) -> Tensor:
        return (frames.mT if self.interleaved else frames).flatten(-2)


def images_in(codec: ObservationCodec) -> Iterator[Image]:
    ends = itertools.accumulate(leaf.size for leaf in codec.leaves)
    for leaf, end in zip(codec.leaves, ends, strict=True):
        if leaf.image_axes is None:
            continue
        frames = leaf.shape[leaf.image_axes[0]] if len(leaf.shape) > 2 else 1
        is_last = leaf.image_axes[0] > 0
        is_plain = is_last and (frames in COLOURS or leaf.size < frames * LEAST_PLANE)
        frames = 1 if is_plain or frames > MOST_STACKED else frames
        dtype = np.dtype(np.uint8) if leaf.is_bytes else codec.dtype
        yield Image(slice(end - leaf.size, end), frames, leaf.size // frames, is_last, dtype)


def other_entries(codec: ObservationCodec) -> Array:
    """Return the places in a row that are no image's."""
    is_other = np.ones(codec.width, bool)
    for image in images_in(codec):
        is_other[image.place] = False
    return np.flatnonzero(is_other)


def packed_width(codec: ObservationCodec) -> int:
    numbers = sum(image.frames for image in images_in(codec))
    return NUMBER_BYTES * numbers + len(other_entries(codec)) * codec.dtype.itemsize


class FrameRing:
    """Holds the frames numbered from `first` up to `end`, on `device` if they fit there."""

    def __init__(self, image: Image, device: torch.device) -> None:
        self._frames = torch.from_numpy(np.empty((0, image.pixels), image.dtype))
        self._device, self.first, self.end = device, 0, 0

    @property
    def room(self) -> int:
        return len(self._frames)

    def reserve(self, room: int) -> None:
        old, size = self._frames, room * self._frames.shape[1] * self._frames.itemsize
        require_memory(size, home := home_for(size, self._device), "replay (see buffer_size)")
        self._frames = old.new_empty(room, old.shape[1], device=home)
        for start in range(self.first, self.end, FRAMES_PER_COPY):
            self._write(start, _between(old, start, min(start + FRAMES_PER_COPY, self.end)))

    def append(self, frames: Tensor) -> None:
        if (needed := self.end - self.first + len(frames)) > self.room:
            self.reserve(math.ceil(1.25 * needed))
        self._write(self.end, frames)
        self.end += len(frames)

    def _write(self, start: int, frames: Tensor) -> None:
        head = start % self.room
        before, after = frames.tensor_split([self.room - head])
        self._frames[head : head + len(before)] = before
        if len(after):
            self._frames[: len(after)] = after

    def between(self, start: int, end: int) -> Tensor:
        return _between(self._frames, start, end)

    def take(self, numbers: Tensor) -> Tensor:
        places = (numbers.flatten() % self.room).to(self._frames.device)
        return self._frames.index_select(0, places).view(*numbers.shape, -1)


def _between(ring: Tensor, start: int, end: int) -> Tensor:
    """Return a view, unless the frames go round the ring's end."""
    head = start % len(ring)
    over = head + end - start - len(ring)
    return torch.cat([ring[head:], ring[:over]]) if over > 0 else ring[head : head + end - start]


class Packer:
    """Packs the steps of one member's `copies` of an environment, and keeps their frames."""

    def __init__(self, codec: ObservationCodec, copies: int, device: torch.device) -> None:
        self._codec, self._copies, self._images = codec, copies, list(images_in(codec))
        self._others, self._dtype = other_entries(codec), getattr(torch, codec.dtype.name)
        self._counts = [image.frames for image in self._images]
        self.rings = [FrameRing(image, device) for image in self._images]
        self.start_afresh()

    def start_afresh(self) -> None:
        """Have later steps share no frame with earlier ones."""
        self._latest: list[list[dict[bytes, int]]] = [
            [{} for _ in range(self._copies)] for _ in self._images
        ]

    def pack(self, rows: Array) -> Array:
        """Pack `[steps, copies, 2, width]`: each step's observation, and then its next."""
        numbers = [
            _numbered(image.split(rows), ring, latest)
            for image, ring, latest in zip(self._images, self.rings, self._latest, strict=True)
        ]
        parts = (*numbers, np.ascontiguousarray(rows[..., self._others]))
        return np.concatenate([part.view(np.uint8) for part in parts], -1)

    def go_on_from(self, packed: Tensor) -> None:
        """Take up the state that `pack` was in after these next observations, one for each copy."""
        for ring, latest, numbers in zip(
            self.rings, self._latest, self._numbers(packed), strict=True
        ):
            for at, own in enumerate(numbers):
                frames = map(np.ndarray.tobytes, ring.take(own).cpu().numpy())
                latest[at] = dict(zip(frames, own.tolist(), strict=True))

    def _numbers(self, packed: Tensor) -> tuple[Tensor, ...]:
        own = packed[..., : NUMBER_BYTES * sum(self._counts)]
        return torch.split(_viewed(own, torch.int64), self._counts, -1)

    def unpack(self, packed: Tensor, device: torch.device) -> Tensor:
        """Return the encoded rows, `[..., width]`."""
        images = [
            image.join(ring.take(own).to(device))
            for image, ring, own in zip(
                self._images, self.rings, self._numbers(packed), strict=True
            )
        ]
        if images[0].shape[-1] == self._codec.width:
            return images[0]
        rows = images[0].new_empty(*packed.shape[:-1], self._codec.width, dtype=self._dtype)
        for image, pixels in zip(self._images, images, strict=True):
            rows[..., image.place] = pixels
        if len(self._others):
            others = _viewed(packed[..., NUMBER_BYTES * sum(self._counts) :], self._dtype)
            rows.index_copy_(-1, torch.from_numpy(self._others).to(device), others.to(device))
        return rows

    def frames_between(self, starts: list[int], ends: list[int]) -> State:
        spans = enumerate(zip(self.rings, starts, ends, strict=True))
        return {
            str(at): {"first": start, "frames": ring.between(start, end)}
            for at, (ring, start, end) in spans
        }

    def restore(self, saved: State) -> list[int]:
        """Append what `frames_between` gave, and return its `starts`."""
        for at, ring in enumerate(self.rings):
            if ring.first == ring.end:
                ring.first = ring.end = saved[str(at)]["first"]
            ring.append(saved[str(at)]["frames"])
        return [saved[str(at)]["first"] for at in range(len(self.rings))]


def _viewed(packed: Tensor, dtype: torch.dtype) -> Tensor:
    return packed.clone(memory_format=torch.contiguous_format).view(dtype)


def _numbered(frames: Array, ring: FrameRing, latest: list[dict[bytes, int]]) -> Array:
    """Number `[steps, copies, 2, frames, pixels]`, and append the new ones to the ring.

    `latest` has the frames of each copy's last observation, the only ones that are looked among.
    """
    count, size = frames.shape[-2], frames.shape[-1] * frames.itemsize
    whole, numbers, new = frames.tobytes(), [], list[bytes]()
    for at, start in enumerate(range(0, len(whole), count * size)):
        copy = at // 2 % len(latest)
        known, seen = latest[copy], dict[bytes, int]()
        for frame in (
            whole[each : each + size] for each in range(start, start + count * size, size)
        ):
            if (number := known.get(frame)) is None:
                number = known[frame] = ring.end + len(new)
                new.append(frame)
            numbers.append(seen.setdefault(frame, number))
        latest[copy] = seen
    if new:
        joined = np.frombuffer(bytearray().join(new), frames.dtype)
        ring.append(torch.from_numpy(joined.reshape(len(new), -1)))
    return np.array(numbers, np.int64).reshape(frames.shape[:-1])
