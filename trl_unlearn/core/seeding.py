"""Random streams derived from a seed and a purpose, so that using one never affects another."""

import hashlib
import json
import secrets
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from randomgen import ChaCha


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a seed that depends only on `seed` and `purpose`.

    It has 32 bits, since many environments pass it to a library that takes no more.
    """
    digest = hashlib.blake2b(json.dumps([seed, *purpose]).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "big")


def generator(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64([seed, derive_seed(seed, *purpose)]))


class UniformStream:
    """Uniform draws that depend on a seed and the step alone, and so have no state to save."""

    STEPS_PER_BLOCK = 256

    def __init__(self, seeds: Sequence[int], purpose: str, count: int) -> None:
        self._seeds, self._purpose, self._count, self._block = seeds, purpose, count, -1

    def at(self, step: int) -> NDArray[np.float64]:
        """Return the draws for `step`, as `[seeds, count]`."""
        block, place = divmod(step, self.STEPS_PER_BLOCK)
        if block != self._block:
            shape = self.STEPS_PER_BLOCK, self._count
            draws = [generator(seed, self._purpose, block).random(shape) for seed in self._seeds]
            self._block, self._draws = block, np.stack(draws, 1)
        return self._draws[place, :]


def secret_generator() -> np.random.Generator:
    """Return a ChaCha20 generator, keyed by the operating system, for privacy noise.

    Its key and state must never be stored or shown.
    """
    return np.random.Generator(ChaCha(key=secrets.randbits(256), rounds=20))
