"""Seeded initialisation of torch modules."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trl_unlearn.core.seeding import derive_seed


@contextmanager
def initialising(seed: int, purpose: str) -> Iterator[None]:
    """Seed torch's global generator, which modules initialise from, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, purpose))
        yield
