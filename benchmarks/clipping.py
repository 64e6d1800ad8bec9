"""The time and memory of a private step on distilgpt2, beside a plain one and Opacus's.

python benchmarks/clipping.py [steps] [full] [savings]

Each figure is from a new process, which takes two steps and times the second. Opacus is given the
same model, and clips each response by itself, which would not protect a pair.
`full` repeats the costliest case at a larger batch, plain and private in turn.
"""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from common import config_of, digest, kept, print_table, run_parts, with_interval
from opacus import GradSampleModule  # noqa: TID251
from opacus.optimizers import DPOptimizer  # noqa: TID251

from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.reward.building import build_rewards
from trl_unlearn.methods.reward.data import find_splits
from trl_unlearn.methods.reward.texts import TextProblem
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.ops.preferences import preference_loss
from trl_unlearn.training.devices import resolve_device

# The pairs in a step and in a pass: few for the table, and nearer the defaults for `full`.
SMALL, LARGE, TOKENS = (16, 4), (64, 8), 128
MODELS = {"reward_lora": "reward model", "dpo_lora": "DPO"}


def opacus_step(config, device):
    splits = find_splits(config, None, lambda _: True)
    count, per_pass = len(splits["train"]), config.reward.micro_batch
    scorer, pairs = TextProblem(config, splits, device, None).build(0)
    for layer in scorer.modules():
        layer.training = any(each.requires_grad for each in layer.parameters(recurse=False))
        if isinstance(layer, torch.nn.Embedding):
            layer.register_forward_pre_hook(lambda _, given: given[0].expand(2 * per_pass, -1))
    GradSampleModule(scorer, loss_reduction="sum", strict=False)
    how = {"noise_multiplier": 1, "max_grad_norm": 1, "expected_batch_size": count}
    optimiser = DPOptimizer(torch.optim.Adam(pairs.weights), **how, loss_reduction="sum")

    def step():
        for rows in np.arange(count).reshape(-1, per_pass):
            preference_loss(pairs.margins(rows)).sum().backward()
            optimiser.signal_skip_step(rows[-1] < count - 1)
            optimiser.step()
            optimiser.zero_grad()

    return step


def our_step(config, device):
    context = Context(config, [0], UserObjects(), lambda _: True, device, ExitStack())
    job = build_rewards(context).start([])
    return lambda: job.advance(job.step + 1)


def measure(name, settings, is_opacus, sizes):
    """Return a step's seconds, and the peak megabytes: of the GPU, or else of the process."""
    device, words = resolve_device("auto"), ["good", "bad", "film", "plot", "the"]
    shape = 2 * sizes[0], TOKENS
    texts = [" ".join(row) for row in np.random.default_rng(0).choice(words, shape)]
    rows = [{"prompt": "So", "chosen": a, "rejected": b} for a, b in np.reshape(texts, (-1, 2))]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "votes.jsonl")).write_text("\n".join(map(json.dumps, rows)))
        model = {"backbone": "distilbert/distilgpt2", "max_length": TOKENS, "micro_batch": sizes[1]}
        own = {"data.path": path, "batch_size": None, "eval.every": 0, "reward": model}
        config = config_of(RewardConfig, name, own, settings)
        step = (opacus_step if is_opacus else our_step)(config, device)
    for _ in range(2):
        started = time.perf_counter()
        step()
        torch.cuda.synchronize() if device.type == "cuda" else None
    seconds = time.perf_counter() - started
    if device.type == "cuda":
        return seconds, torch.cuda.max_memory_allocated() / 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e6


def cost(name, settings, is_opacus=False, repeat=0, sizes=SMALL):
    def in_a_new_process():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(measure, (name, settings, is_opacus, sizes))

    case = name, settings, is_opacus, repeat, sizes[0]
    return np.array(kept(f"clipping-{digest(str(case))}", in_a_new_process))


def steps():
    rows = []
    for name, title in MODELS.items():
        for tune in ("lora", "full"):
            own = {"reward.tune": tune}
            plain = cost(name, own | {"privacy.epsilon": None})
            ratios = (cost(name, own, is_opacus) / plain for is_opacus in (False, True))
            shown = ("{:.2f}x, {:.2f}x".format(*each) for each in ratios)
            rows.append([f"{title}, {tune}", "{:.1f} s, {:,.0f} MB".format(*plain), *shown])
    print_table(["time and memory", "plain", "private", "Opacus"], rows)


def full():
    own, plain = {"reward.tune": "full"}, {"privacy.epsilon": None}
    ratios = [
        cost("reward_lora", own, False, at, LARGE)
        / cost("reward_lora", own | plain, False, at, LARGE)
        for at in range(3)
    ]
    print_table(["time", "memory"], [[with_interval(each, 2) for each in np.transpose(ratios)]])


def savings():
    lora = {"reward.tune": "lora"}
    usual, rows = cost("reward_lora", lora), []
    halved = {"reward.dtype": "bfloat16"} if torch.cuda.is_available() else {}
    for key, value in ({"reward.gradient_checkpointing": True} | halved).items():
        rows.append(
            [key, "{:.2f}x, {:.2f}x".format(*cost("reward_lora", lora | {key: value}) / usual)]
        )
    print_table(["a private LoRA reward model with", "time and memory"], rows)


if __name__ == "__main__":
    run_parts([steps, full, savings], sys.argv[1:])
