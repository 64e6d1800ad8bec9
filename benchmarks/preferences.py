"""Held-out accuracy of text reward models on real preferences.

python benchmarks/preferences.py DATA [speed] [heads] [lora]

DATA has the folders ukpconvarg1 and imdb_counterfactual, with train.jsonl.gz and test.jsonl.gz.
Run `speed` while nothing else runs.
"""

import gzip
import itertools
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from common import (
    config_of,
    digest,
    kept,
    last_metrics,
    measured_command,
    print_table,
    run_parts,
    with_interval,
)

import trl_unlearn
from trl_unlearn.configs.loading import load_config
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.reward.building import build_rewards
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.rewards.scorers import Inputs
from trl_unlearn.training.devices import resolve_device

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
    through, known = Inputs.through, {}

    def remembering(inputs, network):
        key = inputs.lengths.tobytes()
        if key not in known:
            known[key] = through(inputs, network)
        return known[key]

    return mock.patch.object(Inputs, "through", remembering)


def heads(data):
    for name, (_, units) in SETS.items():
        common = [files(data, name), EXACT, {"eval.every": 100, "log.every": 100}]

        def accuracy(settings, common=common):
            found = metrics("reward_text", *common, {"seeds": SEEDS}, settings)
            return with_interval([each["eval/accuracy"] for each in found], 3)

        with embedding_once():
            (plain,) = metrics("reward_text", *common, {"privacy.epsilon": None, "seeds": [0]})
            rows = []
            for unit in units:
                budgets = ({"privacy.unit": unit, "privacy.epsilon": each} for each in EPSILONS)
                rows.append([unit, *map(accuracy, budgets)])
        with embedding_once():
            longer = ({"reward.length_feature": True, "privacy.epsilon": each} for each in EPSILONS)
            rows.append([f"{units[0]}, with reward.length_feature", *map(accuracy, longer)])
        print_table([name, *(f"ε = {each}" for each in EPSILONS)], rows)
        print(
            f"Not private: {plain['eval/accuracy']:.3f}. "
            f"The longer text wins: {plain['eval/longer_wins']:.3f}.\n"
        )


def lora(data):
    (found,) = metrics(
        "reward_lora", files(data, "ukpconvarg1"), EXACT, {"seeds": [0], "eval.every": 10**6}
    )
    print(f"reward_lora on ukpconvarg1: {found}\n")


def speed(data):
    ukp = files(data, "ukpconvarg1")
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"{key}={value}" for key, value in ukp.items()]
        _, seconds, _ = measured_command("train", "reward_text", *overrides, "--out", folder)
        print(f"reward_text on ukpconvarg1: {seconds:.0f} s")

    # Both take every pair of one small file, so that their steps read the same tokens.
    with tempfile.TemporaryDirectory() as folder, gzip.open(ukp["data.path"]) as rows:
        path = Path(folder, "some.jsonl")
        path.write_bytes(b"".join(itertools.islice(rows, 0, 48_000, 750)))
        settings = {
            "data.path": path,
            "data.user_column": None,
            "batch_size": None,
            "eval.every": 0,
        }
        device = resolve_device("auto")
        configs = [
            config_of(RewardConfig, "reward_lora", settings, {"privacy.epsilon": each})
            for each in (8, None)
        ]
        jobs = [
            build_rewards(
                Context(each, [0], UserObjects(), lambda _: True, device, ExitStack())
            ).start([])
            for each in configs
        ]
    seconds = [[], []]
    for _ in range(8):
        for job, own in zip(jobs, seconds, strict=True):
            start = time.perf_counter()
            job.advance(job.step + 1)
            job.model(0)  # It reads the weights, and so waits for a GPU.
            own.append(time.perf_counter() - start)
    private, plain = (statistics.median(own[1:]) for own in seconds)
    print(
        f"A LoRA step of 64 pairs on {device}: {private:.2f} s private, "
        f"{plain:.2f} s plain ({private / plain:.2f}x)"
    )


if __name__ == "__main__":
    run_parts([speed, heads, lora], sys.argv[2:], Path(sys.argv[1]))
