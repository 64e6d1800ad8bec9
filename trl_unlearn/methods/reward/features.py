"""Prepares a run's pairs for a model on features, as `texts` does for one on texts."""

import functools
import logging
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core import seeding
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.memory import require_memory
from trl_unlearn.core.preferences import Preferences
from trl_unlearn.core.state import State, load_state, save_state
from trl_unlearn.methods.reward.plans import stored_plan
from trl_unlearn.ops.outliers import KEEP_THEM
from trl_unlearn.privacy.distributed import ProcessGroup
from trl_unlearn.privacy.network_gradients import NetworkComparisons
from trl_unlearn.privacy.pair_gradients import Comparisons, LinearComparisons, differences
from trl_unlearn.privacy.plan import Plan
from trl_unlearn.privacy.units import PrivacyUnits
from trl_unlearn.rewards.scaling import (
    FIELDS,
    FeatureScaling,
    additive,
    exact_scaling,
    private_scaling,
)
from trl_unlearn.rewards.scorers import Inputs, ScaledScorer, Scorer, feature_scorer
from trl_unlearn.store.run_folder import RunFolder

logger = logging.getLogger(__name__)

PAIRS_PER_PASS = 256


class Problem(Protocol):
    """A run's prepared pairs, with `width` features. `description` goes in the model file."""

    width: int
    pair_sizes: Array
    description: State
    libraries: tuple[str, ...]

    def build(self, seed: int) -> tuple[nn.Module, Comparisons]: ...

    def test_rewards(self, scorer: nn.Module) -> Tensor: ...

    def counts(self, split: str) -> dict[str, int]: ...

    def save_inputs(self, folder: RunFolder) -> None: ...


class FeatureProblem:
    """Pairs of feature rows, for a linear reward or an MLP. Without `scaling` they go in as is."""

    libraries: tuple[str, ...] = ()

    def __init__(
        self,
        config: RewardConfig,
        splits: dict[str, Preferences],
        device: torch.device,
        scaling: FeatureScaling | None = None,
        is_scaling_private: bool = False,
    ) -> None:
        self._config, self._splits, self._device = config, splits, device
        self._scaling, self._is_scaling_private = scaling, is_scaling_private
        self._train, self._hidden = splits["train"], config.network.hidden
        self._arrays = arrays = {split: np.asarray(pairs.items) for split, pairs in splits.items()}
        self.width = arrays["train"].shape[1]
        if (other := arrays.get("test", arrays["train"]).shape[1]) != self.width:
            raise UserError(
                f"the test pairs have {other} features, and the training pairs {self.width}"
            )
        require_memory(2 * sum(each.nbytes for each in arrays.values()), device, "the features")
        self.pair_sizes: Array = np.zeros(len(self._train))
        self.description: State = {"features": self.width, "hidden": self._hidden}
        if scaling is not None:
            self.description["scaling"] = scaling.state()

    def scaled(
        self, plan: Plan, units: PrivacyUnits, resumed: RunFolder | None, group: ProcessGroup | None
    ) -> "FeatureProblem":
        """Return this problem with the scaling that the config and the plan call for."""
        config, train = self._config, self._train
        if not config.scales_features:
            return self
        scaling: FeatureScaling | None
        if not plan.scaling_noise:
            scaling = exact_scaling(train, config.is_linear)
        elif group is not None and not group.is_leader:
            scaling = _from_numbers(group.receive_floats())
        else:
            if resumed is not None and stored_plan(resumed):  # A second draw would cost again.
                scaling = _from_numbers(load_state(resumed.scaling)["numbers"].numpy())
            else:
                secret = seeding.secret_generator()
                scaling = private_scaling(train, units, plan, config.is_linear, secret)
            if group is not None:
                group.send_floats(_as_numbers(scaling))
        if scaling is not None and config.data.path is None:
            scaling = additive(scaling)
        if resumed is None and (group is None or group.is_leader):
            self._warn(scaling, config.is_linear and plan.scaling_noise > 0)
        return FeatureProblem(config, self._splits, self._device, scaling, plan.scaling_noise > 0)

    def _warn(self, scaling: FeatureScaling | None, is_rough: bool) -> None:
        if scaling is None:
            logger.warning(
                "there are too few people or pairs to find the features' scales privately, so "
                "they are read as they are: they should differ by about 1 within a pair"
            )
            return
        for split, pairs in self._splits.items():
            rows = np.column_stack([pairs.chosen, pairs.rejected])
            remarks = scaling.outliers(self._arrays[split], rows)
            if is_rough and split == "train":
                remarks += scaling.far_apart(self._arrays[split], rows)
            for remark in remarks:
                logger.warning("%s pairs: %s. %s", split, remark, KEEP_THEM)

    @functools.cached_property
    def _inputs(self) -> Tensor:
        """What the scorer trains on: each pair's difference if it is linear, or each response."""
        scaling, train, features = self._scaling, self._train, self._arrays["train"]
        if scaling is None:
            inputs = torch.from_numpy(features).to(self._device, torch.float32)
            return inputs if self._hidden else differences(inputs, train.chosen, train.rejected)
        if self._hidden:
            return scaling.inputs(features).to(self._device)
        return scaling.differences(train, self._is_scaling_private).to(self._device)

    def build(self, seed: int) -> tuple[Scorer, Comparisons]:
        scorer = feature_scorer(self._inputs.shape[1], self._hidden, seed).to(self._device)
        if not self._hidden:
            return scorer, LinearComparisons(scorer.head, self._inputs)
        take = Inputs.from_features(self._inputs).take
        return scorer, NetworkComparisons(
            scorer, take, self._train.chosen, self._train.rejected, PAIRS_PER_PASS
        )

    def test_rewards(self, scorer: nn.Module) -> Tensor:
        assert isinstance(scorer, Scorer)
        features = torch.from_numpy(self._arrays["test"])
        if self._scaling is None:
            return Inputs.from_features(features.to(self._device, torch.float32)).through(scorer)
        return Inputs.from_features(features).through(ScaledScorer(self._scaling, scorer))

    def counts(self, split: str) -> dict[str, int]:
        return {}

    def save_inputs(self, folder: RunFolder) -> None:
        """Save a scaling that was drawn with noise, for `resume`. An exact one is fitted again."""
        if self._is_scaling_private:
            numbers = torch.from_numpy(_as_numbers(self._scaling))
            save_state(folder.scaling, {"numbers": numbers})


def _as_numbers(scaling: FeatureScaling | None) -> Array:
    return np.zeros(0) if scaling is None else torch.cat([*scaling.state().values()]).numpy()


def _from_numbers(numbers: Array) -> FeatureScaling | None:
    if not len(numbers):
        return None
    return FeatureScaling(dict(zip(FIELDS, np.split(numbers, len(FIELDS)), strict=True)))
