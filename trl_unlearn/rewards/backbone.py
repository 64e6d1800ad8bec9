"""A Hugging Face model as a one-label classifier, ready to be trained, stored or exported."""

import json
import os
import string
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.files import replacing
from trl_unlearn.core.modules import initialising
from trl_unlearn.core.stored import FOLDER_CHECKSUMS, is_ours, seal_folder, verify_folder
from trl_unlearn.rewards.pooling import pool_by_mean

try:
    import transformers
except ImportError as missing:
    raise UserError(
        "text models need the extra `text`: pip install 'trl_unlearn[text]'"
    ) from missing

# For a tokenizer that has none: the form of Human/Assistant transcripts.
TURNS = (
    "{% for message in messages %}{{ '\\n\\n' + "
    "('Human' if message.role == 'user' else message.role | capitalize) + ': ' + message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}{% endfor %}"
)
FIXED_KEY = "trl_unlearn_fixed_modules"


@dataclass(frozen=True)
class Backbone:
    """A one-label `transformers` classifier and its tokenizer."""

    classifier: Any
    tokenizer: Any

    @property
    def head_name(self) -> str:
        layers = self.classifier.named_modules()
        linear = ((name, each) for name, each in layers if isinstance(each, nn.Linear))
        return str([name for name, each in linear if each.out_features == 1][-1])

    def is_fixed(self, name: str) -> bool:
        return any(
            f"{name}.".startswith(f"{each}.")
            for each in getattr(self.classifier.config, FIXED_KEY, [])
        )

    @property
    def max_length(self) -> int:
        config = self.classifier.config
        # RoBERTa's positions start after its padding token's id.
        unusable = config.pad_token_id + 1 if "roberta" in config.model_type else 0
        positions = getattr(config, "max_position_embeddings", 10**9) - unusable
        return int(min(positions, self.tokenizer.model_max_length))

    def save(self, folder: Path) -> None:
        with _quietly():
            try:
                self.classifier.save_pretrained(folder)
            except SafetensorError as error:
                raise OSError(str(error)) from error
            self.tokenizer.save_pretrained(folder)
        for weights in folder.glob("*.safetensors"):
            weights.chmod((folder / "config.json").stat().st_mode)

    def keep(self, folder: Path) -> None:
        """Save a run's own copy atomically, unless it has one, and give the copy checksums."""
        if not folder.exists():
            with replacing(folder) as staged:
                self.save(staged)
                seal_folder(staged)
        elif not (folder / FOLDER_CHECKSUMS).exists():
            seal_folder(folder)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence `transformers`, which would report the head that we add as missing."""
    logging: Any = transformers.utils.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def load_backbone(source: str | Path) -> Backbone:
    """Load a model by its name or folder. A run's own copy, or an export, is verified first.

    A `Path` is a run's copy. In a folder that the user named, `checksums.json` may be anyone's.
    A model with a one-label head keeps it. Any other gets one that starts at zero.
    """
    name = os.path.expanduser(source)  # noqa: PTH111 (a hub name is not a path)
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise UserError(f"cannot load the backbone {name!r}: there is no such folder")
    marks = (Path(name, each) for each in (FOLDER_CHECKSUMS, "export.json"))
    if isinstance(source, Path) or any(map(is_ours, marks)):
        verify_folder(Path(name))
    try:
        with _quietly(), initialising(0, "reward model"):
            classifier, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                name,
                num_labels=1,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"cannot load the backbone {name!r}: {cause}") from error
    if classifier.config.is_encoder_decoder:
        raise UserError(f"{name!r} is an encoder-decoder; use an encoder or a decoder")
    _prepare_tokenizer(name, tokenizer, classifier.config)

    backbone = Backbone(classifier.eval().requires_grad_(False), tokenizer)
    fresh = {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}
    if f"{backbone.head_name}.weight" in fresh:
        for weight in classifier.get_submodule(backbone.head_name).parameters():
            weight.zero_()
        setattr(classifier.config, FIXED_KEY, pool_by_mean(classifier))
    return backbone


def save_stand_in(folder: Path) -> None:
    """Save a random encoder of a few hundred weights, which reads lower-case letters."""
    import tokenizers

    words = {word: at for at, word in enumerate(["[PAD]", "[UNK]", *string.ascii_lowercase])}
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(words, [], unk_token="[UNK]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="[PAD]")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "max_position_embeddings": 16}
    config = transformers.AutoConfig.for_model(
        "bert", vocab_size=len(words), num_hidden_layers=1, num_attention_heads=1, **sizes
    )
    with initialising(0, "reward model"):
        Backbone(transformers.AutoModel.from_config(config), tokenizer).save(folder)


def _prepare_tokenizer(name: str, tokenizer: Any, config: Any) -> None:
    """Set the padding and the chat template, so that an export tokenises as training did."""
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name!r} has no tokenizer that `tokenizers` can read")
    if tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise UserError(f"the tokenizer of {name!r} has no token to pad with")
        tokenizer.pad_token = tokenizer.eos_token
    config.pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    if tokenizer.chat_template is None:
        probe = tokenizer("a", return_special_tokens_mask=True)
        tokens, added = probe.tokens(), probe["special_tokens_mask"]
        before = "".join(tokens[: added.index(0)])
        after = "".join(tokens[len(added) - added[::-1].index(0) :])
        tokenizer.chat_template = (
            f"{{{{ {json.dumps(before)} }}}}{TURNS}{{{{ {json.dumps(after)} }}}}"
        )
