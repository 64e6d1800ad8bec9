"""Fits a backbone's tokenizer for scoring: its chat template, and its special tokens."""

import json
import string
from typing import Any

# For a tokenizer that has none: the form of Human/Assistant transcripts.
TURNS = (
    "{% for message in messages %}{{ '\\n\\n' + "
    "('Human' if message.role == 'user' else message.role | capitalize) + ': ' + message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}{% endfor %}"
)
# A language model must also learn where to stop, and be told where to begin.
GENERATED_TURNS = (
    "{{ bos_token if bos_token and bos_token != eos_token }}"
    + TURNS.removesuffix("{% endfor %}")
    + "{{ eos_token if message.role == 'assistant' }}{% endfor %}"
    + "{{ '\\n\\nAssistant:' if add_generation_prompt }}"
)


def scoring_template(tokenizer: Any) -> str:
    """Return a chat template that puts the tokenizer's own special tokens around the turns."""
    before, after = map(json.dumps, added_tokens(tokenizer))
    return f"{{{{ {before} }}}}{TURNS}{{{{ {after} }}}}"


def added_tokens(tokenizer: Any) -> tuple[str, str]:
    """Return what the tokenizer puts before a plain text, and after it."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    tokens, added = probe.tokens(), probe["special_tokens_mask"]
    return "".join(tokens[: added.index(0)]), "".join(tokens[len(added) - added[::-1].index(0) :])


def without_special_tokens(tokenizer: Any) -> Any:
    """Return it as a plain tokenizer. A model's own class would add them again when loaded."""
    import transformers

    tokenizer.backend_tokenizer.post_processor = None
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        model_max_length=tokenizer.model_max_length,
        chat_template=tokenizer.chat_template,
        **tokenizer.special_tokens_map,
    )


def letter_tokenizer() -> Any:
    """Return a tokenizer of lower-case letters."""
    import tokenizers
    import transformers

    words = {word: at for at, word in enumerate(["[END]", "[UNK]", *string.ascii_lowercase])}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(words, [], unk_token="[UNK]"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="[END]")
