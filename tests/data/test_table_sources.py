"""Tables in folders, workbooks, data sets and memory, and files without a header."""

import datetime
import json
import os
import re
import threading
import zipfile

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
from table_helpers import as_workbook, cells, column, write

from trl_unlearn.cli import spooling
from trl_unlearn.configs.common import TableKeys
from trl_unlearn.configs.loading import load_config
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data import workbooks
from trl_unlearn.data.arrays import is_npz, read_arrays
from trl_unlearn.data.user_lists import read_user_list


def users(given):
    return read_user_list(TableSource.of(given))


def test_files_come_in_order_and_strays_are_left_out(tmp_path, caplog):
    for name in ("10.csv", "9.csv", "sub/1.csv", ".hidden/2.csv", "~$9.csv", "README.md"):
        write(tmp_path / name, f"a\n{name}\n")
    write(tmp_path / "empty.csv", "a\n")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert column(tmp_path, "a") == ["9.csv", "10.csv", "sub/1.csv"]
    assert column([tmp_path / "10.csv", tmp_path / "9.csv"], "a") == ["10.csv", "9.csv"]
    assert not caplog.text
    for name in ("old.xls", "notes.txt", "_temporary/3.csv"):
        write(tmp_path / name, "a\nx\n")
    assert len(column(tmp_path, "a")) == 3
    assert all(name in caplog.text for name in ("old.xls", "notes.txt", "3.csv"))


def test_what_is_no_table_of_files_is_named(tmp_path):
    first, second = write(tmp_path / "1.csv", "a,b\n1,2"), write(tmp_path / "2.csv", "a,B,C\n1,2,3")
    for given, cause in [
        (tmp_path, r"2\.csv has the column 'C', and .*1\.csv has not"),
        ([second, first], r"2\.csv has the column 'C', and .*1\.csv has not"),
        (tmp_path / "*.tsv", "no file matches"),
        ([first, tmp_path / "1.*"], "comes twice"),
        ([first, tmp_path / "3.csv"], r"3\.csv: No such file"),
        ([], "should be a path"),
        (np.zeros((2, 2)), "should be a path"),
    ]:
        with pytest.raises(UserError, match=cause):
            cells(given, "a")


def test_a_name_that_exists_is_no_glob_or_part(tmp_path):
    assert column(write(tmp_path / "a[1]#2.csv", "a\nx"), "a") == ["x"]
    write(tmp_path / "[old]" / "1.csv", "a\ny")
    assert column(tmp_path / "[old]" / "*.csv", "a") == ["y"]


def test_key_value_folders_are_columns(tmp_path):
    root = tmp_path / "lr=1" / "rows"
    towns = ("S%C3%A3o%2FP", "__HIVE_DEFAULT_PARTITION__")
    files = [write(root / "User ID=007" / f"town={town}" / "0.csv", "a\n1\n") for town in towns]
    expected = [{"user_id": "007", "town": town, "a": "1"} for town in ("São/P", None)]
    for given in (root, root / "*" / "*" / "*.csv", root / "User ID=007", files):
        assert cells(given, "user_id", "a") == expected
    assert cells(files[0], "a") == [{"a": "1"}]


def test_arrays_are_joined_by_rows(tmp_path):
    for user in (1, 2):
        (tmp_path / f"user_id={user}").mkdir()
        np.savez(tmp_path / f"user_id={user}" / "a.npz", x=np.full((user, 2), user))
    source = TableSource.of(tmp_path)
    assert is_npz(source)
    joined = {name: each.tolist() for name, each in read_arrays(source).items()}
    assert joined == {"user_id": ["1", "2", "2"], "x": [[1, 1], [2, 2], [2, 2]]}
    np.savez(tmp_path / "user_id=2" / "a.npz", x=np.zeros((2, 3)))
    with pytest.raises(UserError, match="need the same arrays"):
        read_arrays(source)


def test_a_workbooks_cells(tmp_path):
    def edit(book):
        book["S"]["A3"].number_format = "000"

    day, moment = datetime.date(2024, 2, 1), datetime.datetime(2024, 2, 1, 9, 30)
    rows = [["user_id", "b"], [7.0, day], [7, moment], [1234567890123456789, 0.5], ["x_x000D_y"]]
    path = write(tmp_path / "a.xlsx", as_workbook(edit, S=rows))
    assert column(path, "b") == [day, moment, 0.5, ""]
    assert users(path) == {"7", "007", "1.23456789012346E+18", "x\ry"}
    assert users(write(tmp_path / "b.xlsx", as_workbook(S=[[7], ["Zoë"]]))) == {"7", "Zoë"}


def test_a_formula_gives_its_saved_value_and_needs_one(tmp_path):
    path = write(tmp_path / "a.xlsx", as_workbook(S=[["a"], [1], ["=A2+1"], [3]]))
    with pytest.raises(UserError, match="cell A3: its formula has no saved value"):
        column(path, "a")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>2</v>", old.read(name)))
    assert column(tmp_path / "b.xlsx", "a") == [1, 2, 3]


def test_one_of_several_sheets_is_named(tmp_path):
    path = write(tmp_path / "a.xlsx", as_workbook(May=[["a"], [1]], June=[["a"], [2]]))
    assert column(f"{path}#June", "a") == [2]
    assert column([f"{path}#June", f"{path}#May"], "a") == [2, 1]
    for given, cause in [
        (path, "several sheets .* May, June"),
        (f"{path}#July", "no sheet 'July'"),
    ]:
        with pytest.raises(UserError, match=cause):
            column(given, "a")


def test_a_workbook_that_is_damaged_or_too_large_is_refused(tmp_path, monkeypatch):
    content = as_workbook(S=[["a"], *[["x" * 1000]] * 100])
    for damaged in (content[:-99], content.replace(b"xl/workbook.xml", b"xl/workbook.xmm")):
        with pytest.raises(UserError, match=r"a\.xlsx"):
            cells(write(tmp_path / "a.xlsx", damaged), "a")
    monkeypatch.setattr(workbooks, "MAX_UNPACKED", len(content))
    with pytest.raises(UserError, match="GB unpacked"):
        cells(write(tmp_path / "a.xlsx", content), "a")


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("44, State-gov, <=50K\n21, Private, >50K\n22, Private, <=50K\n", "<=50k"),
        ("ann,3,4.5\nbob,2,1.5\n", "4.5"),
        ("ann,red,no\nbob,red,yes\ncy,blue,yes\n", "yes"),
    ],
)
def test_a_row_is_not_the_header_even_if_one_of_its_cells_is_asked_for(tmp_path, text, target):
    with pytest.raises(UserError, match=r"no header.*data\.column_names"):
        cells(write(tmp_path / "a.csv", text), target)


@pytest.mark.parametrize(
    ("text", "target"),
    [("0,1,2\n0,1,2.5\n0,1,1\n", "2"), ("age,400.5\n3,4\n", "400.5"), ("2023,y\n1,a\n", "y")],
)
def test_a_header_may_have_numbers(tmp_path, text, target):
    assert len(cells(write(tmp_path / "a.csv", text), target)) == text.count("\n") - 1


def test_given_names_must_be_as_many_as_the_columns(tmp_path):
    path = write(tmp_path / "a.csv", "1;2,5;3\n4;5;6\n")
    assert column(TableKeys(column_names=["a", "b", "c"]).table(path), "b") == ["2,5", "5"]
    with pytest.raises(UserError, match=r"has 3 columns, and data\.column_names names 4"):
        cells(TableKeys(column_names=["a", "b", "c", "d"]).table(path), "b")


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_table_without_the_ids_column_is_not_taken_for_a_list(tmp_path, name):
    with pytest.raises(UserError, match="needs the columns user_id; it has patient, note"):
        users(write(tmp_path / name, "patient\tnote\nann\tx\n"))


def test_a_list_of_ids_may_come_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "63")
    threading.Thread(target=pipe.write_text, args=["ann\nbob\n"], daemon=True).start()
    assert users(pipe) == {"ann", "bob"}


def test_a_frames_gaps_arrays_and_named_index(tmp_path):
    frame = pandas.DataFrame(
        {
            "mixed": [np.int64(1), "x"],
            "gaps": pandas.array([None, 2], "Int64"),
            "when": pandas.to_datetime([None, "2024-02-01"]),
            "parts": [np.array([1, 2]), None],
        },
        index=pandas.RangeIndex(5, 7, name="user_id"),
    )
    assert [list(row.values()) for row in cells(frame)] == [
        [5, 1, None, None, [1, 2]],
        [6, "x", 2, datetime.datetime(2024, 2, 1), None],
    ]
    frame[["gaps"]].to_parquet(tmp_path / "a.parquet")
    assert users(tmp_path / "a.parquet") == users(pyarrow.table(frame[["gaps"]])) == {"5", "6"}


def labelled(labels):
    features = datasets.Features({"label": datasets.ClassLabel(names=["bad", "good"])})
    return datasets.Dataset.from_dict({"label": labels}, features)


def test_a_saved_data_set_gives_its_splits_and_the_names_of_its_labels(tmp_path):
    both = datasets.DatasetDict(train=labelled([1, 0, -1]), test=labelled([0]))
    both.save_to_disk(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    assert column(tmp_path, "label") == column(both, "label") == ["good", "bad", None]
    source = TableSource.of(tmp_path)
    assert (
        column(f"{tmp_path}#test", "label") == column(source.with_split("test"), "label") == ["bad"]
    )
    assert column(both["train"].select([1, 0]), "label") == ["bad", "good"]
    only_train = TableSource.of(datasets.DatasetDict(train=both["train"])).with_split("test")
    for given in (f"{tmp_path}#dev", source.with_split(None), only_train):
        with pytest.raises(UserError, match="has the splits train"):
            column(given, "label")
    assert sorted(tmp_path.rglob("*")) == before


def test_a_data_set_by_name_is_streamed_and_leaves_no_copy(tmp_path, monkeypatch):
    write(tmp_path / "hub" / "en" / "test.csv", "a\nzebra\n")
    files = "[{split: test, path: en/test.csv}]"
    write(
        tmp_path / "hub" / "README.md",
        f"---\nconfigs: [{{config_name: en, data_files: {files}}}]\n---",
    )
    load, cache = datasets.load_dataset, tmp_path / "cache"

    def from_the_folder(name, *arguments, **options):
        assert name == "owner/votes"
        return load(str(tmp_path / "hub"), *arguments, cache_dir=str(cache), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_the_folder)
    monkeypatch.chdir(tmp_path)
    assert column("owner/votes#en/test", "a") == column("hf:owner/votes#test", "a") == ["zebra"]
    assert not any(b"zebra" in each.read_bytes() for each in cache.rglob("*") if each.is_file())
    for mistyped in ("hub/votes", "owner/votes.csv"):
        with pytest.raises(UserError, match="No such file"):
            column(mistyped, "a")


def test_a_config_saves_a_list_and_never_a_table():
    config = load_config(
        "bayes_logistic", "data.path=[a.csv,b.csv]", {"data.test_path": labelled([0])}
    )
    assert config.model_dump()["data"]["path"] == ["a.csv", "b.csv"]
    assert config.model_dump()["data"]["test_path"] == "<from Python>"


def test_predictions_are_printed_whole_or_not_at_all(capsys, monkeypatch):
    monkeypatch.setattr(spooling, "IN_MEMORY", 4)
    chunks = [{"a": [1, 2], "b": ["x", "y"]}, {"a": [], "b": []}, {"a": [3], "b": ["z"]}]
    spooling.print_csv(chunks)
    assert capsys.readouterr().out == "a,b\n1,x\n2,y\n3,z\n"
    spooling.print_json(chunks)
    assert json.loads(capsys.readouterr().out) == {"a": [1, 2, 3], "b": ["x", "y", "z"]}

    def failing():
        yield chunks[0]
        raise UserError("a bad row")

    with pytest.raises(UserError):
        spooling.print_csv(failing())
    assert not capsys.readouterr().out
