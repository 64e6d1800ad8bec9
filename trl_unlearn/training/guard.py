"""Weighs the experts by how well they predict target steps that none of them has learned from."""

import numpy as np

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, ExpertMix, Rows, Weights
from trl_unlearn.core.state import State
from trl_unlearn.ops.stacking import best_mix
from trl_unlearn.rollout.averages import Averages

# The experts keep learning, so errors are remembered for this share of the steps so far.
MEMORY_SHARE, LONGEST_MEMORY = 0.25, 2_000
# Errors show only on the actions that are taken, and the target alone knows least of the others.
# So its mean squared error counts this much more, and noise does not take weight from a source.
HANDICAP = 0.25


class Guard:
    """Sets the mix of a learner's experts: one for each source, and last one without any."""

    def __init__(self, learner: Weights, members: int, sources: int) -> None:
        if not isinstance(learner, ExpertMix):
            raise UserError("transfer.guard needs an algorithm that has an expert for each source")
        self._learner = learner
        self._experts = [*(f"source_{at}" for at in range(sources)), "target_only"]
        self._products = np.zeros((members, sources + 1, sources + 1))

    def reweigh(self, target: Rows, before: int, now: int, averages: Averages) -> None:
        """Update the mix from the steps `before` to `now`, which must not be learned from yet."""
        errors = self._learner.errors(target.held_out(now - before)).astype(float)
        if not np.isfinite(errors).all():
            return  # The next update says what has gone wrong.
        novelty = min(1.0, (now - before) / min(MEMORY_SHARE * now, LONGEST_MEMORY))
        weights: list[Array] = []
        for member, (products, own) in enumerate(zip(self._products, errors, strict=True)):
            products += novelty * ((own[:, :, None] * own[:, None]).mean(0) - products)
            weights.append(_weights(products))
            for at, name in enumerate(self._experts):
                averages.add(member, f"transfer/weight/{name}", weights[-1][at])
                averages.add(member, f"transfer/held_out_error/{name}", products[at, at] ** 0.5)
        self._learner.trust(np.stack(weights))

    def member_state(self, member: int) -> State:
        return {"products": self._products[member].tolist()}

    def load_member_state(self, member: int, state: State) -> None:
        self._products[member] = state["products"]


def _weights(products: Array) -> Array:
    is_alone = np.eye(len(products))[-1]
    if not products.any():  # Nothing has been paid or predicted yet.
        return np.asarray((1 - is_alone) / (len(products) - 1))
    return best_mix(products * (1 + HANDICAP * np.diag(is_alone)))
