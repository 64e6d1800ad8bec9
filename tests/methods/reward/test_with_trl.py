"""Reward models and DPO beside TRL itself, and the code on their cards."""

import re

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from export_helpers import all_bytes, run_card
from helpers import model_bytes, stop_at, summary
from reward_helpers import tiny_text, write_rows
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

import trl_unlearn
from trl_unlearn import UserError, export, load, resume
from trl_unlearn.core.preferences import Exchange, Preferences
from trl_unlearn.data.exchanges import make_pair, parse_content, with_whole_replies
from trl_unlearn.ops.preferences import preference_loss
from trl_unlearn.privacy.network_gradients import NetworkComparisons
from trl_unlearn.rewards.text_models import TextModel
from trl_unlearn.rewards.tokens import as_prompt, cut_for_policy

pytestmark = [
    pytest.mark.usefixtures("seeded_noise"),
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated"),
]

ON_A_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True}
LONG = "tell me about bread and ovens. " * 12


def chat(role, content):
    return [{"role": role, "content": content}]


def policy_tokenizer(folder):
    return TextModel("lora", 1, False, 9, 1).load_backbone(folder).tokenizer


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize(("kind", "keys"), [(GRPOTrainer, GRPOConfig), (RLOOTrainer, RLOOConfig)])
def test_trl_gets_the_runs_scores(train, tiny_model, tmp_path, kind, keys, is_chat):
    run = train("reward_text", tiny_text(tiny_model("bert")), "reward.max_length=48")
    exported, model = export(run), load(run)
    config = keys(tmp_path / "trl", num_generations=2, max_completion_length=4, **ON_A_CPU)
    prompts, replies = ["Short? ", LONG[:150], LONG[:150]], ["Yes.", "No.", LONG[:40]]
    if is_chat:
        prompts = [chat("user", each) for each in prompts]
        replies = [chat("assistant", each) for each in replies]
    trainer = kind(
        str(tiny_model("gpt2")),
        [model.reward_function(), load(exported).reward_function(), str(exported)],
        config,
        Dataset.from_dict({"prompt": prompts * 2, "topic": ["a"] * 6}),
        processing_class=policy_tokenizer(tiny_model("gpt2")),
    )
    rows = [{"prompt": each, "topic": "a"} for each in prompts]
    found = trainer._calculate_rewards(rows[:2], prompts[:2], replies[:2], [[0]] * 2).numpy()
    scores = model.score(replies, prompts)
    assert found[:, :2] == pytest.approx(np.tile(scores[:2, None], 2), abs=1e-5)
    # The folder itself agrees while nothing is cut, as its card says.
    assert found[0, 2] == pytest.approx(scores[0], abs=1e-5)
    assert found[1, 2] != pytest.approx(scores[1], abs=1e-5)


def test_a_policy_trains_on_the_reward_function(train, tiny_model, tmp_path):
    reward = load(train("reward_text", tiny_text(tiny_model("bert")))).reward_function()
    config = GRPOConfig(tmp_path / "trl", max_steps=1, max_completion_length=4, **ON_A_CPU)
    prompts = Dataset.from_dict({"prompt": [LONG[:190]] * 8})
    (trainer := GRPOTrainer(str(tiny_model("gpt2")), reward, config, prompts)).train()
    assert trainer.state.log_history[-1]["rewards/reward_model/std"] > 0
    assert np.isfinite(reward(prompts=["A"], completions=['[{"role": oops'])).all()


def test_a_model_on_features_has_no_reward_function(train):
    with pytest.raises(UserError, match="reads features"):
        load(train("reward_sparse", "steps=1", "data.generate.pairs=50")).reward_function()


@pytest.mark.parametrize("architecture", ["bert", "llama"])
def test_the_cards_code_gives_the_runs_scores_at_any_length(train, tiny_model, architecture):
    run = train("reward_text", tiny_text(tiny_model(architecture)), "reward.max_length=64")
    made, model = run_card(exported := export(run)), load(run)
    for prompt in ("", "Why?", LONG):
        for reply in ("Knead it.", " Go away.", "n", LONG, f"Human: {LONG}\nAssistant: Yes"):
            for both in ((prompt, reply), (chat("user", prompt), chat("assistant", reply))):
                wanted = model.score([both[1]], [both[0]])[0]
                assert made["reward"](*both) == pytest.approx(wanted, abs=1e-5)
    first_lines = (exported / "README.md").read_text().split("##")[0]
    assert "at most 64 tokens" in first_lines


VOTES = {
    "short or empty": [
        (chat("user", "Say s"), chat("assistant", a), chat("assistant", b))
        for a, b in (("s", "y"), ("", "  x"))
    ],
    "many turns": [
        (
            chat("user", q),
            *(chat("assistant", a) + chat("user", "?") + chat("assistant", "Ok") for a in "yn"),
        )
        for q in "ab"
    ],
    "plain": [("The film was", " fine", " bad, bad"), ("Well:\n", "yes", "no")],
    "chat": [
        (chat("user", q), chat("assistant", a), chat("assistant", "No")) for q, a in ("ab", "cd")
    ],
}


@pytest.mark.parametrize("form", VOTES)
@pytest.mark.parametrize(("architecture", "tune"), [("gpt2", "full"), ("llama", "lora")])
def test_the_loss_and_gradients_of_dpo_are_trls(tiny_model, tmp_path, architecture, tune, form):
    kind, (prompts, chosen, rejected) = (
        TextModel(tune, 2, False, 99, 0.3),
        zip(*VOTES[form], strict=True),
    )
    scorer = kind.scorer(backbone := kind.load_backbone(tiny_model(architecture)), 0)
    items = [each for row in VOTES[form] for each in make_pair(*map(parse_content, row))]
    read = with_whole_replies(Preferences(items, np.array([0, 2]), np.array([1, 3]), ["", ""]))
    tokens = kind.tokens(backbone, [read.items[at] for at in (*read.chosen, *read.rejected)])
    take = tokens.padding_take(torch.device("cpu"))
    pairs, rng = (
        NetworkComparisons(scorer, take, *tokens.places.reshape(2, 2), 2),
        torch.Generator(),
    )
    for weight in pairs.weights:
        weight.data += 0.2 * torch.randn(weight.shape, generator=rng.manual_seed(0))
    ours = preference_loss(pairs.margins(np.arange(2))).mean()
    gradients = torch.autograd.grad(ours, pairs.weights)

    votes = Dataset.from_dict({"prompt": prompts, "chosen": chosen, "rejected": rejected})
    config = DPOConfig(tmp_path, beta=0.3, **ON_A_CPU)
    trainer = DPOTrainer(
        scorer.policy,
        backbone.model,
        config,
        train_dataset=votes,
        processing_class=backbone.tokenizer,
    )
    theirs = trainer.compute_loss(scorer.policy, trainer.data_collator([*trainer.train_dataset]))
    assert abs(ours.item() - np.log(2)) > 0.01
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(
        gradients, torch.autograd.grad(theirs, pairs.weights), atol=1e-5, rtol=1e-3
    )


def test_a_long_reply_keeps_some_prompt_and_does_not_end():
    ids = [0, *range(10, 30), *range(50, 70), 1]
    assert cut_for_policy(ids, 21, 8, {0, 1}) == [as_prompt(0), as_prompt(29), *range(50, 56)]
    assert cut_for_policy(ids, 21, 24, {0, 1})[:7] == [*map(as_prompt, (0, *range(25, 30))), 50]


def log_chance(model, tokenizer, exchange):
    ids = tokenizer("".join(exchange) + tokenizer.eos_token, return_tensors="pt").input_ids
    each = model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])
    return each[len(exchange.prompt) - 1 :].sum().item()


@pytest.mark.parametrize(("format", "dtype"), [("pt2", "bfloat16"), ("adapter", "float32")])
def test_dpo_learns_and_exports_what_it_learned(train, tiny_model, tmp_path, format, dtype):
    rows = [{"prompt": f"{n} ", "chosen": "yes", "rejected": "no", "user_id": n} for n in range(60)]
    keys = {"data.path": write_rows(tmp_path / "votes.jsonl", rows), "batch_size": None}
    keys |= {"reward": {"dtype": dtype, "gradient_checkpointing": True, "micro_batch": 20}}
    run = train("dpo_lora", tiny_text(tiny_model("gpt2"), "lora"), keys, "privacy.epsilon=50")
    assert (summary(run)["privacy"]["unit"], summary(run)["privacy"]["mechanism"]) == (
        "user",
        "dp_sgd",
    )
    yes, no = load(run).score(["yes", "no"], "7 ")
    assert yes > no + 0.05

    made = run_card(exported := export(run, format=format), BACKBONE=tiny_model("gpt2"))
    before = transformers.AutoModelForCausalLM.from_pretrained(
        run / "backbone", dtype=torch.float32
    )
    now, then = (
        log_chance(m, made["tokenizer"], Exchange("7 ", "yes")) for m in (made["model"], before)
    )
    assert 0.1 * (now - then) == pytest.approx(yes, abs=1e-4)
    assert re.search("Differentially private for each ..user", (exported / "README.md").read_text())
    assert str(tmp_path.parent).encode() not in all_bytes(exported)


def test_dpo_resumes_exactly_and_its_export_is_a_traced_backbone(train, tiny_model):
    config = ["dpo_lora", tiny_text(tiny_model("llama"), "lora"), "privacy.epsilon=null"]
    unbroken, run = train(*config), train(*config, callback=stop_at(1))
    assert model_bytes(resume(run)) == model_bytes(unbroken)
    again = train("dpo_lora", tiny_text(exported := export(run), "lora"), "privacy.unit=label")
    assert summary(again)["privacy"]["with_backbones"] is None
    with pytest.raises(UserError, match="is a language model"):
        load(exported)
    with pytest.raises(UserError, match="is an adapter"):
        train(
            "dpo_lora", tiny_text(export(run, out=exported.parent / "a", format="adapter"), "lora")
        )


def test_dpo_refuses_an_encoder_and_a_reward_model_has_no_adapter(train, tiny_model):
    with pytest.raises(UserError, match="not a causal language model"):
        train("dpo_lora", tiny_text(tiny_model("bert"), "lora"))
    with pytest.raises(UserError, match="no format adapter: use pt2 or onnx"):
        trl_unlearn.export(train("reward_text", tiny_text(tiny_model("bert"))), format="adapter")
