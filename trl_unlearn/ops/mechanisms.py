"""Bounding what one unit adds, and the noisy choices that hide it."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.losses import clipping_factor


def clipped_sum(gradients: Tensor, bound: float) -> Tensor:
    """The sum of the rows, each cut to a norm of `bound`. One that is not finite counts as zero."""
    gradients = gradients.float()
    factors = clipping_factor(torch.linalg.vector_norm(gradients, dim=1), bound)
    return factors.nan_to_num(0.0) @ gradients.nan_to_num(0.0, 0.0, 0.0)


def sums_by_owner(blocks: Iterable[tuple[Tensor, Array]]) -> Iterator[Tensor]:
    """Each owner's total, whole, from blocks of rows with their owners in rising order.

    A block's last owner is held back, since their rows may go on in the next.
    """
    held, held_owner = None, None
    for rows, owners in blocks:
        distinct, places = np.unique(owners, return_inverse=True)
        sums = rows.new_zeros(len(distinct), rows.shape[1])
        sums.index_add_(0, torch.from_numpy(places).to(rows.device), rows)
        if held is not None and held_owner == distinct[0]:
            sums[:1] += held
        elif held is not None:
            yield held
        yield sums[:-1]
        held, held_owner = sums[-1:], distinct[-1]
    if held is not None:
        yield held


def gumbel_top_k(scores: Array, count: int, scale: float, rng: np.random.Generator) -> Array:
    """The same as `count` draws of the exponential mechanism, without replacement."""
    return np.argsort(-(scores + scale * rng.gumbel(size=len(scores))))[:count]


def peel(values: Array, count: int, scale: float, rng: np.random.Generator) -> Array:
    """Pick `count` entries one at a time by noisy maximum, noise those, and zero the rest."""
    sizes, peeled = np.abs(values).astype(float), np.zeros(len(values))
    for _ in range(count):
        pick = np.argmax(sizes + scale * rng.laplace(size=len(sizes)))
        sizes[pick], peeled[pick] = -np.inf, values[pick] + scale * rng.laplace()
    return peeled


def keep_largest(values: Array, count: int) -> Array:
    kept, largest = np.zeros_like(values), np.argsort(-np.abs(values))[:count]
    kept[largest] = values[largest]
    return kept


def project(values: Array, radius: float) -> Array:
    norm = float(np.linalg.norm(values))
    return values if norm <= radius else values * (radius / norm)
