"""Random streams named by their purpose, so that drawing from one never moves another."""

import hashlib
import json
import secrets

import numpy as np


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A seed that depends on `seed` and `purpose` alone.

    It has 32 bits, since many environments hand it to a library that takes no more.
    """
    digest = hashlib.blake2b(json.dumps([seed, *purpose]).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "big")


def generator(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64([seed, derive_seed(seed, *purpose)]))


def secret_generator() -> np.random.Generator:
    """For the draws that privacy rests on. Its seed and state must never be stored or shown."""
    return np.random.default_rng(secrets.randbits(256))
