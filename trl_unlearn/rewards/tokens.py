"""Exchanges as token ids, cut to length at the prompt first."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.preferences import Exchange
from trl_unlearn.privacy.pair_gradients import Take
from trl_unlearn.rewards.chat import render
from trl_unlearn.rewards.scorers import Inputs

# Marks padding apart from any token, since a text may hold the token that pads.
PADDING = -1
TEXTS_PER_CALL = 256
# A policy keeps this share of a long text for the end of its prompt, which the reply hangs on.
PROMPT_SHARE = 0.25
# In training, texts are padded to a multiple of this, so that many pairs share a length.
PADDING_STEP = 16


Ids = TypeVar("Ids", int, Tensor)


def as_prompt(ids: Ids) -> Ids:
    """Mark a prompt's token by a number below `PADDING`, or take the mark off again."""
    return PADDING - 1 - ids


class Tokens:
    """The exchanges' distinct token `sequences`, sorted so as not to show which was chosen.

    `places` gives each exchange's sequence, and `was_cut` whether it lost tokens.
    `padded_lengths` has each sequence's length, rounded up. `for_policy`, a plain reply gets the
    token that ends a text, and a prompt's tokens are marked by `as_prompt`.
    """

    def __init__(
        self,
        tokenizer: Any,
        exchanges: Sequence[Exchange],
        max_length: int,
        for_policy: bool = False,
    ) -> None:
        encoded = list(_encode(tokenizer, exchanges, max_length, for_policy))
        distinct = sorted({ids for ids, _ in encoded}, key=lambda ids: (len(ids), ids))
        place_of = {ids: place for place, ids in enumerate(distinct)}
        self.sequences = [np.frombuffer(ids, np.int32) for ids in distinct]
        self.places = np.array([place_of[ids] for ids, _ in encoded], dtype=np.int64)
        self.was_cut = np.array([was_cut for _, was_cut in encoded], dtype=bool)
        self._lengths = np.array([len(each) for each in self.sequences])
        self.padded_lengths = np.minimum(self._lengths + -self._lengths % PADDING_STEP, max_length)

    def inputs(self, per_pass: int, device: torch.device, fills_passes: bool = False) -> Inputs:
        def take(items: Array) -> Tensor:
            rows = [torch.tensor(self.sequences[item], dtype=torch.int64) for item in items]
            return pad_sequence(rows, batch_first=True, padding_value=PADDING).to(device)

        return Inputs(take, self._lengths, per_pass, fills_passes)

    def padding_take(self, device: torch.device) -> Take:
        """Return a `take` that pads a batch to the greatest of its `padded_lengths`."""
        take = self.inputs(1, device).take

        def padded(items: Array) -> Tensor:
            more = int(self.padded_lengths[items].max() - self._lengths[items].max())
            return functional.pad(take(items), (0, more), value=PADDING)

        return padded


def _encode(
    tokenizer: Any, exchanges: Sequence[Exchange], max_length: int, for_policy: bool
) -> Iterator[tuple[bytes, bool]]:
    special = set(tokenizer.all_special_ids)
    for start in range(0, len(exchanges), TEXTS_PER_CALL):
        batch, encoded = exchanges[start : start + TEXTS_PER_CALL], {}
        # A chat template writes the special tokens itself.
        for is_plain in {isinstance(each.reply, str) for each in batch}:
            own = {
                each: render(tokenizer, each)
                for each in batch
                if isinstance(each.reply, str) == is_plain
            }
            end = tokenizer.eos_token if for_policy and is_plain else ""
            found = tokenizer(
                [text.removesuffix(end) + end for text, _ in own.values()],
                add_special_tokens=is_plain,
                return_offsets_mapping=True,
                verbose=False,
            )
            for (each, (_, reply_start)), ids, spans in zip(
                own.items(), found["input_ids"], found["offset_mapping"], strict=True
            ):
                prompt_end = tokens_before(reply_start, spans)
                if for_policy:
                    kept = cut_for_policy(ids, prompt_end, max_length, special)
                else:
                    kept = cut(ids or [tokenizer.pad_token_id], prompt_end, max_length, special)
                encoded[each] = np.array(kept, np.int32).tobytes(), len(kept) < len(ids)
        yield from (encoded[each] for each in batch)


def tokens_before(place: int, spans: list[tuple[int, int]]) -> int:
    """Count the tokens up to the last one that ends by this place in the text."""
    return max((at + 1 for at, (_, end) in enumerate(spans) if 0 < end <= place), default=0)


def cut_for_policy(
    ids: list[int], prompt_end: int, max_length: int, special: set[int]
) -> list[int]:
    """Cut a text, and mark its prompt. A reply that is cut does not end, and keeps some context."""
    prompt, reply = ids[:prompt_end], ids[prompt_end:]
    room = max(max_length - len(reply), int(PROMPT_SHARE * max_length))
    if (excess := len(prompt) - room) > 0:
        del prompt[(first := int(prompt[0] in special)) : first + excess]
    return [*map(as_prompt, prompt), *reply][:max_length]


def cut(ids: list[int], prompt_end: int, max_length: int, special: set[int]) -> list[int]:
    """Drop the prompt's oldest tokens, then the reply's last. A special token at an end stays."""
    if (excess := len(ids) - max_length) <= 0:
        return ids
    first, last = int(ids[0] in special), len(ids) - (ids[-1] in special)
    from_prompt = min(excess, max(0, min(prompt_end, last) - first))
    return ids[:first] + ids[first + from_prompt : last - (excess - from_prompt)] + ids[last:]
