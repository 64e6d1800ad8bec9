"""Preference files with their own column names and winners, and messages with parts and calls."""

import json

import numpy as np
import pytest
from forgetting_helpers import write_csv
from helpers import model_bytes
from reward_helpers import tiny_text, write_rows

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data import responses
from trl_unlearn.data.exchanges import as_exchanges, parse_content
from trl_unlearn.data.preferences import read_preferences
from trl_unlearn.data.stored import load_preferences, save_preferences
from trl_unlearn.data.vote_columns import VoteColumns
from trl_unlearn.rewards.backbone import load_backbone
from trl_unlearn.rewards.chat import render

NAMES = {"prompt": "Question", "response_a": "Left one", "response_b": "right", "winner": "chosen"}
WINNERS = {"a": [1], "b": [2], "tie": [0, "skip"]}
STANDARD = [
    {"prompt": f"q{at}", "response_a": "good" * at, "response_b": f"bad {at}", "winner": winner}
    for at, winner in enumerate(["a", "b", "tie", "a", "b", "a"], 1)
]
OWN = [
    {NAMES[key]: cell for key, cell in row.items()} | {"chosen": float(WINNERS[row["winner"]][0])}
    for row in STANDARD
]


@pytest.mark.parametrize("name", ["reward_text", "bayes_reward"])
def test_own_names_give_the_standard_files_results(train, tiny_model, tmp_path, monkeypatch, name):
    backbone = tiny_model("bert")
    small = {"device": "cpu", "reward.backbone": backbone, "model.prior_scale": 3}
    if name == "reward_text":
        small = tiny_text(backbone) | {"privacy.epsilon": None, "batch_size": None}
    own, standard = write_csv(tmp_path / "a.csv", OWN), write_csv(tmp_path / "b.csv", STANDARD)
    keys = {"columns": NAMES, "winners": {"a": 1, "b": 2, "tie": [0]}}
    run = train(name, small, {"data": {"path": own, "test_path": own, **keys}})
    plain = train(name, small, {"data": {"path": standard, "test_path": standard}})
    assert model_bytes(run) == model_bytes(plain)
    expected = trl_unlearn.predict(plain, standard)
    monkeypatch.setattr(responses, "TEXTS_PER_CHUNK", 4)
    for file in (own, standard):
        assert trl_unlearn.eval(run, data=file) == trl_unlearn.eval(plain)
        for column, rewards in trl_unlearn.predict(run, file).items():
            assert rewards == pytest.approx(expected[column], abs=1e-5)


@pytest.mark.parametrize(
    ("names", "winners", "message"),
    [
        ({}, {}, r"data.columns.chosen=NAME.*; it has [Qq]uestion, [Ll]eft.one, right, chosen"),
        (NAMES | {"prompt": "query"}, WINNERS, r"no column 'query', which data.columns.prompt"),
        (NAMES | {"response_b": "rite"}, WINNERS, r"data.columns.response_b=rite.*it has"),
        (NAMES, {}, r"line 2, column 'chosen': .*'1.0'.*data.winners.a="),
        (NAMES, {"a": [1], "b": [2]}, r"line 4, .*data.winners.tie="),
        (NAMES, {"a": [1], "b": ["1.0"]}, r"data.winners.a and .b both"),
    ],
)
def test_a_missing_name_or_winner_shows_the_keys_to_set(tmp_path, names, winners, message):
    path = TableSource.of(write_csv(tmp_path / "a.csv", OWN))
    with pytest.raises(UserError, match=message):
        read_preferences(path, texts=True, columns=VoteColumns(names, winners, is_training=True))


def test_arrays_take_their_own_names(tmp_path):
    np.savez(tmp_path / "a.npz", won=[[1.0]], lost=[[2.0]])
    path, columns = (
        TableSource.of(tmp_path / "a.npz"),
        VoteColumns({"chosen": "won", "rejected": "lost"}),
    )
    assert read_preferences(path, texts=False, columns=columns).items.tolist() == [[1], [2]]
    assert next(responses.response_chunks(path, texts=False, columns=columns))["rejected"] == [[2]]
    with pytest.raises(UserError, match=r"it has won, lost.*data\.columns\.chosen"):
        read_preferences(path, texts=False)


def calling(*cities, content=None):
    calls = [
        {
            "id": city,
            "type": "function",
            "function": {"name": "weather", "arguments": json.dumps({"city": city})},
        }
        for city in cities
    ]
    return [{"role": "assistant", "content": content, "tool_calls": calls}]


def test_replies_that_differ_only_in_a_call_are_two(tmp_path):
    row = {"prompt": "Rain?", "chosen": calling("Oslo"), "rejected": calling("Rome")}
    path = TableSource.of(write_rows(tmp_path / "a.jsonl", [row]))
    save_preferences(tmp_path / "copy", pairs := read_preferences(path, texts=True))
    assert (len(pairs.items), pairs.counts["empty_replies"]) == (2, 0)
    assert load_preferences(tmp_path / "copy").items == pairs.items
    with pytest.raises(UserError, match="no pair"):  # As a run from before they were read does.
        read_preferences(path, texts=True, columns=VoteColumns(has_tool_calls=False))


def test_typed_parts_read_as_the_plain_message():
    parts = [
        {"type": "text", "text": "Let me "},
        {"type": "output_text", "text": "look."},
        {"type": "tool_use", "id": "7", "name": "weather", "input": {"city": "Oslo", "day": None}},
    ]
    plain = calling("Oslo", content="Let me look.")
    assert parse_content([{"role": "assistant", "content": parts}]) == parse_content(plain)
    result = [{"type": "tool_result", "content": [{"type": "text", "text": "wet"}]}]
    assert parse_content([{"role": "user", "content": result}]) == (("tool", "wet"),)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"content": [{"type": "image_url", "image_url": {}}]}, "part of the type 'image_url'"),
        ({"content": "See.", "images": ["a.png"]}, "has `images`"),
        ({"tool_calls": [{"id": "7"}]}, "tool call without a `name`"),
    ],
)
def test_what_cannot_be_read_is_named(more, message):
    with pytest.raises(UserError, match=message):
        as_exchanges([[{"role": "assistant", **more}]], "Rain?")


EACH = "{% for m in messages %}<{{ m.role }}>{{ m.content }}CALLS{% endfor %}"
OWN_CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "mark"),
    [
        (None, "<tool_call>"),
        (EACH.replace("CALLS", OWN_CALLS), "[weather"),
        (
            EACH.replace(
                "CALLS", OWN_CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
            ),
            "<tool_call>",
        ),
        (EACH.replace("CALLS", ""), "<tool_call>"),
        (EACH.replace("CALLS", "{{ raise_exception('no') if m.tool_calls }}"), "<tool_call>"),
    ],
)
def test_every_call_is_rendered_by_the_template_or_else_as_text(tiny_model, template, mark):
    tokenizer = load_backbone(tiny_model("bert")).tokenizer
    tokenizer.chat_template = template or tokenizer.chat_template
    text, start = render(tokenizer, as_exchanges([calling("Oslo", "Rome")], "Rain?")[0])
    assert "Rain?" in text[:start]
    assert text[start:].startswith(mark)
    assert (text.count(mark), text.count("Oslo"), text.count("Rome")) == (2, 1, 1)


@pytest.mark.parametrize("calls", ["tool_calls", "toolCalls", "function_calls", "functionCall"])
@pytest.mark.parametrize("arguments", ["arguments", "args", "parameters"])
def test_no_spelling_of_a_call_is_dropped(calls, arguments):
    message = {"role": "assistant", "content": "", calls: [{"name": "f", arguments: {"a": 1}}]}
    assert parse_content([message])[0][2:] == ('[{"name": "f", "arguments": {"a": 1}}]',)
