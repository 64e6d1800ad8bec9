"""What a stored text model is, and how its backbone, tokens and scorer are made from that."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import torch
from torch import Tensor, nn

from trl_unlearn.core.preferences import Exchange
from trl_unlearn.core.state import State
from trl_unlearn.rewards.backbone import Backbone, load_backbone, load_language_model
from trl_unlearn.rewards.policy import ImplicitReward
from trl_unlearn.rewards.scorers import Scorer
from trl_unlearn.rewards.text import merged, text_scorer
from trl_unlearn.rewards.tokens import Tokens
from trl_unlearn.rewards.tuning import merge_into


@dataclass(frozen=True)
class TextModel:
    """A reward model's settings or, with DPO's `beta`, a policy's."""

    tune: str
    lora_rank: int
    length_feature: bool
    max_length: int
    beta: float | None = None

    @classmethod
    def stored_in(cls, model: State) -> "TextModel":
        return cls(**{each.name: model[each.name] for each in fields(cls) if each.name in model})

    @property
    def description(self) -> State:
        return {name: each for name, each in asdict(self).items() if each is not None}

    def load_backbone(
        self, source: str | Path, dtype: torch.dtype = torch.float32, depth: float = 1.0
    ) -> Backbone:
        if self.beta:
            return load_language_model(source, dtype)
        return load_backbone(source, dtype, depth)

    def tokens(self, backbone: Backbone, exchanges: Sequence[Exchange]) -> Tokens:
        return Tokens(backbone.tokenizer, exchanges, self.max_length, bool(self.beta))

    def scorer(self, backbone: Backbone, seed: int) -> Scorer | ImplicitReward:
        if self.beta:
            return ImplicitReward(backbone, self.tune, self.lora_rank, seed, self.beta)
        return text_scorer(backbone, self.tune, self.lora_rank, seed, self.length_feature)

    def rewards(self, scorer: nn.Module, backbone: Backbone, tokens: Tokens) -> Tensor:
        """Return the reward of each exchange, on the CPU."""
        per_pass = backbone.tokens_per_pass(bool(self.beta))
        inputs = tokens.inputs(per_pass, backbone.model.device, backbone.rounds_coarsely)
        return inputs.through(scorer).cpu()[tokens.places]


def as_stock_model(scorer: Scorer | ImplicitReward, backbone: Backbone) -> Backbone:
    """Return the stock model that a scorer has become. Neither argument can be used afterwards."""
    if isinstance(scorer, ImplicitReward):
        return merge_into(backbone, scorer.policy)
    return merged(scorer, backbone)
