"""Couples Gaussian noise, so that a noisy sum can survive a deletion (Nguyen-Tang and Arora).

Leaves and nodes are numbered from 1. Node j is released when leaf j is complete, and is the sum of
the leaves after `start(j)`, up to j.
"""

import math
from collections.abc import Iterable
from statistics import NormalDist

import numpy as np

from trl_unlearn.core.interfaces import Array


def start(node: int, is_tree: bool) -> int:
    """Return the last leaf before this node's range. A tree has a Fenwick tree's nodes."""
    return node & (node - 1) if is_tree else node - 1


def path(leaf: int, released: int, is_tree: bool) -> list[int]:
    """Return the released nodes that include this leaf, earliest first."""
    nodes: list[int] = []
    node = leaf
    while node <= released and (is_tree or not nodes):
        nodes.append(node)
        node += node & -node
    return nodes


def noise_scale(norm: float, nodes: int, rho: float) -> float:
    """Return the sigma at which a change of `norm` in each of `nodes` has total variation `rho`."""
    if rho >= 1:
        return 0.0
    return norm * math.sqrt(nodes) / (2 * NormalDist().inv_cdf((1 + rho) / 2))


def replay_bound(changes: Iterable[float], sigma: float) -> float:
    """Bound the chance that some node is rejected, given how far each one's sum can move."""
    kept = (math.erfc(each / (sigma * math.sqrt(8))) if sigma else 0.0 for each in changes)
    return 1 - math.prod(kept)


def keep_probability(noisy: Array, old: Array, new: Array, sigma: float) -> float:
    """Return the chance of keeping a noisy sum: min(1, N(noisy; new) / N(noisy; old))."""
    if not sigma:
        return float(np.array_equal(old, new))
    log_ratio = np.vdot(new - old, noisy - (old + new) / 2) / sigma**2
    return math.exp(min(0.0, float(log_ratio)))


def reflect(noisy: Array, old: Array, new: Array) -> Array:
    """Reflect a rejected sum onto `new`. In this order, zero noise gives exactly `new`."""
    reflected: Array = new + (old - noisy)
    return reflected
