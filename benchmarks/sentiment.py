"""Tunes distilgpt2 towards positive reviews, on private rewards through TRL and by private DPO.

python benchmarks/sentiment.py DATA [rewards] [dpo] [plot]

It follows the experiment of Ding et al., at a smaller size. DATA has imdb_counterfactual. A model
continues the first words of a test review, and a separate sentiment classifier judges the text.
"""

import functools
import gzip
import json
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import transformers
from common import PICTURES, digest, kept, print_table, run_parts, with_interval
from datasets import Dataset
from peft import LoraConfig
from preferences import embedding_once
from trl import GRPOConfig, GRPOTrainer

import trl_unlearn

POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPT_WORDS, NEW_TOKENS = 4, 20
# A run takes ten minutes, so only the two that the aim compares have more seeds than 0.
SEEDS = dict.fromkeys(("plain reward", "dense reward, ε = 8"), (0, 1, 2))
GRPO_STEPS, DPO_STEPS = [10, 20], [4, 14]
SPARSE = {"reward.sparsity": 50, "privacy.clip": 0.5}
REWARDS = {
    "plain reward": {"privacy.epsilon": None},
    **{f"dense reward, ε = {each}": {"privacy.epsilon": each} for each in (8, 2)},
    **{f"sparse reward, ε = {each}": SPARSE | {"privacy.epsilon": each} for each in (8, 2)},
}
DPO = {
    "plain DPO": {"privacy.epsilon": None, "lr": 0.005},
    **{f"DPO, ε = {each}": {"privacy.epsilon": each, "lr": 0.02} for each in (8, 2)},
}
EMBEDDING_ONCE = embedding_once()
SMALL_DPO = {"batch_size": 128, "reward.max_length": 32, "reward.micro_batch": 8}


def file_of(data, split):
    return data / "imdb_counterfactual" / f"{split}.jsonl.gz"


def prompts_of(data, split):
    """Return the first words of a review from each pair, the positive and the negative in turn."""
    with gzip.open(file_of(data, split)) as lines:
        texts = [json.loads(line)[("chosen", "rejected")[at % 2]] for at, line in enumerate(lines)]
    return [" ".join(text.split()[:PROMPT_WORDS]) for text in texts]


@functools.cache
def fixed_models():
    tokenizer = transformers.AutoTokenizer.from_pretrained(POLICY, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    judge = transformers.pipeline("text-classification", JUDGE, batch_size=16)
    return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(POLICY), judge


@torch.no_grad()
def judged(policy, prompts):
    """Return each sampled text's chance of being positive, and its log ratio to the backbone's."""
    (tokenizer, backbone, judge), found = fixed_models(), {"positive": [], "kl": []}
    how = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "use_cache": True}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for start in range(0, len(prompts), 64):
            given = tokenizer(prompts[start : start + 64], padding=True, return_tensors="pt")
            made = policy.generate(
                **given,
                **how,
                pad_token_id=tokenizer.eos_token_id,
                output_logits=True,
                return_dict_in_generate=True,
            )
            ids, new = made.sequences, made.sequences[:, given.input_ids.shape[1] :]
            is_end = new == tokenizer.eos_token_id
            counts = is_end.cumsum(1) - is_end.long() == 0
            mask = torch.cat([given.attention_mask, counts], 1)
            places = (mask.cumsum(1) - 1).clamp(min=0)
            before = backbone(
                ids, attention_mask=mask, position_ids=places, logits_to_keep=new.shape[1] + 1
            )
            ours, theirs = (
                each.log_softmax(-1).gather(2, new[..., None])[..., 0]
                for each in (torch.stack(made.logits, 1), before.logits[:, :-1])
            )
            found["kl"] += ((ours - theirs) * counts).sum(1).tolist()
            for verdict in judge(tokenizer.batch_decode(ids, skip_special_tokens=True)):
                is_positive = verdict["label"] == "POSITIVE"
                found["positive"].append(verdict["score"] if is_positive else 1 - verdict["score"])
    return found


def by_grpo(data, settings, seed, split="test", steps=GRPO_STEPS, lr=1e-3):
    """Train a reward model, tune the policy on it, and judge that after each of `steps`."""

    def measure():
        points = []

        class Judging(transformers.TrainerCallback):  # type: ignore[misc]
            def on_step_end(self, args, state, control, model, **_):
                if state.global_step in steps:
                    points.append(judged(model.eval(), prompts_of(data, split)))

        with tempfile.TemporaryDirectory() as folder:
            own = {"seed": seed, "data.path": file_of(data, "train"), "eval.every": 0}
            with EMBEDDING_ONCE:
                run = trl_unlearn.train("reward_text", own, settings, out=Path(folder, "reward"))
            config = GRPOConfig(
                folder,
                max_steps=steps[-1],
                learning_rate=lr,
                lr_scheduler_type="constant",
                beta=0.05,
                per_device_train_batch_size=32,
                num_generations=8,
                max_completion_length=NEW_TOKENS,
                disable_dropout=True,
                gradient_checkpointing=False,
                bf16=False,
                use_cpu=True,
                seed=seed,
                save_strategy="no",
                disable_tqdm=True,
            )
            GRPOTrainer(
                POLICY,
                trl_unlearn.load(run).reward_function(),
                config,
                Dataset.from_dict({"prompt": prompts_of(data, "train")}),
                peft_config=LoraConfig(r=4, lora_alpha=16, target_modules="all-linear"),
                callbacks=[Judging()],
            ).train()
        return points

    return kept(f"sentiment-grpo-{digest(str((settings, seed, split, steps, lr)))}", measure)


def by_dpo(data, settings, seed, split="test", steps=DPO_STEPS):
    def measure():
        own = {"seed": seed, "steps": steps[-1], "data.path": file_of(data, "train")}
        own, points = own | {"eval.every": 0, "log.every": 1}, []
        with tempfile.TemporaryDirectory() as folder:
            run, going_on = Path(folder, "run"), lambda at: at.step not in steps
            for step in steps:
                if run.exists():
                    trl_unlearn.resume(run, callback=going_on)
                else:
                    trl_unlearn.train(
                        "dpo_lora", SMALL_DPO, own, settings, out=run, callback=going_on
                    )
                merged = trl_unlearn.export(run, out=Path(folder, str(step)))
                policy = transformers.AutoModelForCausalLM.from_pretrained(merged)
                points.append(judged(policy, prompts_of(data, split)))
        return points

    return kept(f"sentiment-dpo-{digest(str((settings, seed, split, steps)))}", measure)


def untuned(data, split="test"):
    return kept(f"sentiment-{split}", lambda: judged(fixed_models()[1], prompts_of(data, split)))


def curves(data, tune, variants):
    """Return each variant's gain in positivity and its KL, as `[points, seeds, prompts]`."""
    found, start = {}, np.array(untuned(data)["positive"])
    for name, settings in variants.items():
        seeds = SEEDS.get(name, [0])
        points = [*zip(*(tune(data, settings, seed) for seed in seeds), strict=True)]
        positive, kl = (np.array([[s[key] for s in p] for p in points]) for key in untuned(data))
        found[name] = positive - start, kl
    return found


def report(data, tune, variants):
    found, rows = curves(data, tune, variants), []
    plain = next(iter(found.values()))[0][-1].mean()
    for name, (gain, kl) in found.items():
        over = int(name in SEEDS)  # Intervals are over several seeds, or else over prompts.
        shown = with_interval(gain[-1].mean(over), 2), with_interval(kl[-1].mean(over), 1)
        rows.append([name, *shown, f"{gain[-1].mean() / plain:.0%}"])
    print_table(["tuned on", "gain in positivity", "KL", "share of the plain gain"], rows)
    print(f"Untuned: {np.mean(untuned(data)['positive']):.2f} positive.\n", flush=True)


def rewards(data):
    report(data, by_grpo, REWARDS)


def dpo(data):
    report(data, by_dpo, DPO)


def plot(data):
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained", sharey=True)
    start = np.mean(untuned(data)["positive"])
    for own, how in zip(axes, ((by_grpo, REWARDS), (by_dpo, DPO)), strict=True):
        for name, (gain, kl) in curves(data, *how).items():
            own.plot([0, *kl.mean((1, 2))], start + np.r_[0, gain.mean((1, 2))], "o-", label=name)
        own.set(xlabel="KL from distilgpt2, in nats")
        own.legend(fontsize="small")
    axes[0].set(ylabel="chance of being positive")
    figure.savefig(PICTURES / "sentiment.png", dpi=90)


if __name__ == "__main__":
    run_parts([rewards, dpo, plot], sys.argv[2:], Path(sys.argv[1]))
