"""Tables of features, as people save and type them."""

import gzip
import json

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from trl_unlearn import UserError
from trl_unlearn.core.table import find, plain_table, sample_of
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.features import ColumnLayout, read_features
from trl_unlearn.data.stored import load_table, save_table

CLEAN = "user_id,size,town,paid\n007,1.5,Köln,yes\nNA,,York,no\na@b.c,-20.25,York,yes\n"
COLUMNS = {
    "user_id": ["007", "NA", "a@b.c"],
    "size": [1.5, None, -20.25],
    "town": ["Köln", "York", "York"],
    "paid": [True, False, True],
}


def read(path, content=None, **layout):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_features(TableSource.of(path), ColumnLayout("paid", "user_id", **layout))


def assert_clean(table, folder):
    assert table.users == COLUMNS["user_id"]
    assert table.columns["size"] == pytest.approx([1.5, np.nan, -20.25], nan_ok=True)
    assert table.kinds == {"size": False, "town": True}
    assert table.prints.tolist() == read(folder / "clean.csv", CLEAN).prints.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("1.5", "1,5").replace(".25", ",25"),
        "Customers, 2024\n\n" + CLEAN.replace("user_id,size", "User ID, SIZE") + ",,,\n\n",
        CLEAN.replace("yes", "TRUE").replace("no\n", "False\n").replace("York", " york"),
        CLEAN.replace(",,", ",N/A,"),
        "".join(
            f"{at},{line}" for at, line in zip(["", 0, 1, 2], CLEAN.splitlines(True), strict=True)
        ),
    ],
)
def test_a_csv_as_people_save_it_reads_as_the_clean_one(tmp_path, text):
    assert_clean(read(tmp_path / "rows.csv", text), tmp_path)


def test_every_format_and_the_runs_own_copy_give_the_same_table(tmp_path):
    records = [
        {name: cell for name, cell in zip(COLUMNS, row, strict=True) if cell is not None}
        for row in zip(*COLUMNS.values(), strict=True)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "rows.tsv.gz").write_bytes(gzip.compress(CLEAN.replace(",", "\t").encode()))
    parquet.write_table(pyarrow.table(COLUMNS), tmp_path / "rows.parquet")
    np.savez(tmp_path / "rows.npz", **COLUMNS | {"size": [1.5, np.nan, -20.25]})
    for path in list(tmp_path.glob("rows.*")):
        save_table(tmp_path / "copy", read(path))
        assert_clean(load_table(tmp_path / "copy"), tmp_path)


def test_a_row_of_totals_is_pointed_out(tmp_path, caplog):
    read(tmp_path / "rows.csv", CLEAN + "Total,-18.75,,\n")
    assert "line 5 looks like a row of totals" in caplog.text


def test_dates_count_days_and_postcodes_can_be_categories(tmp_path):
    text = "day,code,paid\n1970-01-03,01067,1\n1970/01/04 12:00,NA,0\n"
    table = read(tmp_path / "rows.csv", text, categories=["code"])
    assert table.columns["day"].tolist() == [2, 3.5]
    assert table.columns["code"].tolist() == ["01067", "NA"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "thre"], "line 4, column 'size': 'thre' is not a plain number"),
        (["01/02/2024", "03/02/2024"], "data.day_first"),
        (['"1,234"', "12"], "thousands or a fraction"),
        ([*"1234567", *["None"] * 9], "'None' is not a plain number"),
        (["1", "inf"], "is not within"),
    ],
)
def test_a_cell_that_may_be_misread_is_named(tmp_path, cells, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / "rows.csv", "size,paid\n" + "".join(f"{cell},yes\n" for cell in cells))


@given(st.lists(st.integers(0, 60), min_size=12, max_size=60), st.integers(0, 2**64 - 1))
def test_erasing_rows_outside_the_sample_leaves_it_as_it_was(values, seed):
    table = plain_table({"x": np.array(values, float)}, np.zeros(len(values)))
    sample = sample_of(table, 8, seed)
    stays = np.isin(values, sample.columns["x"])
    assert len(sample) == 8
    assert sample_of(table.take(stays), 8, seed).users == sample.users


def test_a_row_that_comes_twice_needs_two():
    assert find(np.array([5, 7, 5, 5], np.uint64), np.array([5, 9, 5], np.uint64)).tolist() == [
        0,
        -1,
        2,
        -1,
    ]
