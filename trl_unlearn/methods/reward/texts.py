"""A run's text pairs, tokenised and, for a frozen backbone, embedded once."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.preferences import Preferences
from trl_unlearn.core.state import State, load_state, save_state
from trl_unlearn.core.stored import FOLDER_CHECKSUMS, file_hash
from trl_unlearn.privacy.network_gradients import NetworkComparisons
from trl_unlearn.privacy.pair_gradients import Comparisons, LinearComparisons, differences
from trl_unlearn.rewards.embedding import Embedding
from trl_unlearn.rewards.scorers import Scorer
from trl_unlearn.rewards.text_models import TextModel
from trl_unlearn.rewards.tuning import checkpoint_layers, is_separable
from trl_unlearn.store.run_folder import RunFolder


def embeddings_file(folder: RunFolder) -> Path:
    return folder.inputs / "embeddings.safetensors"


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
        self._splits, self._device, self._keeps_features = splits, device, config.refits_cheaply
        assert reward.backbone is not None
        is_stored = resumed and (resumed.backbone.exists() or resumed.checkpoint.exists())
        source = resumed.backbone.absolute() if resumed and is_stored else reward.backbone
        how = reward.tune, reward.lora_rank, reward.length_feature, reward.max_length
        model = TextModel(*how, config.value_of("dpo.beta"))
        self._backbone = model.load_backbone(source, getattr(torch, reward.dtype), reward.depth)
        self._model = replace(model, max_length=min(model.max_length, self._backbone.max_length))
        self._backbone.model.to(device)
        self._is_separable = (
            config.mechanism == "dp_sgd"
            and not self.is_frozen
            and is_separable(self._scorer(0), self._backbone)
        )

        self._tokens = {
            split: self._model.tokens(self._backbone, list(pairs.items))
            for split, pairs in splits.items()
        }
        self._embedding: Embedding | None = None
        self._differences: Tensor | None = None
        self._kept_in: RunFolder | None = None
        # Sequences are sorted by length, so this is each pair's longer one.
        self.pair_sizes: Array = np.maximum(*self._sequences("train"))
        self.width: int = self._backbone.width + reward.length_feature
        self.description: State = self._model.description

    def _sequences(self, split: str) -> tuple[Array, Array]:
        places, pairs = self._tokens[split].places, self._splits[split]
        return places[pairs.chosen], places[pairs.rejected]

    def _scorer(self, seed: int) -> nn.Module:
        scorer = self._model.scorer(self._backbone, seed).to(self._device)
        wants = self._reward.gradient_checkpointing and not self.is_frozen
        if wants and not checkpoint_layers(scorer):
            raise UserError(f"{self._reward.backbone} has no reward.gradient_checkpointing")
        return scorer

    @property
    def is_frozen(self) -> bool:
        return self._reward.tune == "head"

    def embedding(
        self,
        splits: Sequence[str],
        is_private: bool,
        folder: RunFolder | None,
        replaced: RunFolder | None,
    ) -> Embedding:
        """Return the phase that embeds the texts, but for those that the `replaced` run has."""
        scorer = self._scorer(0)
        assert isinstance(scorer, Scorer)
        self._kept_in, known = folder if self._keeps_features else None, None
        # A pass's shape changes its rounding, so a kept row would owe some bits to other texts.
        is_alone = self._keeps_features and self._device.type == "cpu"
        if folder and replaced and embeddings_file(replaced).exists():
            old, new = (file_hash(at.backbone / FOLDER_CHECKSUMS) for at in (replaced, folder))
            known = load_state(embeddings_file(replaced)) if old == new else None
        self._embedding = Embedding(
            scorer.body,
            {split: self._tokens[split] for split in splits},
            1 if is_alone else self._backbone.tokens_per_pass(),
            self._device,
            counts_texts=not is_private,
            known=known,
            fills_passes=self._backbone.rounds_coarsely,
        )
        return self._embedding

    def keep_features(self) -> None:
        """Save the finished embedding, from which a deletion fits a head without privacy again."""
        if self._kept_in and self._embedding:
            self._kept_in.inputs.mkdir(exist_ok=True)
            save_state(embeddings_file(self._kept_in), self._embedding.by_text())

    def build(self, seed: int) -> tuple[nn.Module, Comparisons]:
        """Return a new model and its pairs. A head's are all zeros until the texts are embedded."""
        scorer, pairs, tokens = self._scorer(seed), self._sequences("train"), self._tokens["train"]
        if not self.is_frozen:
            return scorer, NetworkComparisons(
                scorer,
                tokens.padding_take(self._device),
                *pairs,
                self._reward.micro_batch,
                tokens.padded_lengths[self.pair_sizes],
                fills_passes=self._backbone.rounds_coarsely,
                is_separable=self._is_separable,
            )
        assert isinstance(scorer, Scorer)
        if self._embedding is None or self._embedding.step < self._embedding.steps:
            zeros = torch.zeros(1, self.width, device=self._device).expand(len(pairs[0]), -1)
            return scorer, LinearComparisons(scorer.head, zeros)
        if self._differences is None:
            self._differences = differences(self._embedding.features("train"), *pairs)
        return scorer, LinearComparisons(scorer.head, self._differences)

    @torch.no_grad()
    def test_rewards(self, scorer: nn.Module) -> Tensor:
        if self._embedding is None:
            return self._model.rewards(scorer, self._backbone, self._tokens["test"])
        assert isinstance(scorer, Scorer)
        rewards: Tensor = scorer.head(self._embedding.features("test"))[:, 0].cpu()
        return rewards[self._tokens["test"].places]

    def counts(self, split: str) -> dict[str, int]:
        return {
            "distinct_texts": len(self._splits[split].items),
            "cut_texts": int(self._tokens[split].was_cut.sum()),
            "pairs_read_as_equal": int(np.equal(*self._sequences(split)).sum()),
        }

    def save_inputs(self, folder: RunFolder) -> None:
        self._backbone.keep(folder.backbone)
