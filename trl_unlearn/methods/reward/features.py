"""Prepares a run's pairs for a model on features, as `texts` does for one on texts."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.memory import require_memory
from trl_unlearn.core.preferences import Preferences
from trl_unlearn.core.state import State
from trl_unlearn.privacy.pair_gradients import (
    Comparisons,
    LinearComparisons,
    NetworkComparisons,
    differences,
)
from trl_unlearn.rewards.scorers import Inputs, Scorer, feature_scorer
from trl_unlearn.store.run_folder import RunFolder

PAIRS_PER_PASS = 256


class Problem(Protocol):
    """A run's prepared pairs, with `width` features. `description` goes in the model file."""

    width: int
    pair_sizes: Array
    description: State
    libraries: tuple[str, ...]

    def build(self, seed: int) -> tuple[Scorer, Comparisons]: ...

    def test_rewards(self, scorer: Scorer) -> Tensor: ...

    def counts(self, split: str) -> dict[str, int]: ...

    def save_inputs(self, folder: RunFolder) -> None: ...


class FeatureProblem:
    """Pairs of feature rows, for a linear reward or an MLP."""

    libraries: tuple[str, ...] = ()

    def __init__(
        self, config: RewardConfig, splits: dict[str, Preferences], device: torch.device
    ) -> None:
        self._train, self._hidden, self._device = splits["train"], config.network.hidden, device
        arrays = {split: np.asarray(pairs.items) for split, pairs in splits.items()}
        self.width = arrays["train"].shape[1]
        if (other := arrays.get("test", arrays["train"]).shape[1]) != self.width:
            raise UserError(
                f"the test pairs have {other} features, and the training pairs {self.width}"
            )
        require_memory(2 * sum(each.nbytes for each in arrays.values()), device, "the features")
        self._features = {
            split: torch.from_numpy(each).to(device) for split, each in arrays.items()
        }
        self.pair_sizes: Array = np.zeros(len(self._train))
        self.description: State = {"features": self.width, "hidden": self._hidden}
        if not self._hidden:
            self._differences = differences(
                self._features["train"], self._train.chosen, self._train.rejected
            )

    def build(self, seed: int) -> tuple[Scorer, Comparisons]:
        scorer = feature_scorer(self.width, self._hidden, seed).to(self._device)
        if not self._hidden:
            return scorer, LinearComparisons(scorer.head, self._differences)
        take = Inputs.from_features(self._features["train"]).take
        return scorer, NetworkComparisons(
            scorer, take, self._train.chosen, self._train.rejected, PAIRS_PER_PASS
        )

    def test_rewards(self, scorer: Scorer) -> Tensor:
        return Inputs.from_features(self._features["test"]).through(scorer)

    def counts(self, split: str) -> dict[str, int]:
        return {}

    def save_inputs(self, folder: RunFolder) -> None:
        """Save nothing: the model file is all that this model needs."""
