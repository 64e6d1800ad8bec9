"""Preference files as people save them."""

import csv
import gzip
import io
import json

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from trl_unlearn import UserError
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data import opening
from trl_unlearn.data.preferences import read_preferences
from trl_unlearn.data.responses import response_chunks
from trl_unlearn.data.stored import load_preferences, save_preferences

ROWS = [
    {"prompt": "Why?", "chosen": 'Say "é", then;\nstop', "rejected": "NA", "user_id": "007"},
    {"prompt": "How?", "chosen": "1.50", "rejected": "", "user_id": "7"},
]
VOTES = [("Why? ", 'Say "é", then;\nstop', "NA", "007"), ("How? ", "1.50", "", "7")]


def separated(rows=ROWS, separator=",", header=None):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [header or rows[0], *(row.values() for row in rows)]
    )
    return text.getvalue()


def json_lines(rows=ROWS):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_parquet(rows=ROWS):
    content = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), content)
    return content.getvalue()


def votes(found):
    pairs = zip(found.chosen, found.rejected, found.users, strict=True)
    return [(*found.items[a], found.items[b].reply, user) for a, b, user in pairs]


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, content, **options):
        content = content if isinstance(content, bytes) else content.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return read_preferences(TableSource.of(tmp_path / name), texts=True, **options)

    return write_and_read


SIDES = [
    {
        "Prompt": "Why?",
        "Response A": "NA",
        "Response B": ROWS[0]["chosen"],
        "Winner": "B",
        "User ID": "007",
    },
    {"Prompt": "Who?", "Response A": "x", "Response B": "y", "Winner": "Tie", "User ID": "8"},
    {
        "Prompt": "How?",
        "Response A": "1.50",
        "Response B": "",
        "Winner": "model_a",
        "User ID": " 7",
    },
]
FILES = {
    "a.csv": separated(),
    "a.csv.gz": separated(),
    "A.TSV": separated(separator="\t"),
    "semicolons.csv": separated(separator=";").encode("utf-8-sig"),
    "titled.csv": "Votes, March\n\n" + separated() + ",,,\n\n",
    "capitals.csv": separated(header=[" Prompt", "CHOSEN", "Rejected", "User-Id"]),
    "spaced.csv": separated().replace(",", ", ").replace(",  ", ", "),
    "sides.csv": separated(SIDES),
    "a.jsonl": "\n" + json_lines().replace("}\n", "}\r\n\r\n"),
    "a.jsonl.gz": json_lines([ROWS[0], ROWS[1] | {"user_id": 7.0}]),
    "a.json": json.dumps(ROWS, indent=2),
    "lines.json": json_lines(),
    "a.parquet": as_parquet(),
    "a.parquet.gz": as_parquet(SIDES),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_votes(read, name):
    assert votes(read(name, FILES[name])) == VOTES


def test_chat_messages_with_and_without_a_prompt(read, tmp_path):
    ask, yes, no = (
        {"role": role, "content": text}
        for role, text in [("user", "?"), ("assistant", "y"), ("assistant", "n")]
    )
    explicit = {"prompt": [ask], "chosen": [yes], "rejected": [no]}
    implicit = {"chosen": [ask, yes], "rejected": [ask, no]}
    found = [
        read("a.jsonl", json_lines([explicit])),
        read("a.jsonl", json_lines([implicit])),
        read("a.jsonl", json_lines([implicit | {"prompt": "?"}])),
        read("a.parquet", as_parquet([explicit])),
        read("a.csv", separated([{key: json.dumps(value) for key, value in explicit.items()}])),
    ]
    save_preferences(tmp_path / "kept", found[0])
    for each in [*found, load_preferences(tmp_path / "kept")]:
        assert votes(each) == [
            ((("user", "?"),), (("assistant", "y"),), (("assistant", "n"),), "0")
        ]


def test_a_transcript_is_split_at_its_last_turn(read):
    start = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
    found = read("a.jsonl", json_lines([{"chosen": start + " d e", "rejected": start + " d f"}]))
    assert votes(found) == [(start, " d e", " d f", "0")]


def test_no_prompt_is_lost_or_doubled(read, caplog):
    turns = {"chosen": "\n\nHuman: a\n\nAssistant: b", "rejected": "\n\nHuman: a\n\nAssistant: c"}
    assert (
        read("a.jsonl", json_lines([turns | {"prompt": "Be brief."}]))
        .items[0]
        .prompt.startswith("Be brief.\n\nHuman")
    )
    chats = {
        side: [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": side}]
        for side in turns
    }
    assert read("a.jsonl", json_lines([chats | {"prompt": "Q? "}])).items[0].prompt == (
        ("user", "Q?"),
    )
    read("a.jsonl", json_lines([turns | {"question": "?"}]))
    assert "question is not read" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", 'Title\nresponse\n"a, b"\n""\n\nc\n'), ("a.tsv", 'response\na, b\n""\nc')],
)
def test_every_row_to_be_scored_keeps_its_place(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    found = next(response_chunks(TableSource.of(tmp_path / name), texts=True))["response"]
    assert [each.reply for each in found] == ["a, b", "", "c"]


def test_a_row_of_data_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("id,answer,kind\n1,foo,text\n2,bar,code")
    with pytest.raises(UserError, match="it has id, answer, kind"):
        next(response_chunks(TableSource.of(tmp_path / "a.csv"), texts=True))


GOOD = '{"chosen": "a", "rejected": "b"}\n'


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "has no rows"),
        ("a.csv", "chosen,rejected\n", "has no rows"),
        ("a.csv", "good;bad\na;b", "needs the columns chosen and rejected, .*; it has good, bad"),
        ("a.csv", "chosen,rejected,Chosen\na,b,c", "line 1: there are two columns 'chosen'"),
        (
            "a.csv",
            'chosen,rejected\n"a\nb",c\n\nd',
            "a.csv, line 5, column 'rejected': the row ends",
        ),
        ("a.csv", "chosen,rejected\na, really,b", "line 2, column 3"),
        ("a.csv", 'chosen,rejected\na,b\n"c,d\ne,f', "line 3: a quotation mark"),
        ("a.csv", "chosen,rejected\na,b\nchosen,rejected", "line 3: the header comes again"),
        ("a.tsv", 'chosen\trejected\n"a\tb\nc\td\n5"\te', "line 2, column 'chosen': a quotation"),
        ("a.csv", "chosen,rejected,winner\na,b,b", "b contradicts"),
        ("a.csv", "chosen,rejected,winner\na,b,tie", "has no pair with a winner"),
        ("a.csv", "chosen,rejected,user_id\na,b,", "line 2, column 'user_id': the id is empty"),
        ("a.csv", "response_a,response_b,winner\na,b,1", "line 2, column 'winner': .* a, b or tie"),
        ("a.csv", "response_a,response_b,winner\na,b,tie", "has no pair with a winner"),
        ("a.csv", separated([{"chosen": [{"role": "user"}], "rejected": "b"}]), "not valid JSON"),
        ("a.jsonl", GOOD + '\n{"chosen": "a",}', "line 3, column 1[56]"),
        ("a.jsonl", GOOD + '{"chosen": "a"}', "line 2, column 'rejected': it has no value"),
        ("a.jsonl", GOOD + '{"chosen": 1, "rejected": "b"}', "line 2, column 'chosen': .* not int"),
        ("a.jsonl", GOOD + '{"chosen": "\\ud83d", "rejected": "b"}', "line 2, column 'chosen'"),
        ("a.jsonl", GOOD + '{"chosen": [{"role": "user"}], "rejected": "b"}', "message 1 needs"),
        ("a.jsonl", GOOD + GOOD.replace("}", ', "user_id": 1}'), "the first row lacks it"),
        ("a.jsonl", GOOD + "3", "line 2: a row should be an object"),
        ("a.json", "[" * 100_000, "line 1"),
        ("a.json", f'[{GOOD}, {{"chosen": "a"}}]', "record 2, column 'rejected'"),
        ("a.parquet", "junk", "cannot read"),
        ("a.jsonl.GZ", GOOD, "Not a gzipped file"),
        ("a.xls", "", "should end in"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_names_the_place_and_the_cause(read, name, content, cause):
    with pytest.raises(UserError, match=cause):
        read(name, content)


def test_privacy_for_users_needs_their_column(train, tmp_path):
    (tmp_path / "a.jsonl").write_text(GOOD.replace("}", ', "wer": 1}'))
    with pytest.raises(UserError, match=r"set data\.user_column to one of chosen, rejected, wer"):
        train("reward_text", {"data.path": tmp_path / "a.jsonl", "privacy.unit": "user"})


def test_a_file_that_unpacks_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(opening, "MAX_BYTES", 1000)
    with pytest.raises(UserError, match="holds more than"):
        read("a.jsonl.gz", GOOD * 100)


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=20)


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_comes_through_a_csv(tmp_path_factory, pairs, separator):
    rows = [
        {"prompt": "Q ", "chosen": "a" + first, "rejected": "b" + second} for first, second in pairs
    ]
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_bytes(separated(rows, separator).encode())
    expected = [(*row.values(), str(number)) for number, row in enumerate(rows)]
    assert votes(read_preferences(TableSource.of(path), texts=True)) == expected


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"rejected": None}, "needs the arrays chosen and rejected"),
        ({"rejected": np.zeros((3, 2))}, r"chosen is \[2, 2\] and rejected is \[3, 2\]"),
        ({"chosen": np.ones(2)}, r"shape \[n, d\]"),
        ({"chosen": [[1, 1], [1, np.nan]]}, "chosen, row 1, column 1"),
        ({"chosen": np.zeros((2, 2))}, "two different responses"),
        ({"user_id": [1]}, r"user_id should be \[2\]"),
        ({"user_id": [1, np.nan]}, "row 1 .*an id should be"),
        ({"user_id": np.array(["a", "b"], object)}, "Python objects"),
    ],
)
def test_a_bad_npz_names_the_cause(tmp_path, arrays, cause):
    given = {"chosen": np.ones((2, 2)), "rejected": np.zeros((2, 2))} | arrays
    np.savez(tmp_path / "a", **{name: each for name, each in given.items() if each is not None})
    with pytest.raises(UserError, match=cause):
        read_preferences(TableSource.of(tmp_path / "a.npz"), texts=False)
