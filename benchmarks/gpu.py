"""Checks each method on a GPU against the CPU, and then times training there. It needs no network.

python benchmarks/gpu.py [--rehearse] [check] [tests] [dqn] [sac] [pixels] [lora]

Each part is sized to take under 8 minutes. Install the extras `dev` and `benchmarks`. With
`--rehearse` it goes through the same steps on the CPU, briefly, and measures no GPU.
"""

import itertools
import json
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import ROOT, print_table, run_parts
from racers import race

import trl_unlearn

IS_REAL = "--rehearse" not in sys.argv
DEVICE, MANY = ("cuda", 256) if IS_REAL else ("cpu", 2)


def check():
    subprocess.run([sys.executable, "-m", "trl_unlearn", "check", "--device", DEVICE], check=True)


def tests():
    subprocess.run([sys.executable, "-m", "pytest", "-qm", "gpu"], cwd=ROOT, check=True)


def dqn():
    rows, steps = [], 20_000 if IS_REAL else 1_300
    for width in (256, 64):
        theirs = race("Stable-Baselines3", width, [0], steps)
        on_cpu = race("trl_unlearn", width, [0], steps)
        one, all_ = (
            race("trl_unlearn", width, seeds, steps, 1, f"device={DEVICE}", "speed.graphs=true")
            for seeds in ([0], list(range(MANY)))
        )
        rows.append(
            [
                f"2 x {width}",
                *(f"{each['speed']:,.0f}" for each in (theirs, on_cpu, one, all_)),
                f"{all_['seconds'] / one['seconds']:.1f}",
                f"{all_['speed'] / theirs['speed']:.0f}",
                f"{one['speed'] / on_cpu['speed']:.1f}",
            ]
        )
    speeds = ["Stable-Baselines3, cpu", "1 seed, cpu", f"1, {DEVICE}", f"{MANY}, {DEVICE}"]
    ratios = [f"time of {MANY} over 1", "over Stable-Baselines3", f"1 seed, {DEVICE} over cpu"]
    print_table(["layers", *speeds, *ratios], rows)


def speed(config, settings, steps, warm):
    """Return the steps a second of all seeds together, after the first `warm`."""
    times, periods = {}, {"steps": warm + steps, "log.every": warm, "eval.every": 0}

    def note(report):
        torch.cuda.synchronize() if IS_REAL else None
        times.setdefault(report.step, time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        trl_unlearn.train(config, periods, {"device": DEVICE}, settings, out=folder, callback=note)
    return len(settings.get("seeds", [0])) * steps / (times[warm + steps] - times[warm])


def sac():
    steps, warm = (4_000, 1_000) if IS_REAL else (64, 64)
    keys, graphs = {"sac.warmup": warm // 2}, dict[str, object]({"speed.graphs": True})
    cases: dict[str, dict[str, object]] = {
        "1 seed, cpu": {"device": "cpu"},
        f"1, {DEVICE}": {},
        "the same, with graphs": graphs,
        f"{MANY}, with graphs": graphs | {"seeds": list(range(MANY))},
    }
    rows = [[name, f"{speed('sac', keys | own, steps, warm):,.0f}"] for name, own in cases.items()]
    print_table(["SAC on Pendulum", "steps a second"], rows)


def pixels():
    """Time the Atari network on Catch's screen, which needs no emulator."""
    steps, warm = (8_000, 1_000) if IS_REAL else (16, 16)
    keys = {"env.id": "trl_unlearn/Catch-v0", "env.kwargs.screen": True, "dqn.warmup": warm // 2}
    cases: dict[str, dict[str, object]] = {
        "1 seed, cpu": {"device": "cpu"},
        f"1, {DEVICE}": {},
        "the same, with graphs": {"speed.graphs": True},
        f"{min(MANY, 8)} seeds": {"seeds": list(range(min(MANY, 8)))},
    }
    rows = [
        [name, f"{speed('dqn_pixels', keys | own, steps, warm):,.0f}"]
        for name, own in cases.items()
    ]
    print_table(["DQN on pixels", "steps a second"], rows)


def lora():
    """Time steps of 256 pairs through a random model, which has distilgpt2's sizes."""
    import transformers

    from trl_unlearn.rewards.backbone import Backbone
    from trl_unlearn.rewards.tokenizing import letter_tokenizer

    sizes = {"n_layer": 6} if IS_REAL else {"n_layer": 1, "n_embd": 24}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("gpt2", **sizes))
    rng, rows = np.random.default_rng(0), []
    texts = rng.choice(list(string.ascii_lowercase), (256 if IS_REAL else 4, 2, 128))
    votes = [{"chosen": "".join(first), "rejected": "".join(second)} for first, second in texts]
    with tempfile.TemporaryDirectory() as folder:
        Backbone(model, letter_tokenizer()).save(Path(folder, "model"))
        Path(folder, "votes.jsonl").write_text("\n".join(map(json.dumps, votes)))
        keys = {"data.path": f"{folder}/votes.jsonl", "batch_size": None}
        for config, dtype in itertools.product(
            ("reward_lora", "dpo_lora"), ("float32", "bfloat16")
        ):
            own = {
                "backbone": f"{folder}/model",
                "dtype": dtype,
                "micro_batch": 32 if IS_REAL else 2,
            }
            plain, private = (
                1 / speed(config, keys | {"reward": own, "privacy.epsilon": epsilon}, 4, 1)
                for epsilon in (None, 8)
            )
            rows.append([f"{config}, {dtype}", f"{plain:.2f}", f"{private / plain:.2f}"])
    print_table(["a step of", "plain, in seconds", "private over plain"], rows)


if __name__ == "__main__":
    if IS_REAL and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device")
    print(torch.cuda.get_device_name() if IS_REAL else "A rehearsal on the CPU", flush=True)
    parts = [name for name in sys.argv[1:] if name != "--rehearse"]
    run_parts([check, tests, dqn, sac, pixels, lora], parts)
