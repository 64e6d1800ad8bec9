"""Stands a short number in for each image of a log, so that its rows read as any table's."""

import hashlib
from dataclasses import replace

import numpy as np
import torch

from trl_unlearn.core.codecs import Codecs, ObservationCodec
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import Log
from trl_unlearn.core.memory import require_memory
from trl_unlearn.data.image_replay import SIDES

# A number is written as this many bytes, each in a column, so that no reader rounds it.
DIGITS = 4
NUMBER = ObservationCodec({"type": "Box", "shape": [DIGITS], "bytes": True, "scale": 1})


class Pictures:
    """The distinct observations of one log, as rows of `codec`. Equal ones get one number."""

    codec: ObservationCodec | None = None

    def __init__(self) -> None:
        self._rows: list[Array] = []
        self._numbers: dict[bytes, int] = {}

    def numbered(self, rows: Array) -> Array:
        """Keep these rows, and return each one's digits."""
        numbers = []
        for row in np.ascontiguousarray(rows):
            number = self._numbers.setdefault(hashlib.sha256(row).digest(), len(self._rows))
            self._rows += [row] * (number == len(self._rows))
            numbers.append(number)
        return np.array(numbers, "<u4")[:, None].view(np.uint8)

    def put_back(self, log: Log, path: object, wanted: Codecs | None) -> Log:
        """Return a log that was read in digits, with its observations."""
        assert self.codec is not None
        codec, steps = self.codec, dict(log.steps)
        if not wanted and (inside := codec.mask_inside()):
            codec = codec.with_mask(inside)
        is_appended = codec.appends_mask if wanted else codec.mask is None
        masks = log.mask_size * is_appended
        shape = len(log), codec.size + masks
        require_memory(
            2 * shape[0] * shape[1] * codec.dtype.itemsize, torch.device("cpu"), str(path)
        )
        for side in SIDES:
            digits, rows = log.steps[side][:, :DIGITS], np.empty(shape, codec.dtype)
            for row, number in zip(
                rows, digits.astype(np.uint8, "C").view("<u4")[:, 0], strict=True
            ):
                row[: codec.size] = self._rows[number]
            rows[:, codec.size :], steps[side] = log.steps[side][:, DIGITS : DIGITS + masks], rows
        described = None if wanted else codec.description
        return replace(log, steps=steps, mask_size=masks, observations=described)


def in_digits(codecs: Codecs) -> Codecs:
    """Return the codecs by which a log of pictures' numbers is read."""
    size = codecs.observations.mask_size
    return Codecs(NUMBER.with_mask({"size": size} if size else None), codecs.actions)
