"""Small reward runs, and tiny random text models."""

import json
import string

import numpy as np
import torch

SMALL = {"device": "cpu", "steps": 6, "data.generate": {"pairs": 300, "users": 30, "features": 12}}
DENSE = {"reward.sparsity": None, "lr": 0.05}
FEATURE_CASES = {
    "pursuit": ["reward.sparsity=3", "privacy.unit=pair"],
    "pursuit by user": ["reward.sparsity=3", "privacy.unit=user"],
    "pursuit by label": ["reward.sparsity=3", "privacy.unit=label"],
    "paper": ["reward.sparsity=3", "reward.estimator=paper", "privacy.unit=pair"],
    "paper by label": ["reward.sparsity=3", "reward.estimator=paper", "privacy.unit=label"],
    "dense": [DENSE, "privacy.unit=pair"],
    "dense by user": [DENSE, "privacy.unit=user", "batch_size=10"],
    "dense by label": [DENSE, "privacy.unit=label"],
    "mlp": [DENSE, "network.hidden=[5]", "batch_size=100", "privacy.unit=pair"],
    "mlp by user": [DENSE, "network.hidden=[5]", "privacy.unit=user"],
}
TEXTS = ["a", "the cat sat on the mat", "", "two [SEP] parts </s> end </s>", "Ünï ☃ " * 3]
ARCHITECTURES = ["bert", "roberta", "distilbert", "gpt2", "llama"]


def tiny_text(backbone, tune="head"):
    return {
        "device": "cpu",
        "steps": 3,
        "lr": 0.02,
        "batch_size": 12,
        "data.generate": {"pairs": 40, "users": 8},
        "reward": {"backbone": str(backbone), "tune": tune, "max_length": 160},
    }


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def weights_of(model, features=12):
    return model.score(np.eye(features))


def save_tiny_model(architecture, folder):
    """Each character is a token. Like real ones, decoders lack a padding token and pad left."""
    import tokenizers
    import transformers

    is_decoder = architecture in ("gpt2", "llama")
    words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "</s>", *string.printable]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    special = {"eos_token": "</s>", "padding_side": "left"}
    if not is_decoder:
        core.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
        special = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="[UNK]", **special
    )
    tokenizer.save_pretrained(folder)

    config = transformers.AutoConfig.for_model(
        architecture,
        vocab_size=len(words),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=200,
        initializer_range=0.3,
        pad_token_id=None if is_decoder else 1,
        bos_token_id=4,
        eos_token_id=4,
        **{"hidden_dim" if architecture == "distilbert" else "intermediate_size": 24},
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kind = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModel
        kind.from_config(config).save_pretrained(folder)
    return folder
