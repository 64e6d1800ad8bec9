"""What the card of a text reward model, or of a language model, says about its use."""

import inspect

from trl_unlearn.data.exchanges import joined
from trl_unlearn.rewards.tokens import cut, tokens_before

WITH_THE_PACKAGE = """\
It gives one reward for each reply. Only differences between rewards mean anything.

```python
import trl_unlearn

model = trl_unlearn.load(".")
rewards = model.score(["A reply."], ["Its prompt."])
reward_func = model.reward_function()  # For `reward_funcs` in TRL's GRPOTrainer or RLOOTrainer.
```"""

FOLDER_IN_TRL = {
    False: "TRL can also take this folder's path in `reward_funcs`. That gives the same scores "
    "only up to {most:,} tokens, since TRL cuts nothing, and only with a space between a plain "
    "prompt and its reply.",
    True: "**Do not give TRL this folder's path.** It would leave out the special tokens of a "
    "plain text, and cut nothing.",
}

WITH_TRANSFORMERS = '''\
With `transformers` alone, this gives the same scores, for plain texts and for messages that have no
tool calls:

```python
import os

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
classifier = AutoModelForSequenceClassification.from_pretrained(".")


{functions}

@torch.no_grad()
def reward(prompt, reply):
    """Score a reply. It and its prompt are both texts, or both lists of messages."""
    if is_plain := isinstance(reply, str):
        prompt, reply = joined(prompt, reply)
        text, start = prompt + reply, len(prompt)
    else:
        text, other = (
            tokenizer.apply_chat_template([*prompt, *reply[:-1], last], tokenize=False)
            for last in (reply[-1], reply[-1] | dict(content="\\0"))
        )
        start = len(os.path.commonprefix([text, other]))
    found = tokenizer(text, add_special_tokens=is_plain, return_offsets_mapping=True, verbose=False)
    ids, before = found.input_ids, tokens_before(start, found.offset_mapping)
    ids = cut(ids or [tokenizer.pad_token_id], before, {most}, set(tokenizer.all_special_ids))
    return classifier(torch.tensor([ids])).logits.item()


reward("A prompt.", "Its reply.")
```'''

LANGUAGE_MODEL = """\
{what}

```python
{imports}from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = {model}
tokens = model.generate(**tokenizer("A prompt", return_tensors="pt"), max_new_tokens=20)
text = tokenizer.decode(tokens[0])
```

Put messages through `tokenizer.apply_chat_template`, with `add_generation_prompt=True`."""


def classifier_usage(most: int, adds_tokens: bool) -> str:
    """Return the text for a classifier that reads `most` tokens. Its cutting is our own code."""
    functions = "\n\n".join(inspect.getsource(each) for each in (joined, tokens_before, cut))
    in_trl = FOLDER_IN_TRL[adds_tokens].format(most=most)
    alone = WITH_TRANSFORMERS.format(functions=functions, most=most)
    return f"{WITH_THE_PACKAGE}\n\n{in_trl}\n\n{alone}"


def merged_usage() -> str:
    model = 'AutoModelForCausalLM.from_pretrained(".")'
    return LANGUAGE_MODEL.format(what="It is a stock language model.", imports="", model=model)


def adapter_usage(base: str | None) -> str:
    what = "It is a LoRA adapter for the model that the run began from."
    what += " Put that model's folder in place of `BACKBONE`." * (base is None)
    loaded = f"AutoModelForCausalLM.from_pretrained({repr(base) if base else 'BACKBONE'})"
    model = f'PeftModel.from_pretrained({loaded}, ".")'
    return LANGUAGE_MODEL.format(what=what, imports="from peft import PeftModel\n", model=model)
