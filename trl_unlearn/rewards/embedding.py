"""Turns texts into the features of a frozen backbone, at once or as a phase of a run."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from trl_unlearn.core.interfaces import Array, Points
from trl_unlearn.core.preferences import Exchange
from trl_unlearn.core.state import State
from trl_unlearn.rewards.backbone import load_backbone
from trl_unlearn.rewards.scorers import FILLED_ROWS
from trl_unlearn.rewards.text import text_scorer
from trl_unlearn.rewards.tokens import Tokens

STEPS = 100


def _shares() -> Points:
    return [(step, {"pretrain/embedded": step / STEPS}) for step in range(1, STEPS + 1)]


class Embedding:
    """The `Phase` that runs a frozen `body` on each split's distinct texts, in passes of tokens.

    Its steps are hundredths of the tokens, so only `counts_texts` makes its curves tell how much
    data there is. With `is_kept`, a resumed run need not embed again. Nor are texts that are
    `known`, from an earlier phase's `by_text`.
    """

    label, steps = "embedding", STEPS

    def __init__(
        self,
        body: nn.Module,
        tokens: Mapping[str, Tokens],
        per_pass: int,
        device: torch.device,
        *,
        counts_texts: bool = False,
        is_kept: bool = True,
        known: State | None = None,
        fills_passes: bool = False,
    ) -> None:
        self.step, self.is_kept, self._body, self._device = 0, is_kept, body, device
        self._inputs = {
            split: own.inputs(per_pass, device, fills_passes) for split, own in tokens.items()
        }
        self._passes = [
            (split, items) for split, own in self._inputs.items() for items in own.passes()
        ]
        self._digests = {
            split: [
                hashlib.blake2b(ids.tobytes(), digest_size=16).digest() for ids in own.sequences
            ]
            for split, own in tokens.items()
        }
        self._known = {
            digest.tobytes(): row
            for own in (known or {}).values()
            for digest, row in zip(own["digests"].numpy(), own["features"], strict=True)
        }
        self._done = 0
        self._features: dict[str, list[Tensor]] = {split: [] for split in tokens}
        work = np.cumsum(
            [self._inputs[split].lengths[items].sum() for split, items in self._passes]
        )
        self._ends = np.searchsorted(self.steps * work, np.arange(1, self.steps + 1) * work[-1]) + 1
        texts = np.cumsum([len(items) for _, items in self._passes])[self._ends - 1]
        self._points = _shares()
        for (_, scalars), count in zip(self._points, texts, strict=True) if counts_texts else ():
            scalars["pretrain/texts"] = float(count)
        everything = b"".join(digest for own in self._digests.values() for digest in own)
        passing = f"{per_pass} {[*tokens]}" + f" filled to {FILLED_ROWS}" * fills_passes
        self.identity = hashlib.blake2b(passing.encode() + everything).hexdigest()

    @torch.no_grad()
    def advance(self, period: int) -> None:
        if self._done < self._ends[self.step]:
            split, items = self._passes[self._done]
            digests = [self._digests[split][item] for item in items]
            if all(each in self._known for each in digests):
                rows = torch.stack([self._known[each] for each in digests]).to(self._device)
            else:
                rows = self._inputs[split].one_pass(self._body, items)
            self._features[split].append(rows)
            self._done += 1
        self.step += int(self._done == self._ends[self.step])

    def features(self, split: str) -> Tensor:
        """Return a row for each of the split's `Tokens.sequences` that is embedded so far."""
        if len(parts := self._features[split]) > 1:
            parts[:] = [torch.cat(parts)]
        return parts[0]

    def by_text(self) -> State:
        """Return each split's features, beside a digest of each row's tokens."""
        return {
            split: {
                "digests": torch.tensor(np.frombuffer(b"".join(own), np.uint8)).view(len(own), -1),
                "features": self.features(split),
            }
            for split, own in self._digests.items()
        }

    def points(self, member: int) -> Points:
        return self._points[: self.step]

    def state(self) -> State:
        features = {split: self.features(split) for split, own in self._features.items() if own}
        return {"step": self.step, "passes": self._done, "features": features}

    def load_state(self, state: State) -> None:
        self.step, self._done = state["step"], state["passes"]
        for split, rows in state["features"].items():
            self._features[split] = [rows.to(self._device, copy=True)]

    def finish(self) -> None:
        """Store nothing: the result is in `features`."""


class FinishedEmbedding:
    """The `Phase` of a run that is written again from stored features. It only draws the curve."""

    label, step, steps, identity, is_kept = Embedding.label, STEPS, STEPS, "", False

    def advance(self, period: int) -> None: ...

    def points(self, member: int) -> Points:
        return _shares()

    def state(self) -> State:
        return {}

    def load_state(self, state: State) -> None: ...

    def finish(self) -> None: ...


class Embedder:
    """Maps each exchange to the features that the backbone's head would read."""

    def __init__(self, source: str | Path, max_length: int, device: torch.device) -> None:
        self.backbone, self._device = load_backbone(source), device
        self._max_length = min(max_length, self.backbone.max_length)
        self._body = text_scorer(self.backbone, "head", 1, 0).body.to(device)
        self._per_pass = self.backbone.tokens_per_pass()

    def tokens(self, exchanges: Sequence[Exchange]) -> Tokens:
        return Tokens(self.backbone.tokenizer, exchanges, self._max_length)

    def phase(self, tokens: Mapping[str, Tokens], is_kept: bool) -> Embedding:
        """Return the phase that embeds each split's texts, with the same bits as a call."""
        return Embedding(self._body, tokens, self._per_pass, self._device, is_kept=is_kept)

    def __call__(self, exchanges: Sequence[Exchange]) -> Array:
        tokens = self.tokens(exchanges)
        features = tokens.inputs(self._per_pass, self._device).through(self._body)
        return features.cpu().numpy()[tokens.places]
