"""Networks that map responses to rewards, and a way to run them on many responses."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.modules import initialising
from trl_unlearn.privacy.pair_gradients import Take, passes
from trl_unlearn.rewards.scaling import FeatureScaling

FLOATS_PER_PASS = 2**20
# The most responses in a filled pass, since each length wastes up to one pass.
FILLED_ROWS = 16


@dataclass(frozen=True)
class Inputs:
    """Numbered responses, which `take` batches. `lengths` has one for each, in rising order.

    The lengths in a pass add up to at most `per_pass`, unless it has just one response.
    The coarse rounding of bfloat16 follows a pass's shape, so one response would change others'
    outputs, unless it `fills_passes` to a shape that follows from their length alone.
    """

    take: Take
    lengths: Array
    per_pass: int
    fills_passes: bool = False

    @classmethod
    def from_features(cls, features: Tensor) -> "Inputs":
        def take(items: Array) -> Tensor:
            return features.index_select(0, torch.from_numpy(items).to(features.device))

        return cls(take, np.ones(len(features), int), max(1, FLOATS_PER_PASS // features.shape[1]))

    def passes(self) -> Iterator[Array]:
        """Split the responses into passes of one length, as some models read their padding."""
        groups = np.split(np.arange(len(self.lengths)), np.flatnonzero(np.diff(self.lengths)) + 1)
        for group in filter(len, groups):
            yield from passes(group, self._rows_beside(group[0]))

    def _rows_beside(self, item: int) -> int:
        rows = max(1, self.per_pass // int(self.lengths[item]))
        return min(rows, FILLED_ROWS) if self.fills_passes else rows

    def one_pass(self, network: nn.Module, items: Array) -> Tensor:
        filled = np.resize(items, self._rows_beside(items[0])) if self.fills_passes else items
        outputs: Tensor = network(self.take(filled))
        return outputs[: len(items)]

    @torch.no_grad()
    def through(self, network: nn.Module) -> Tensor:
        """Run the network on all of them."""
        # Written in place: small results kept between large temporaries would fragment the heap.
        parts = self.passes()
        first = self.one_pass(network, next(parts))
        outputs = first.new_empty(len(self.lengths), *first.shape[1:])
        outputs[: len(first)] = first
        for part in parts:
            outputs[part[0] : part[-1] + 1] = self.one_pass(network, part)
        return outputs


class Scorer(nn.Module):
    """A linear head on a body. A bias would cancel in every pair, so none is trained."""

    def __init__(self, body: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.body, self.head = body, head

    def forward(self, responses: Tensor) -> Tensor:
        rewards: Tensor = self.head(self.body(responses))[:, 0]
        return rewards


class ScaledScorer(nn.Module):
    """A float64 copy of a scorer behind its scaling, which takes features in the user's units."""

    def __init__(self, scaling: FeatureScaling, scorer: Scorer) -> None:
        super().__init__()
        self.scaling, hidden = scaling, [each.out_features for each in _layers(scorer.body)]
        self.scorer = feature_scorer(scaling.width, hidden, 0).double()
        self.scorer.load_state_dict(scorer.state_dict())

    def forward(self, features: Tensor) -> Tensor:
        rewards: Tensor = self.scorer(self.scaling(features))
        return rewards


def _layers(body: nn.Module) -> list[nn.Linear]:
    return [each for each in body.children() if isinstance(each, nn.Linear)]


def feature_scorer(features: int, hidden: Sequence[int], seed: int) -> Scorer:
    widths = [features, *hidden]
    with initialising(seed, "reward model"):
        layers = [
            part for sizes in itertools.pairwise(widths) for part in (nn.Linear(*sizes), nn.ReLU())
        ]
        head = nn.Linear(widths[-1], 1, bias=False)
    if not hidden:
        nn.init.zeros_(head.weight)
    return Scorer(nn.Sequential(*layers), head).eval()


def trained_weights(scorer: nn.Module) -> dict[str, Tensor]:
    """Return live views of the weights that are trained."""
    return {name: each.detach() for name, each in scorer.named_parameters() if each.requires_grad}
