"""A language model as a scorer, by DPO's implicit reward (Rafailov et al., 2023).

That is beta times the log of a reply's chance under the model, over its chance before tuning. The
Bradley-Terry loss on it is DPO's, so a policy trains as any reward model does.
"""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional

from trl_unlearn.rewards.backbone import Backbone
from trl_unlearn.rewards.tokens import PADDING, as_prompt
from trl_unlearn.rewards.tuning import add_adapters, computing_in, trainable_copy

IGNORED = -100


def reply_log_probs(model: Any, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the log of each reply's chance, given its prompt."""
    tokens = torch.where(ids < PADDING, as_prompt(ids), ids.clamp(min=0))
    targets = functional.pad(ids.where(ids >= 0, IGNORED)[:, 1:], (0, 1), value=IGNORED)
    with computing_in(dtype, ids.device):
        logits = model(tokens, attention_mask=(ids != PADDING).long(), use_cache=False).logits
    losses = functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="none"
    )
    return -losses.view_as(ids).sum(1)


class ImplicitReward(nn.Module):
    """Scores token ids by how much likelier the `policy` finds them than the backbone does."""

    def __init__(
        self, backbone: Backbone, tune: str, lora_rank: int, seed: int, beta: float
    ) -> None:
        super().__init__()
        self.policy, self.reference = trainable_copy(backbone, tune == "full"), backbone.model
        self._beta, self._dtype = beta, backbone.dtype
        if tune == "lora":
            head, layers = self.policy.get_output_embeddings(), self.policy.named_modules()
            add_adapters(self.policy, lora_rank, seed, [name for name, at in layers if at is head])
        self.eval()

    def forward(self, ids: Tensor) -> Tensor:
        with torch.no_grad():
            before = reply_log_probs(self.reference, ids, self._dtype)
        return self._beta * (reply_log_probs(self.policy, ids, self._dtype) - before)

    def save_adapter(self, folder: Path, base: str | None) -> None:
        """Save the adapters as `peft` does. `base` is the name that it loads the backbone by."""
        import peft

        weights = peft.get_peft_model_state_dict(self.policy, save_embedding_layers=False)
        named = {f"base_model.model.{name}": each.contiguous() for name, each in weights.items()}
        (folder / "adapter_model.safetensors").write_bytes(save(named, {"format": "pt"}))
        stated = {"base_model_name_or_path": base, "task_type": "CAUSAL_LM", "inference_mode": True}
        dataclasses.replace(self.policy.peft_config["default"], **stated).save_pretrained(folder)
