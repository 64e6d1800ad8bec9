"""Gaussian noise that lets a released sum outlive a change to its data (Nguyen-Tang and Arora).

Leaves and nodes are numbered from 1, and node j is released when leaf j is complete. It is the sum
of the leaves after `start(j)`, up to j.
"""

import math
from collections.abc import Iterable
from statistics import NormalDist

import numpy as np

from trl_unlearn.core.interfaces import Array


def start(node: int, is_tree: bool) -> int:
    """Of a binary tree, only the largest node that ends at each leaf: no prefix reads another."""
    return node & (node - 1) if is_tree else node - 1


def path(leaf: int, released: int, is_tree: bool) -> list[int]:
    """The released nodes that hold this leaf, earliest first."""
    nodes: list[int] = []
    node = leaf
    while node <= released and (is_tree or not nodes):
        nodes.append(node)
        node += node & -node
    return nodes


def noise_scale(norm: float, nodes: int, rho: float) -> float:
    """The deviation at which a change of `norm` in each of `nodes` has total variation `rho`."""
    if rho >= 1:
        return 0.0
    return norm * math.sqrt(nodes) / (2 * NormalDist().inv_cdf((1 + rho) / 2))


def replay_bound(changes: Iterable[float], sigma: float) -> float:
    """The largest chance that one of the nodes is not kept, given how far each can move."""
    kept = (math.erfc(each / (sigma * math.sqrt(8))) if sigma else 0.0 for each in changes)
    return 1 - math.prod(kept)


def keep_probability(noisy: Array, old: Array, new: Array, sigma: float) -> float:
    """min(1, N(noisy; new) / N(noisy; old))."""
    if not sigma:
        return float(np.array_equal(old, new))
    log_ratio = np.vdot(new - old, noisy - (old + new) / 2) / sigma**2
    return math.exp(min(0.0, float(log_ratio)))


def reflect(noisy: Array, old: Array, new: Array) -> Array:
    """In this order, no noise gives `new` itself, with no trace of `old` in the rounding."""
    reflected: Array = new + (old - noisy)
    return reflected
