"""Held-out accuracy of text reward models on real preferences.

python benchmarks/preferences.py DATA [heads] [words] [backbones] [lora_tuning] [lora]

DATA has the folders ukpconvarg1 and imdb_counterfactual, with train.jsonl.gz and test.jsonl.gz.
Settings are chosen on `backbones` and `lora_tuning`, which hold out some of the training debates.
"""

import gzip
import itertools
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import RESULTS, digest, kept, last_metrics, print_table, run_parts, with_interval
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

import trl_unlearn
from trl_unlearn.configs.loading import load_config
from trl_unlearn.rewards.metrics import LIKE_LENGTH
from trl_unlearn.rewards.text import TextBody

FOLDS = 4
FIGURES = ("accuracy", "like_length_accuracy", "calibration_error")
BACKBONES = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "distilbert/distilbert-base-uncased",
)
# It has a one-label head, as a public reward model would, and so keeps all its layers.
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LORA_TRIALS = [{}, {"lr": 0.001, "privacy.clip": 3}]
SEEDS, EPSILONS = list(range(5)), (0.5, 2, 8)
EXACT = {"data.test_is_public": True}
SETS = {
    "ukpconvarg1": ({"data.user_column": "annotator_id"}, ("user", "pair", "label")),
    "imdb_counterfactual": ({}, ("pair", "label")),
}


def files(data, name):
    paths = {
        "data.path": data / name / "train.jsonl.gz",
        "data.test_path": data / name / "test.jsonl.gz",
    }
    return paths | SETS[name][0]


def metrics(config, *settings):
    """Train, and return each seed's last metrics."""
    resolved = load_config(config, *settings)

    def measure():
        with tempfile.TemporaryDirectory() as folder:
            run = trl_unlearn.train(resolved.model_dump(), out=folder)
            return list(map(last_metrics, sorted(run.glob("seed_*"))))

    named = resolved.model_dump_json(exclude={"threads"})
    return kept(f"preferences-{digest(named)}", measure)


def embedding_once():
    """Return a patch that caches embeddings: a table's runs share a frozen encoder and texts."""
    forward, known = TextBody.forward, {}

    def remembering(body, ids):
        for row in ids:
            if (key := row.numpy().tobytes()) not in known:
                known[key] = forward(body, row[None])[0]
        return torch.stack([known[row.numpy().tobytes()] for row in ids])

    return mock.patch.object(TextBody, "forward", remembering)


def figures(found):
    columns = ([each[f"eval/{name}"] for each in found] for name in FIGURES)
    return [with_interval(each, 3) if len(each) > 1 else f"{each[0]:.3f}" for each in columns]


def heads(data):
    for name, (_, (usual, *others)) in SETS.items():
        common = [files(data, name), EXACT, {"eval.every": 100, "log.every": 100, "seeds": SEEDS}]
        variants = [(usual, each) for each in EPSILONS] + [(unit, 2) for unit in others]
        with embedding_once():
            plain = metrics("reward_text", *common, {"privacy.epsilon": None, "seeds": [0]})
            rows = [["not private", *figures(plain)]]
            for unit, epsilon in variants:
                own = {"privacy.unit": unit, "privacy.epsilon": epsilon}
                rows.append(
                    [f"{unit}, ε = {epsilon}", *figures(metrics("reward_text", *common, own))]
                )
        print_table([name, *FIGURES], rows)
        print(f"The longer text wins: {plain[0]['eval/longer_wins']:.3f}.\n", flush=True)


def votes_in(data, split):
    with gzip.open(data / "ukpconvarg1" / f"{split}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def fold_of(votes, fold):
    """Split the votes into those on most debates, and those on the others."""
    held_out = sorted({vote["topic"].partition("_")[0] for vote in votes})[fold::FOLDS]
    return [
        [vote for vote in votes if (vote["topic"].partition("_")[0] in held_out) == is_held_out]
        for is_held_out in (False, True)
    ]


def fold_files(data, fold):
    paths = {key: RESULTS / f"ukp-{fold}-{key}.jsonl" for key in ("data.path", "data.test_path")}
    RESULTS.mkdir(parents=True, exist_ok=True)
    for path, votes in zip(paths.values(), fold_of(votes_in(data, "train"), fold), strict=True):
        path.write_text("\n".join(map(json.dumps, votes)))
    return paths | SETS["ukpconvarg1"][0] | EXACT | {"seeds": [100], "eval.every": 10**6}


def word_margins(train, test, strength, ngrams):
    """Fit a Bradley-Terry model on TF-IDF, without privacy, and return its held-out margins."""
    sides = "chosen", "rejected"
    words = TfidfVectorizer(ngram_range=(1, ngrams), sublinear_tf=True)
    words.fit({vote[side] for vote in train for side in sides})

    def differences(votes):
        texts, places = np.unique([[v[s] for s in sides] for v in votes], return_inverse=True)
        features, places = words.transform(texts), places.reshape(-1, 2)
        return features[places[:, 0]] - features[places[:, 1]]

    seen, model = differences(train), LogisticRegression(C=strength, fit_intercept=False)
    model.fit(sparse.vstack([seen, -seen]), np.repeat([1, 0], len(train)))
    return model.decision_function(differences(test))


def words(data):
    train, test = votes_in(data, "train"), votes_in(data, "test")

    def held_out_accuracy(how):
        margins = [word_margins(*fold_of(train, fold), *how) for fold in range(FOLDS)]
        return np.sign(np.concatenate(margins)).mean()

    best = max(itertools.product((0.001, 0.01, 0.1, 1), (1, 2)), key=held_out_accuracy)
    is_right = (np.sign(word_margins(train, test, *best)) + 1) / 2
    lengths = np.array([[len(vote["chosen"]), len(vote["rejected"])] for vote in test])
    alike = is_right[lengths.max(1) <= LIKE_LENGTH * lengths.min(1)]
    print(f"TF-IDF {best}: {is_right.mean():.3f}, and {alike.mean():.3f} at like length.\n")


def backbones(data):
    rows = []
    for name, depth in (*itertools.product(BACKBONES, (0.5, 1)), (RANKER, 1)):
        own = {"reward": {"backbone": name, "depth": depth}}
        with embedding_once():
            found = [metrics("reward_text", fold_files(data, at), own)[0] for at in range(FOLDS)]
        rows.append([f"{name}, depth {depth}", *figures(found)])
    print_table(["held-out training debates", *FIGURES], rows)


def lora_tuning(data):
    split = fold_files(data, 0)
    rows = [[str(own), *figures(metrics("reward_lora", split, own))] for own in LORA_TRIALS]
    head = metrics("reward_text", split, {"privacy.epsilon": 8})
    print_table(["held-out training debates", *FIGURES], [*rows, ["the head", *figures(head)]])


def lora(data):
    own = {"seeds": [0], "eval.every": 10**6}
    found = metrics("reward_lora", files(data, "ukpconvarg1"), EXACT, own)
    print_table(["ukpconvarg1", *FIGURES], [["reward_lora", *figures(found)]])


if __name__ == "__main__":
    run_parts([heads, words, backbones, lora_tuning, lora], sys.argv[2:], Path(sys.argv[1]))
