"""Random streams named by their purpose, so that drawing from one never moves another."""

import hashlib
import json
import secrets
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from randomgen import ChaCha


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A seed that depends on `seed` and `purpose` alone.

    It has 32 bits, since many environments hand it to a library that takes no more.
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
        """`[seeds, count]`."""
        block, place = divmod(step, self.STEPS_PER_BLOCK)
        if block != self._block:
            shape = self.STEPS_PER_BLOCK, self._count
            draws = [generator(seed, self._purpose, block).random(shape) for seed in self._seeds]
            self._block, self._draws = block, np.stack(draws, 1)
        return self._draws[place, :]


def secret_generator() -> np.random.Generator:
    """Return a ChaCha20 generator with a key from the system, for the draws that privacy rests on.

    Its key and state must never be stored or shown.
    """
    return np.random.Generator(ChaCha(key=secrets.randbits(256), rounds=20))
