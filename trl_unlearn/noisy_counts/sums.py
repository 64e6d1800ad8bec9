"""Noisy running sums, and a deletion that leaves them distributed as a fresh run's."""

from collections.abc import Callable, Mapping

import numpy as np

from trl_unlearn.core.interfaces import Array
from trl_unlearn.ops import coupling


class NoisySums:
    """Releases sums of leaves with Gaussian noise. `count_leaf` computes a leaf's exact sum.

    Only `nodes` is ever stored: the noise, or its seed, would reveal a deleted episode.
    """

    def __init__(
        self,
        count_leaf: Callable[[int], Array],
        sigma: float,
        is_tree: bool,
        noise: np.random.Generator,
    ) -> None:
        self.nodes: list[Array] = []
        self._count_leaf, self._sigma, self._is_tree = count_leaf, sigma, is_tree
        self._noise = noise
        self._leaves: dict[int, Array] = {}
        self._last_prefix: dict[int, tuple[Array, int]] = {}

    def _leaf(self, leaf: int) -> Array:
        if leaf not in self._leaves:
            self._leaves[leaf] = self._count_leaf(leaf)
        return self._leaves[leaf]

    def _clean(self, node: int, instead: Mapping[int, Array]) -> Array:
        leaves = range(coupling.start(node, self._is_tree) + 1, node + 1)
        return np.asarray(sum(instead[at] if at in instead else self._leaf(at) for at in leaves))

    def release(self) -> None:
        clean = self._clean(len(self.nodes) + 1, {})
        self.nodes.append(clean + self._noise.normal(0, self._sigma, clean.shape))

    def prefix(self, leaves: int) -> tuple[Array, float]:
        """Return the noisy sum of the first `leaves` leaves, and its noise's standard deviation."""
        node, chain = leaves, []
        while node and node not in self._last_prefix:
            chain.append(self.nodes[node - 1])
            node = coupling.start(node, self._is_tree)
        total, terms = self._last_prefix.get(node, (np.zeros(()), 0))
        total, terms = sum(reversed(chain), total), terms + len(chain)
        self._last_prefix = {leaves: (total, terms)}
        return total, self._sigma * terms**0.5

    def delete(
        self, leaves: set[int], erase: Callable[[], None], coins: np.random.Generator
    ) -> int | None:
        """Call `erase`, which removes episodes from `leaves`, and keep each node that still fits.

        Return the first node that is rejected, if any. It is reflected and becomes the last, since
        every later one depended on its old value.
        """
        released = {leaf for leaf in leaves if leaf <= len(self.nodes)}
        before = {leaf: self._leaf(leaf) for leaf in released}
        erase()
        for leaf in released:
            del self._leaves[leaf]
        paths = (coupling.path(leaf, len(self.nodes), self._is_tree) for leaf in released)
        for node in sorted({node for own in paths for node in own}):
            sums = self.nodes[node - 1], self._clean(node, before), self._clean(node, {})
            if coins.random() >= coupling.keep_probability(*sums, self._sigma):
                self.nodes[node - 1 :] = [coupling.reflect(*sums)]
                self._leaves = {leaf: own for leaf, own in self._leaves.items() if leaf <= node}
                self._last_prefix = {}
                return node
        return None
