"""The building blocks of privacy: float64 sums, clipping, noise and noisy selection."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops.losses import clipping_factor
from trl_unlearn.privacy.noise import secret_normals

# Rows are widened a block at a time: one that fits a CPU's cache, or keeps a GPU busy.
CPU_BLOCK_FLOATS, GPU_BLOCK_FLOATS = 2**18, 2**24


def as_float64(values: Tensor) -> Tensor:
    """Convert to float64, on the CPU if the device has none.

    Near a sum of millions, two float32 numbers are a good part of the clip apart, so one unit
    could move a rounded sum further than the noise allows for.
    """
    return (values.cpu() if values.is_mps else values).double()


def _block_rows(rows: Tensor) -> int:
    return max(1, (GPU_BLOCK_FLOATS if rows.is_cuda else CPU_BLOCK_FLOATS) // max(1, rows.shape[1]))


def row_products(rows: Tensor, vector: Tensor) -> Tensor:
    """Return `rows @ vector`, in float64."""
    size, vector = _block_rows(rows), as_float64(vector)
    products = vector.new_empty(len(rows))  # A list of small results would fragment the heap.
    for part, block in zip(products.split(size), rows.split(size), strict=True):
        part.copy_(as_float64(block) @ vector)
    return products


def weighted_sum(weights: Tensor, rows: Tensor) -> Tensor:
    """Return `weights @ rows`, in float64."""
    size, total = _block_rows(rows), as_float64(rows.new_zeros(rows.shape[1]))
    for part, block in zip(as_float64(weights).split(size), rows.split(size), strict=True):
        total += part @ as_float64(block)
    return total


def clipped_sum(gradients: Tensor, bound: float) -> Tensor:
    """Sum the rows in float64, each clipped to a norm of `bound`. One that is not finite adds 0."""
    total = as_float64(gradients.new_zeros(gradients.shape[1]))
    for block in map(as_float64, gradients.split(_block_rows(gradients))):
        factors = clipping_factor(torch.linalg.vector_norm(block, dim=1), bound)
        total += factors.nan_to_num(0.0) @ block.nan_to_num(0.0, 0.0, 0.0)
    return total


def sums_by_owner(blocks: Iterable[tuple[Tensor, Array]]) -> Iterator[Tensor]:
    """Yield each owner's whole sum, from blocks of rows with their owners in rising order.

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


def shaped_like(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Return a view of `flat` for each weight."""
    parts = flat.split([weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]


def set_noisy_gradients(
    weights: Sequence[Tensor], total: Tensor, std: float, batch: float, rng: np.random.Generator
) -> None:
    """Add Gaussian noise to the flat `total`, divide by `batch`, and write it to each `.grad`.

    It works in place, since a large model's `total` is twice the size of its weights.
    """
    for block in total.split(GPU_BLOCK_FLOATS if total.is_cuda else CPU_BLOCK_FLOATS):
        block.add_(secret_normals(len(block), total.device, rng), alpha=std).div_(batch)
    for weight, part in zip(weights, shaped_like(total, weights), strict=True):
        weight.grad = part.to(weight)  # Rounded only once it has its noise.


def noisy_count(count: int, epsilon: float, rng: np.random.Generator) -> int:
    """Add discrete Laplace noise, which is epsilon-DP where one unit moves the count by 1.

    The result is at least the noise's scale, since sums are divided by it.
    """
    up, down = rng.geometric(-math.expm1(-epsilon), 2)
    return max(count + int(up) - int(down), math.ceil(1 / epsilon))


def gumbel_top_k(scores: Array, count: int, scale: float, rng: np.random.Generator) -> Array:
    """Pick `count` entries by the exponential mechanism, without replacement."""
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
