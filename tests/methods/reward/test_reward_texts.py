"""Text models: what they read, and that every way to a score gives the same one."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from export_helpers import all_bytes, same_answers
from helpers import contents, model_bytes, run_python, stop_at, summary
from hypothesis import given
from hypothesis import strategies as st
from reward_helpers import ARCHITECTURES, TEXTS, tiny_text, write_rows

import trl_unlearn
from trl_unlearn import UserError, export, load, resume
from trl_unlearn.rewards.backbone import load_backbone
from trl_unlearn.rewards.text import TextBody, text_scorer
from trl_unlearn.rewards.tokens import cut

pytestmark = pytest.mark.usefixtures("seeded_noise")

CHAT = [{"role": "user", "content": "Hi?"}, {"role": "assistant", "content": "Hello."}]


def stock_scores(folder, texts):
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    chat = tokenizer.apply_chat_template(CHAT, return_tensors="pt", return_dict=True)
    with torch.no_grad():
        return torch.cat([model(**batch).logits, model(**chat).logits]).squeeze(1).numpy()


@pytest.mark.parametrize("tune", ["head", "lora", "full"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_plain_transformers_gives_the_same_scores(train, tiny_model, architecture, tune):
    run = train(
        "reward_text", tiny_text(tiny_model(architecture), tune), "data.test_is_public=true"
    )
    model, texts = load(run), [*TEXTS, "long " * 99]
    scores = model.score([*texts, CHAT])
    assert len(set(scores.round(4))) > 4
    assert scores == pytest.approx([model.score([each])[0] for each in [*texts, CHAT]], abs=1e-5)
    scores, texts = np.delete(scores, 2), texts[:2] + texts[3:]  # An empty text has no token.
    assert stock_scores(export(run), texts) == pytest.approx(scores, abs=1e-4)
    assert trl_unlearn.eval(run)["loss"] == pytest.approx(
        summary(run)["metrics"]["eval/loss"], abs=1e-5
    )


@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert"])
def test_an_encoders_head_reads_the_mean_of_its_tokens(tiny_model, architecture):
    ids = torch.tensor([[0, 9, 30, 12, 2]])
    mean = transformers.AutoModel.from_pretrained(tiny_model(architecture))(ids)[0].mean(1)
    scaled = torch.nn.functional.layer_norm(mean, (16,)) / 2
    expected = (scaled + 1).relu() if architecture == "distilbert" else scaled.tanh()
    found = text_scorer(load_backbone(tiny_model(architecture)), "head", 1, 0).body(ids)
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_fine_tuning_learns_and_resumes_exactly_without_its_source(
    train, tiny_model, tmp_path, tune
):
    source = shutil.copytree(tiny_model("gpt2"), tmp_path / "source")
    config = [
        "reward_lora",
        tiny_text(source, tune),
        "privacy.epsilon=null",
        "steps=8",
        "batch_size=null",
    ]
    unbroken, run = train(*config), train(*config, callback=stop_at(4))
    shutil.rmtree(source)
    assert model_bytes(resume(run)) == model_bytes(unbroken)
    assert summary(run)["metrics"]["train/loss"] < 0.6


def test_a_flipped_bit_in_the_runs_backbone_is_noticed(train, tiny_model):
    run = train(
        "reward_text", tiny_text(tiny_model("bert")), "batch_size=null", callback=stop_at(1)
    )
    weights = bytearray((run / "backbone/model.safetensors").read_bytes())
    weights[-2] ^= 1
    (run / "backbone/model.safetensors").write_bytes(weights)
    for use in (load, resume, export, lambda run: trl_unlearn.forget(run, "0", retrain=True)):
        with pytest.raises(UserError, match=r"backbone/model\.safetensors is damaged"):
            use(run)


def test_the_length_feature_learns_that_longer_wins(train, tiny_model, tmp_path):
    votes = write_rows(
        tmp_path / "v.jsonl",
        [{"chosen": "a" * 2 * n, "rejected": "a" * n} for n in range(1, 40)] * 9,
    )
    settings = {"data.path": votes, "reward.length_feature": True, "batch_size": None}
    run = train("reward_text", tiny_text(tiny_model("bert")), settings)
    assert (np.diff(load(run).score(["a" * n for n in (20, 40, 80, 150)])) > 0.05).all()
    same_answers(run, exported := export(run))
    assert "needs `trl_unlearn`" in (exported / "README.md").read_text()
    assert str(tmp_path.parent).encode() not in all_bytes(exported)


def test_micro_batches_bound_a_pass_and_leave_the_result(train, tiny_model, monkeypatch):
    rows, forward = [], TextBody.forward
    monkeypatch.setattr(
        TextBody, "forward", lambda self, ids: rows.append(len(ids)) or forward(self, ids)
    )
    config = [
        "reward_lora",
        tiny_text(tiny_model("bert"), "lora"),
        "privacy.votes_per_user=null",
        "batch_size=null",
    ]
    scores = []
    for pairs in (40, 3):
        monkeypatch.setattr(
            trl_unlearn.core.seeding, "secret_generator", lambda: np.random.default_rng(0)
        )
        rows.clear()
        run = train(*config, f"reward.micro_batch={pairs}")
        assert 2 * min(pairs, 9) <= max(rows) <= 2 * pairs
        scores.append(load(run).score(TEXTS))
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_a_frozen_backbone_embeds_each_text_once(train, tiny_model, tmp_path, monkeypatch):
    rows, forward = [], TextBody.forward
    monkeypatch.setattr(
        TextBody, "forward", lambda self, ids: rows.append(len(ids)) or forward(self, ids)
    )
    votes = write_rows(
        tmp_path / "v.jsonl", [{"chosen": a, "rejected": b} for a, b in ["ab", "bc", "ca"] * 9]
    )
    data = {
        "data": {"path": votes, "test_path": votes},
        "seeds": [0, 1],
        "reward.sparsity": 3,
        "batch_size": None,
    }
    train("reward_text", tiny_text(tiny_model("bert")), data)
    assert rows == [3, 3]


def test_no_text_is_padded_for_a_frozen_backbone_or_a_score(train, tiny_model, monkeypatch):
    batches, forward = [], TextBody.forward
    monkeypatch.setattr(
        TextBody, "forward", lambda self, ids: batches.append(ids) or forward(self, ids)
    )
    load(train("reward_text", tiny_text(tiny_model("bert")))).score(TEXTS)
    assert min(ids.min() for ids in batches) >= 0
    assert max(map(len, batches)) > 1


def test_the_prompt_is_cut_first_and_all_is_counted(command, tiny_model, tmp_path):
    long = "word " * 20
    rows = [
        {"prompt": long, "response_a": "yes", "response_b": "no", "winner": "a"},
        {
            "response_a": f"\n\nHuman: {long}\n\nAssistant: yes",
            "response_b": f"\n\nHuman: {long}\n\nAssistant: maybe",
            "winner": "b",
        },
        {"response_a": long + "up", "response_b": long + "down", "winner": "a"},
        {"prompt": "q", "response_a": long + "up", "response_b": long + "down", "winner": "b"},
        {"response_a": "x", "response_b": "", "winner": "a"},
        {"response_a": "x", "response_b": "x", "winner": "a"},
        {"response_a": "x", "response_b": "y", "winner": "tie"},
    ]
    votes = write_rows(tmp_path / "votes.jsonl", rows)
    settings = [f"reward.backbone={tiny_model('bert')}", "reward.max_length=16", "steps=2"]
    settings.append("privacy.epsilon=null")
    _, out, _ = command(
        "train",
        "reward_text",
        *settings,
        f"data.path={votes}",
        f"data.test_path={votes}",
        "--out",
        "run",
    )
    counted = (
        "pairs 5, users 5, ties 1, equal pairs 1, empty replies 1, "
        "distinct texts 10, cut texts 8, pairs read as equal 1"
    )
    assert f"Train data: {counted}." in out
    assert "eval/longer_wins" in out
    assert '"The longer text wins" scores 0.8' in command("eval", "run")[1]

    predicted = trl_unlearn.predict("run", votes)
    assert [len(each) for each in predicted.values()] == [7, 7]
    assert predicted["response_b_reward"][0] == pytest.approx(
        load("run").score(["no"], [long])[0], abs=1e-5
    )
    assert not any(
        b"word word" in content
        for path, content in contents(tmp_path / "run").items()
        if "private" not in path.parts
    )


@given(prompt=st.integers(0, 30), reply=st.integers(1, 30), limit=st.integers(8, 40))
def test_a_reply_loses_tokens_only_once_its_prompt_is_gone(prompt, reply, limit):
    before, after = list(range(100, 100 + prompt)), list(range(200, 200 + reply))
    room = max(0, limit - 2 - reply)
    expected = [0, *before[max(0, prompt - room) :], *after[: limit - 2], 1]
    assert cut([0, *before, *after, 1], 1 + prompt, limit, {0, 1}) == expected


def test_the_forms_of_one_exchange_score_alike(train, tiny_model):
    model = load(train("reward_text", tiny_text(tiny_model("bert"))))
    chats = model.score(
        [CHAT, CHAT[1:], "Hello.", CHAT, "\n\nHuman: Hi?\n\nAssistant: Hello."],
        [None, CHAT[:1], CHAT[:1], "Hi?", None],
    )
    assert len(set(chats)) == 1
    assert len(set(model.score(["b", " b", "a b"], ["a", "a", None]))) == 1
    assert set(model.score(["Hello."] * 3, CHAT[:1])) == set(chats)
    with pytest.raises(UserError, match="not dict"):
        model.score({"response": "a"})
    assert model.score([]).shape == (0,)
    with pytest.raises(UserError, match="2 responses and 1 prompts"):
        model.score(["a", "b"], ["q"])


@pytest.mark.slow
def test_a_new_process_gives_the_same_scores_and_an_export_trains_on(train, tiny_model, tmp_path):
    run = train("reward_lora", tiny_text(tiny_model("roberta"), "lora"))
    result = run_python(
        "-m",
        "trl_unlearn",
        "predict",
        run,
        write_rows(tmp_path / "r.jsonl", [{"response": each} for each in TEXTS]),
        "--json",
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout)["reward"] == pytest.approx(load(run).score(TEXTS), abs=1e-6)

    exported = export(run, out=tmp_path / "new" / "model")
    assert "Differentially private" in (exported / "README.md").read_text()
    assert str(tmp_path.parent).encode() not in all_bytes(exported)
    same_answers(run, exported)
    assert json.loads((exported / "privacy.json").read_text()) == summary(run)["privacy"]
    with pytest.raises(UserError, match="not an empty folder"):
        export(run, out=exported)
    again = train("reward_lora", tiny_text(exported, "lora"), "lr=1e-12")
    assert load(again).score(TEXTS) == pytest.approx(load(run).score(TEXTS), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("reward_text", []),
        pytest.param("reward_lora", ["steps=4", "batch_size=64"], marks=pytest.mark.slow),
    ],
)
def test_the_bundled_configs_on_their_real_model(train, name, settings):
    backbone = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        transformers.AutoConfig.from_pretrained(backbone)
    except OSError:
        pytest.skip(f"{backbone} cannot be downloaded")
    run = train(name, settings, "eval.every=100")
    assert summary(run)["metrics"]["eval/accuracy"] > 0.7
    texts = [*filter(None, TEXTS)]
    assert stock_scores(export(run), texts) == pytest.approx(
        load(run).score([*texts, CHAT]), abs=1e-4
    )
