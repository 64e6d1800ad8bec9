"""A Hugging Face classifier or language model, ready to be trained, stored or exported."""

import os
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
from trl_unlearn.core.state import unmapped
from trl_unlearn.core.stored import FOLDER_CHECKSUMS, is_ours, seal_folder, verify_folder
from trl_unlearn.rewards.pooling import pool_by_mean
from trl_unlearn.rewards.tokenizing import (
    GENERATED_TURNS,
    letter_tokenizer,
    scoring_template,
    without_special_tokens,
)

try:
    import transformers
except ImportError as missing:
    raise UserError(
        "text models need the extra `text`: pip install 'trl_unlearn[text]'"
    ) from missing

FIXED_KEY = "trl_unlearn_fixed_modules"
# A token holds about this many floats for each of the model's width. A pass without gradients may
# hold so many in all on a CPU, and this share of a GPU's memory.
FLOATS_PER_WIDTH, CPU_PASS_FLOATS, GPU_PASS_SHARE = 32, 2**25, 0.05


@dataclass(frozen=True)
class Backbone:
    """A frozen `transformers` model and its tokenizer: a one-label classifier, or a causal one."""

    model: Any
    tokenizer: Any

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.model.dtype
        return dtype

    @property
    def rounds_coarsely(self) -> bool:
        return self.dtype != torch.float32

    @property
    def width(self) -> int:
        """The number of features that the head reads."""
        head = self.model.get_output_embeddings() or self.model.get_submodule(self.head_name)
        return int(head.in_features)

    def tokens_per_pass(self, has_logits: bool = False) -> int:
        """Return how many tokens to read at once without gradients, on the model's device."""
        config, device = self.model.config.get_text_config(), self.model.device
        floats = FLOATS_PER_WIDTH * config.hidden_size + 2 * config.vocab_size * has_logits
        if device.type != "cuda":
            return max(1, CPU_PASS_FLOATS // int(floats))
        memory = torch.cuda.get_device_properties(device).total_memory
        return max(1, int(GPU_PASS_SHARE * memory / 4 / floats))

    @property
    def head_name(self) -> str:
        layers = self.model.named_modules()
        linear = ((name, each) for name, each in layers if isinstance(each, nn.Linear))
        return str([name for name, each in linear if each.out_features == 1][-1])

    def is_fixed(self, name: str) -> bool:
        return any(
            f"{name}.".startswith(f"{each}.") for each in getattr(self.model.config, FIXED_KEY, [])
        )

    @property
    def max_length(self) -> int:
        config = self.model.config
        # RoBERTa's positions start after its padding token's id.
        unusable = config.pad_token_id + 1 if "roberta" in config.model_type else 0
        positions = getattr(config, "max_position_embeddings", -1)  # -1 is no limit.
        return int(
            min(positions - unusable if positions > 0 else 10**9, self.tokenizer.model_max_length)
        )

    def save(self, folder: Path) -> None:
        with _quietly():
            try:
                self.model.save_pretrained(folder)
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


def _load(source: str | Path, kind: Any, **options: Any) -> tuple[Backbone, set[str]]:
    """Load a model by its name or folder, with the names of the weights that it lacked.

    A run's own copy, which is a `Path`, or an export is verified first. In another folder,
    `checksums.json` may be anyone's.
    """
    name = os.path.expanduser(source)  # noqa: PTH111 (a hub name is not a path)
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise UserError(f"cannot load the backbone {name!r}: there is no such folder")
    if Path(name, "adapter_config.json").exists():
        raise UserError(f"the backbone {name!r} is an adapter: merge it into its model first")
    marks = (Path(name, each) for each in (FOLDER_CHECKSUMS, "export.json"))
    if isinstance(source, Path) or any(map(is_ours, marks)):
        verify_folder(Path(name))
    try:
        with _quietly(), initialising(0, "reward model"):
            model, report = kind.from_pretrained(
                name,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                **options,
            )
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"cannot load the backbone {name!r}: {cause}") from error
    if model.config.is_encoder_decoder:
        raise UserError(f"{name!r} is an encoder-decoder; use an encoder or a decoder")
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name!r} has no tokenizer that `tokenizers` can read")
    if tokenizer.pad_token is None:
        if tokenizer.eos_token is None:
            raise UserError(f"the tokenizer of {name!r} has no token to pad with")
        tokenizer.pad_token = tokenizer.eos_token
    model.config.pad_token_id = tokenizer.pad_token_id
    for each in (*model.parameters(), *model.buffers()):
        each.data = unmapped(each.data)
    fresh = {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}
    return Backbone(model.eval().requires_grad_(False), tokenizer), fresh


def load_backbone(
    source: str | Path, dtype: torch.dtype = torch.float32, depth: float | None = None
) -> Backbone:
    """Load a one-label classifier. A model with such a head keeps it, and is left as it is.

    Any other gets a head that starts at zero. With a `depth`, an encoder that is then pooled keeps
    that share of its layers, and reads no special tokens, as TRL gives it none.
    """
    kind = transformers.AutoModelForSequenceClassification
    backbone, fresh = _load(source, kind, num_labels=1, ignore_mismatched_sizes=True, dtype=dtype)
    model, tokenizer = backbone.model, backbone.tokenizer
    if f"{backbone.head_name}.weight" in fresh:
        for weight in model.get_submodule(backbone.head_name).parameters():
            weight.zero_()
        setattr(model.config, FIXED_KEY, fixed := pool_by_mean(model, depth or 1.0))
        if fixed and depth:
            tokenizer = without_special_tokens(tokenizer)
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    if tokenizer.chat_template is None:
        tokenizer.chat_template = scoring_template(tokenizer)
    return Backbone(model, tokenizer)


def load_language_model(source: str | Path, dtype: torch.dtype = torch.float32) -> Backbone:
    """Load a causal language model."""
    backbone, fresh = _load(source, transformers.AutoModelForCausalLM, dtype=dtype)
    first, other = backbone.model(torch.tensor([[2, 3], [2, 4]])).logits[:, 0].float()
    reads_ahead = (first - other).norm() > 1e-4 * first.norm()
    if fresh or reads_ahead or backbone.tokenizer.eos_token is None:
        raise UserError(f"{str(source)!r} is not a causal language model, such as GPT-2 or Llama")
    if backbone.tokenizer.chat_template is None:
        backbone.tokenizer.chat_template = GENERATED_TURNS
    return backbone


def is_classifier(folder: Path) -> bool:
    kinds = transformers.AutoConfig.from_pretrained(folder).architectures
    return any(each.endswith("SequenceClassification") for each in kinds or ())


def save_stand_in(folder: Path, is_causal: bool = False) -> None:
    """Save a random model of a few hundred weights, which reads lower-case letters."""
    tokenizer = letter_tokenizer()
    config = transformers.AutoConfig.for_model(
        "gpt2" if is_causal else "bert",
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        num_attention_heads=1,
        hidden_size=4,
        max_position_embeddings=16,
        **dict.fromkeys(("bos_token_id", "eos_token_id"), 0),
        **{"n_inner" if is_causal else "intermediate_size": 4},
    )
    with initialising(0, "reward model"):
        Backbone(transformers.AutoModel.from_config(config), tokenizer).save(folder)
