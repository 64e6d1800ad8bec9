"""Every kind of input, in every form that people save it in, and past every limit."""

import csv
import gzip
import io
import json
import unicodedata
import zipfile

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
from gymnasium import spaces
from pyarrow import parquet
from table_helpers import as_workbook

from trl_unlearn import UserError
from trl_unlearn.configs.common import TableKeys
from trl_unlearn.configs.loading import load_config, to_yaml
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.spaces import describe
from trl_unlearn.core.state import load_state, save_state
from trl_unlearn.core.stored import read_json
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data import opening, tables
from trl_unlearn.data.demonstrations import read_demonstrations
from trl_unlearn.data.features import ColumnLayout, read_features
from trl_unlearn.data.logs import read_log
from trl_unlearn.data.observations import read_observations
from trl_unlearn.data.preferences import read_preferences
from trl_unlearn.data.responses import response_chunks
from trl_unlearn.data.user_lists import read_user_list

IDS = ["007", "7", "NA", "zoë@example.org"]
TEXTS = ["Grüße, Köln", "你好; 世界", 'He said "no"', "Привет"]
NUMBERS = [0.5, -1.25, 1200.0, 3e-05]
PEOPLE = {"user_id": IDS}
SEEN = {"obs_0": NUMBERS, "obs_1": NUMBERS[::-1]}
ACTED = PEOPLE | SEEN | {"action": [0, 1, 1, 0]}
REACHED = {"next_obs_0": NUMBERS, "next_obs_1": NUMBERS, "reward": NUMBERS}
CODECS = Codecs.from_description(
    {"observations": describe(spaces.Box(-9, 9, (2,))), "actions": describe(spaces.Discrete(2))}
)


def votes(path):
    found = read_preferences(TableSource.of(path), texts=True)
    return found.users, [found.items[at].reply for at in found.chosen]


def responses(path):
    return [
        each.reply for each in next(response_chunks(TableSource.of(path), texts=True))["response"]
    ]


def log(path):
    found = read_log(
        TableSource.of(path),
        user_column="user_id",
        needs_users=True,
        user_filter=bool,
        codecs=CODECS,
    )
    return found.users, found.steps["reward"].tolist(), found.steps["terminated"].tolist()


def observations(path):
    return [row[0] for seen, _ in read_observations(TableSource.of(path), CODECS) for row in seen]


def demonstrations(path):
    found = read_demonstrations(TableSource.of(path), CODECS, "user_id", True, bool)
    return found.users, found.steps["observation"][:, 0].tolist(), found.steps["action"].tolist()


def table(path, **layout):
    """As for training or, with `kinds`, as for `forget --rows`."""
    found = read_features(TableSource.of(path), ColumnLayout("amount_paid", "user_id", **layout))
    return found.users, found.target.tolist(), found.columns["town"].tolist()


def user_list(path):
    return read_user_list(TableSource.of(path))


def erased_rows(path):
    return table(path, kinds={"town": True, "amount_paid": False}, is_checked=True)


def features(path):
    found = read_features(
        TableSource.of(path), ColumnLayout(None, kinds={"town": True, "amount_paid": False})
    )
    return [column.tolist() for column in found.columns.values()]


SINGLE = np.float32(NUMBERS).tolist()
ENDED = [True, False, True, True]
CUSTOMERS = PEOPLE | {"town": TEXTS, "amount_paid": NUMBERS}
# Each reader's columns, and what it should find in them.
INPUTS = {
    votes: (PEOPLE | {"chosen": TEXTS, "rejected": ["-"] * 4}, (IDS, TEXTS)),
    responses: (PEOPLE | {"response": TEXTS}, TEXTS),
    log: (ACTED | REACHED | {"terminated": ENDED}, (IDS, SINGLE, ENDED)),
    observations: (SEEN, SINGLE),
    demonstrations: (ACTED, (IDS, SINGLE, ACTED["action"])),
    table: (CUSTOMERS, (IDS, NUMBERS, TEXTS)),
    erased_rows: (CUSTOMERS, (IDS, NUMBERS, TEXTS)),
    features: (CUSTOMERS, [TEXTS, NUMBERS]),
    user_list: (PEOPLE | {"note": TEXTS}, set(IDS)),
}


def separated(columns, mark=".", **dialect):
    text = io.StringIO()
    rows = (
        [str(cell).replace(".", mark) if isinstance(cell, float) else cell for cell in row]
        for row in zip(*columns.values(), strict=True)
    )
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([list(columns), *rows])
    return text.getvalue()


def renamed(columns):
    return {f" {name.replace('_', ' ').title()} ": cells for name, cells in columns.items()}


def records(columns):
    return pyarrow.table(columns).to_pylist()


def as_parquet(columns):
    parquet.write_table(pyarrow.table(columns), stored := io.BytesIO())
    return stored.getvalue()


def json_lines(columns):
    return "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in records(columns))


FORMS = {
    "clean.csv": separated,
    "byte-order mark.csv": lambda columns: separated(columns).encode("utf-8-sig"),
    "crlf.csv": lambda columns: separated(columns, lineterminator="\r\n"),
    "semicolons and decimal commas.csv": lambda columns: separated(columns, ",", delimiter=";"),
    "quoted decimal commas.csv": lambda columns: separated(columns, ",", quoting=csv.QUOTE_ALL),
    "typeset minus.csv": lambda columns: separated(columns).replace("-1", "\u22121"),
    "other headers.csv": lambda columns: separated(renamed(columns)),
    "blank rows.csv": lambda columns: "\n" + separated(columns, lineterminator="\n\n"),
    "title.csv": lambda columns: "Export of March\n\n" + separated(columns),
    "spreadsheet.CSV": lambda columns: (
        "\ufeffÜbersicht;;\r\n;;\r\n"
        + separated(renamed(columns), ",", delimiter=";", lineterminator="\r\n")
    ),
    "tabs.tsv.gz": lambda columns: gzip.compress(separated(columns, delimiter="\t").encode()),
    "lines.jsonl": lambda columns: "\ufeff" + json_lines(renamed(columns)),
    "list.json": lambda columns: "\ufeff\n" + json.dumps(records(renamed(columns)), indent=2),
    "columns.parquet": lambda columns: as_parquet(renamed(columns)),
    "unicode text.txt": lambda columns: separated(columns, delimiter="\t").encode("utf-16"),
    "big-endian.csv": lambda columns: ("\ufeff" + separated(columns)).encode("utf-16-be"),
    "commas.txt": lambda columns: "Export of March\n" + separated(columns),
    "workbook.xlsx": lambda columns: as_workbook(
        Notes=[["Made in March"]],
        Data=[["A title"], [], list(renamed(columns)), *zip(*columns.values(), strict=True)],
    ),
}


@pytest.fixture
def saved(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


every_input = pytest.mark.parametrize("read", INPUTS, ids=lambda read: read.__name__)


@every_input
@pytest.mark.parametrize("name", FORMS)
def test_every_input_in_every_form(saved, read, name):
    columns, expected = INPUTS[read]
    assert read(saved(name, FORMS[name](columns))) == expected


@every_input
def test_a_title_that_spells_a_columns_name_is_no_header(saved, read):
    columns, expected = INPUTS[read]
    for title in columns:
        text = title + "," * (len(columns) - 1) + "\n" + separated(columns)
        assert read(saved("a.csv", text)) == expected


def test_one_name_beside_unnamed_row_numbers_is_a_header(saved):
    assert responses(saved("a.csv", ",response\n0,a\n1,text\n2,b\n")) == ["a", "text", "b"]


@every_input
def test_every_input_from_several_files_and_from_memory(saved, tmp_path, read):
    columns, expected = INPUTS[read]
    head = {name: cells[:1] for name, cells in columns.items()}
    rest = {name: cells[1:] for name, cells in reversed(columns.items())}
    parts = [saved("part-2.csv", separated(head)), saved("part-10.parquet", as_parquet(rest))]
    for name in ("README.txt", "_SUCCESS", ".DS_Store"):
        saved(name, "not data")
    tables = pandas.DataFrame(columns), pyarrow.table(columns), datasets.Dataset.from_dict(columns)
    for given in (tmp_path, tmp_path / "part-*", parts, *tables):
        assert read(given) == expected


@pytest.mark.parametrize("read", [read for read in INPUTS if read is not user_list])
def test_every_input_notices_a_missing_header_and_takes_the_names(saved, read):
    columns, expected = INPUTS[read]
    path = saved("a.csv", separated(columns).partition("\n")[2])
    with pytest.raises(UserError, match=r"no header.*data\.column_names"):
        read(path)
    keys = TableKeys(column_names=list(columns))
    assert (
        read(keys.table(path)) == read(keys.table(saved("b.csv", separated(columns)))) == expected
    )


@every_input
def test_every_input_names_what_it_cannot_read(saved, read):
    text = separated(INPUTS[read][0])
    for content, cause in [
        (text.encode("utf-16")[:-1], "not text in UTF-8, UTF-16 or Windows-1252"),
        (text + "\ufeff" + text, "line 6: the header comes again"),
        (text + "x\n", "line 6, column .*: the row ends before it"),
    ]:
        with pytest.raises(UserError, match=cause):
            read(saved("a.csv", content))


@pytest.mark.parametrize("read", [votes, log, demonstrations, table])
@pytest.mark.parametrize("twin", ["7.0", unicodedata.normalize("NFD", IDS[3])])
def test_one_person_spelt_in_two_ways_is_refused(saved, read, twin):
    with pytest.raises(UserError, match="spell them alike"):
        read(saved("a.csv", separated(INPUTS[read][0]).replace("NA", twin)))


@pytest.mark.parametrize(
    ("read", "old", "new", "warning"),
    [
        (votes, "007", "1.23457E+11", "a spreadsheet has rounded"),
        (votes, "007", "B", "differ only in spelling, such as 'B', 'b'"),
        (table, "007", "B", "differ only in spelling, such as 'B', 'b'"),
    ],
)
def test_doubtful_ids_are_pointed_out(saved, caplog, read, old, new, warning):
    text = separated(INPUTS[read][0] | {"user_id": ["007", "b", "c", "d"]})
    read(saved("a.csv", text))
    assert not caplog.text
    read(saved("a.csv", text.replace(old, new)))
    assert warning in caplog.text


@pytest.mark.parametrize("separator", [";", ","])
@pytest.mark.parametrize(
    ("read", "header"), [(observations, "obs_1;obs_0"), (table, "town;amount_paid")]
)
def test_a_point_beside_a_whole_number_may_mark_thousands(saved, caplog, read, header, separator):
    read(saved("a.csv", f"{header}\n1;12.000\n2;0.5\n".replace(";", separator)))
    assert not caplog.text
    with pytest.raises(UserError, match=r"line 3, .*'12\.000'.*data\.decimal="):
        read(saved("a.csv", f"{header}\n1.5;980\n2;12.000\n".replace(";", separator)))


def test_a_band_is_not_read_as_one_number(saved):
    path = saved("a.csv", "town,amount_paid\n18_25,1_000\n26_35,2\n")
    assert table(path)[1:] == ([1000, 2], ["18_25", "26_35"])
    with pytest.raises(UserError, match="line 2, column 'obs_0'"):
        observations(saved("a.csv", "obs_0,obs_1\n18_25,1\n"))


@pytest.mark.parametrize(
    ("read", "column"), [(observations, "obs_1"), (demonstrations, "user_id"), (log, "episode")]
)
def test_a_column_that_only_later_rows_have_is_not_passed_over(saved, read, column):
    first, *others = records(INPUTS[read][0] | {column: [1] * 4})
    del first[column]
    with pytest.raises(UserError, match=f"{column}'"):
        read(saved("a.json", json.dumps([first, *others])))


def test_json_rows_may_each_leave_out_other_keys(saved):
    rows = [{"a": 1}, {"a": 2}, {"b": "x"}, {"b": "y", "a": 3}, {}, {"b": "x"}, {}]
    path = saved("a.json", json.dumps([row | {"paid": 0} for row in rows]))
    columns = read_features(TableSource.of(path), ColumnLayout("paid")).columns
    assert np.nan_to_num(columns["a"], nan=-1).tolist() == [1, 2, -1, 3, -1, -1, -1]
    assert columns["b"].tolist() == ["", "", "x", "y", "", "x", ""]


def test_a_plain_list_of_people(saved):
    text = "\ufeffUser ID\r\n\r\n" + " \r\n\ufeff".join(IDS)
    assert read_user_list(TableSource.of(saved("ids.txt", text))) == set(IDS)
    assert read_user_list(
        TableSource.of(saved("ids.txt.gz", gzip.compress("\n".join(IDS).encode())))
    ) == set(IDS)
    with pytest.raises(UserError, match="has no ids"):
        read_user_list(TableSource.of(saved("ids.csv", "user_id,note\n,\n")))


def test_an_npz_as_people_save_it(tmp_path):
    np.savez(path := tmp_path / "a.npz", **renamed(CUSTOMERS))
    assert table(path) == INPUTS[table][1]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.txt", "From March")
    with pytest.raises(UserError, match=r"'notes\.txt' in it is not an array"):
        table(path)
    np.savez(path, **CUSTOMERS, Town=TEXTS)
    with pytest.raises(UserError, match="two arrays 'town'"):
        table(path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv.gz", gzip.compress(b"not even read\n" * 1000, mtime=0), "holds more than"),
        ("a.parquet", as_parquet({"user_id": ["ann"] * 6000}), "holds more than"),
        ("a.csv", "user_id\n" + "x" * 1001, "a line of more than 1,000 characters"),
        ("a.jsonl", "{" + " " * 1000, "a line of more than 1,000 characters"),
        ("a.txt", "x" * 1001, "a line of more than 1,000 characters"),
        ("a.json", json.dumps([{"user_id": "ann"}] * 300), "one JSON list of more than"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_file_past_a_limit_is_refused(saved, monkeypatch, name, content, cause):
    monkeypatch.setattr(opening, "MAX_BYTES", 10_000)
    monkeypatch.setattr(opening, "MAX_LINE", 1000)
    monkeypatch.setattr(tables, "MAX_JSON_LIST", 5000)
    with pytest.raises(UserError, match=cause):
        read_user_list(TableSource.of(saved(name, content)))


def test_a_json_list_may_be_one_long_line(saved, monkeypatch):
    monkeypatch.setattr(opening, "MAX_LINE", 10)
    assert read_user_list(TableSource.of(saved("a.json", json.dumps(records(PEOPLE))))) == set(IDS)


def test_too_many_columns_or_levels_are_refused(saved):
    with pytest.raises(UserError, match="line 1: there are more than the 500,000 columns"):
        read_user_list(TableSource.of(saved("a.csv", "user_id" + "," * 500_001)))
    with pytest.raises(UserError, match="line 1: it is nested too deeply"):
        read_user_list(TableSource.of(saved("a.json", "[" * 100_000)))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("[" * 40 + "]" * 40, "nesting depth may be at most 32"),
        (f"[&a0 1, {', '.join(f'&a{n + 1} [*a{n}, *a{n}]' for n in range(60))}]", "000 values"),
        (f"[&a {'x' * 100_000}{', *a' * 60}]", "at most 5,000,000 bytes"),
        ("!!bool maybe", "does not suit its !! tag"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_past_a_limit_is_refused_in_a_file_and_in_an_override(saved, value, cause):
    with pytest.raises(UserError, match=cause):
        load_config(saved("a.yaml", f"env.kwargs.a: {value}"))
    with pytest.raises(UserError, match=cause):
        load_config("dqn", f"env.kwargs.a={value}")


def test_the_deepest_config_can_be_saved_and_read_again(saved):
    config = load_config("dqn", f"env.kwargs{'.a' * 30}=1")
    assert load_config(saved("a.yaml", to_yaml(config))) == config
    with pytest.raises(UserError, match="nesting depth"):
        load_config("dqn", f"env.kwargs{'.a' * 31}=1")


def test_a_character_that_an_editor_hides_is_shown(saved):
    with pytest.raises(UserError, match=r"line 2: .*, in '\\tid: x'"):
        load_config(saved("a.yaml", "env:\r\n\tid: x\r\n"))


def test_a_runs_file_that_is_newer_or_lacks_an_entry_is_named(tmp_path):
    save_state(path := tmp_path / "model.safetensors", {"format_version": 1})
    with pytest.raises(UserError, match=r"model\.safetensors is damaged .*it has no 'step'"):
        load_state(path)["step"]
    save_state(path, {"format_version": 3})
    with pytest.raises(UserError, match=r"has format 3, .* upgrade trl_unlearn"):
        load_state(path)


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"step": "1"}', '{"format_version": "x"}'])
def test_a_runs_damaged_json_is_named(saved, content):
    assert read_json(saved("summary.json", '{"step": 1}'), step=int) == {"step": 1}
    with pytest.raises(UserError, match=r"summary\.json is damaged"):
        read_json(saved("summary.json", content), step=int)
