"""A run's text pairs, tokenised and, for a frozen backbone, embedded once."""

import numpy as np
import torch
from torch import Tensor

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.preferences import Preferences
from trl_unlearn.core.state import State
from trl_unlearn.privacy.pair_gradients import (
    Comparisons,
    LinearComparisons,
    NetworkComparisons,
    differences,
)
from trl_unlearn.rewards.backbone import load_backbone
from trl_unlearn.rewards.embedding import Embedding
from trl_unlearn.rewards.scorers import Scorer
from trl_unlearn.rewards.text import require_separable, text_scorer
from trl_unlearn.rewards.tokens import Tokens
from trl_unlearn.store.run_folder import RunFolder


class TextProblem:
    """Pairs of texts, for a head, adapters or a whole backbone."""

    libraries: tuple[str, ...] = ("transformers", "peft")

    def __init__(
        self,
        config: RewardConfig,
        splits: dict[str, Preferences],
        device: torch.device,
        resumed: RunFolder | None,
    ) -> None:
        self._reward = reward = config.reward
        self._splits, self._device = splits, device
        assert reward.backbone is not None
        if resumed and (resumed.backbone.exists() or resumed.checkpoint.exists()):
            self._backbone = load_backbone(resumed.backbone.absolute())
        else:
            self._backbone = load_backbone(reward.backbone)
        self._backbone.classifier.to(device)
        if config.mechanism == "dp_sgd" and reward.tune != "head":
            require_separable(self._scorer(0), self._backbone)

        max_length = min(reward.max_length, self._backbone.max_length)
        self._tokens = {
            split: Tokens(self._backbone.tokenizer, list(pairs.items), max_length)
            for split, pairs in splits.items()
        }
        self._inputs = {
            split: tokens.inputs(2 * reward.micro_batch, device)
            for split, tokens in self._tokens.items()
        }
        self._embedding: Embedding | None = None
        self._differences: Tensor | None = None
        # Sequences are sorted by length, so this is each pair's longer one.
        self.pair_sizes: Array = np.maximum(*self._sequences("train"))
        self.width: int = (
            self._backbone.classifier.get_submodule(self._backbone.head_name).in_features
            + reward.length_feature
        )
        self.description: State = {
            "tune": reward.tune,
            "lora_rank": reward.lora_rank,
            "length_feature": reward.length_feature,
            "max_length": max_length,
        }

    def _sequences(self, split: str) -> tuple[Array, Array]:
        places, pairs = self._tokens[split].places, self._splits[split]
        return places[pairs.chosen], places[pairs.rejected]

    def _scorer(self, seed: int) -> Scorer:
        how = self._reward
        scorer = text_scorer(self._backbone, how.tune, how.lora_rank, seed, how.length_feature)
        return scorer.to(self._device)

    def embedding(self, is_evaluated: bool, is_private: bool) -> Embedding | None:
        """Return the phase that embeds the texts, if the backbone is frozen."""
        if self._reward.tune == "head":
            used = {split: self._tokens[split] for split in ("train", *["test"] * is_evaluated)}
            body, per_pass = self._scorer(0).body, 2 * self._reward.micro_batch
            self._embedding = Embedding(
                body, used, per_pass, self._device, counts_texts=not is_private
            )
        return self._embedding

    def build(self, seed: int) -> tuple[Scorer, Comparisons]:
        """Return a new model and its pairs. A head's are all zeros until the texts are embedded."""
        scorer, pairs = self._scorer(seed), self._sequences("train")
        if self._reward.tune != "head":
            tokens = self._tokens["train"]
            take = tokens.padding_take(self._device)
            lengths = tokens.padded_lengths[self.pair_sizes]
            return scorer, NetworkComparisons(
                scorer, take, *pairs, self._reward.micro_batch, lengths
            )
        if self._embedding is None or self._embedding.step < self._embedding.steps:
            zeros = torch.zeros(1, self.width, device=self._device).expand(len(pairs[0]), -1)
            return scorer, LinearComparisons(scorer.head, zeros)
        if self._differences is None:
            self._differences = differences(self._embedding.features("train"), *pairs)
        return scorer, LinearComparisons(scorer.head, self._differences)

    @torch.no_grad()
    def test_rewards(self, scorer: Scorer) -> Tensor:
        if self._embedding:
            features = self._embedding.features("test")
        else:
            features = self._inputs["test"].through(scorer.body)
        rewards: Tensor = scorer.head(features)[:, 0].cpu()
        return rewards[self._tokens["test"].places]

    def counts(self, split: str) -> dict[str, int]:
        return {
            "distinct_texts": len(self._splits[split].items),
            "cut_texts": int(self._tokens[split].was_cut.sum()),
            "pairs_read_as_equal": int(np.equal(*self._sequences(split)).sum()),
        }

    def save_inputs(self, folder: RunFolder) -> None:
        self._backbone.keep(folder.backbone)
