"""Numbers and dates in the spellings that people use, in a training file and in later ones."""

import csv
import datetime
import decimal

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from trl_unlearn import UserError
from trl_unlearn.core.table_source import TableFormat, TableSource
from trl_unlearn.data import features
from trl_unlearn.data.cells import Cells
from trl_unlearn.data.features import ColumnLayout, feature_chunks, features_from, read_features
from trl_unlearn.data.steps import Numbers
from trl_unlearn.data.stored import load_table, save_table
from trl_unlearn.data.tables import Row

FEB_13, FEB_1, JAN_2 = 19766, 19754, 19724


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("cells") / "rows.csv"

    def save(cells, beside="1", separator=",", **keys):
        cells = cells.split("|") if isinstance(cells, str) else cells
        with path.open("w", newline="", encoding="utf-8") as file:
            rows = [("x", "z"), *((cell, beside) for cell in cells)]
            csv.writer(file, delimiter=separator).writerows(rows)
        return TableSource((str(path),), format=TableFormat(**keys))

    return save


@pytest.fixture(scope="module")
def read(saved):
    return lambda *args, **keys: read_features(saved(*args, **keys), ColumnLayout("z"))


def like(table):
    return ColumnLayout("z", kinds=table.kinds | {"z": False}, styles=table.column_styles())


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1,234.5|950|12,000", [1234.5, 950, 12000]),
        ("1.234,5|950|12.000|-1.001", [1234.5, 950, 12000, -1001]),
        ("1.234.567|12.000", [1234567, 12000]),
        ("3,5|1,250", [3.5, 1.25]),
        ("1 234|1\u202f234,5|1'234.5|1\u2019234|12,34,567", [1234, 1234.5, 1234.5, 1234, 1234567]),
        ("0.125|1.250|950", [0.125, 1.25, 950]),
        ("1.250|3.5", [1.25, 3.5]),
        ("12.3%|5 %|-0,7%|0", [0.123, 0.05, -0.007, 0]),
        ("1.250%|0,5%|7%", [12.5, 0.005, 0.07]),
        ("12 kg|15kg|7.5 Kg|NA", [12, 15, 7.5, np.nan]),
        ("1 year|2 years", [1, 2]),
        ("$12|-$3.50|($1,200)|$1,234.50", [12, -3.5, -1200, 1234.5]),
        ("12 €|€3|1.234,50 €|2.000 €", [12, 3, 1234.5, 2000]),
        ("37.5 °C|-2°C", [37.5, -2]),
        ("5.1 mmol/L|6 mmol/l", [5.1, 6]),
        ("13/02/2024|01/02/2024|2-2-2024", [FEB_13, FEB_1, FEB_1 + 1]),
        ("2/13/24|1/2/24|1/1/70", [FEB_13, JAN_2, 0]),
        ("13.02.2024|1.2.2024|2024-01-02", [FEB_13, FEB_1, JAN_2]),
        ("13 Feb 2024|Feb 13, 2024|13-FEB-24|February 13th, 2024|13feb2024", [FEB_13] * 5),
        ("2024-02-13T13:00:00+01:00|2024-02-13 12:00 UTC|2024/2/13 12:00Z", [FEB_13 + 0.5] * 3),
        ("2/13/2024 12:00 AM|1/2/2024 6:00:00 pm", [FEB_13, JAN_2 + 0.75]),
        ("Tue, 13 Feb 2024 07:00:00 +0100", [FEB_13 + 0.25]),
    ],
)
def test_a_column_that_settles_its_meaning_is_read(read, caplog, cells, values):
    np.testing.assert_array_equal(read(cells).columns["x"], values)
    assert not caplog.text


@pytest.mark.parametrize(
    "cells", ["1st|2nd|3rd", "12A|12B|14C", "18-25|26-35", "2 Oak St|5 Elm Rd"]
)
def test_codes_and_addresses_stay_text(read, cells):
    assert read(cells).columns["x"].tolist() == cells.split("|")


@pytest.mark.parametrize(
    ("cells", "keys", "message"),
    [
        ("950|12.000", {}, r"line 3, column 'x': '12.000' .* data.decimal=comma"),
        ("950|12.000", {"beside": "3.5"}, 'data.decimal={"x": comma}'),
        ("950|12.000", {"beside": "3,5", "section": "mentor"}, "mentor.decimal=comma"),
        ("45.500|12.000", {"separator": ";"}, "data.decimal=comma"),
        ("1.250|2.375|3,5", {}, "data.decimal=comma"),
        ("950 kg|1,200 kg", {}, "data.decimal=point for thousands"),
        ("0.5|1.250", {"decimal": "comma"}, r"'0.5' \(line 2\) contradicts data.decimal=comma"),
        ("01/02/2024|03/02/2024", {}, r"line 2, column 'x': '01/02/2024' .* data.day_first=true"),
        ("13/02/2024|02/13/2024", {}, "line 3.* has the month first"),
        ("13/02/2024|45335", {}, "'45335' is no date"),
        ("13/02/2024|30/02/2024", {}, "'30/02/2024' is not a plain number"),
        ("13/02/45", {}, "YYYY-MM-DD"),
        ("12 kg|26 lb|3 kg", {}, "line 3.* units are kg, lb"),
        ("12%|0.5", {}, "units are none, %"),
        ("950|12k", {}, "units are none, k"),
        ("$5|5 €", {}, r"units are \$, €"),
        ("1,23,4|5", {}, "'1,23,4' is not a plain number"),
    ],
)
def test_a_column_that_does_not_is_refused_with_its_cause(read, cells, keys, message):
    with pytest.raises(UserError, match=message):
        read(cells, **keys)


def test_a_key_settles_what_the_column_does_not(read):
    assert read("950|12.000", decimal="comma").columns["x"].tolist() == [950, 12000]
    assert read("950|12.000", decimal="point").columns["x"].tolist() == [950, 12]
    assert read("01/02/2024", day_first=True).columns["x"].tolist() == [FEB_1]
    assert read("01/02/2024", day_first=False).columns["x"].tolist() == [JAN_2]


def test_three_decimals_throughout_are_fractions(read, caplog):
    assert read("1.750|1.820", beside="0.5").columns["x"].tolist() == [1.75, 1.82]
    assert not caplog.text
    assert read("1.750|1.820").columns["x"].tolist() == [1.75, 1.82]
    assert "'1.750' is read as a fraction" in caplog.text


@pytest.mark.parametrize(
    ("trained", "later", "beside", "result"),
    [
        ("13/02/2024", "01/02/2024", "1", [FEB_1]),
        ("2/13/2024", "01/02/2024", "1", [JAN_2]),
        ("13/02/2024", "2/13/2024|01/02/2024", "1", [FEB_13, JAN_2]),
        ("2024-02-13", "01/02/2024", "1", "write dates as YYYY-MM-DD"),
        ("2024-02-13", "45335", "1", "is no date"),
        ("1.234,5|950", "12.000", "1", [12000]),
        ("1.234,5|950", "1.250|0.5", "1", [1.25, 0.5]),
        ("1,234.5", "1,250", "1", [1250]),
        ("3.5|7", "1.250|950", "1", [1.25, 950]),
        ("0.000|1.000", "2.000", "1", [2]),
        ("3.5|7", "1.250", "3,5", "does not settle it"),
        ("3.5|7", "1,250", "1", "does not settle it"),
        ("950|12000", "12.000", "1", "does not settle it"),
        ("12 kg", "13|14 kg", "1", [13, 14]),
        ("12 kg", "26 lb", "1", "has unit lb, and the model's column unit kg"),
        ("12%", "12", "1", "has no unit, and the model's column unit %"),
        ("12", "12%", "1", "has unit %, and the model's column no unit"),
    ],
)
def test_a_later_file_is_read_as_the_training_file_was(read, saved, trained, later, beside, result):
    layout = like(read(trained, beside="0.5"))
    if isinstance(result, str):
        with pytest.raises(UserError, match=result):
            read_features(saved(later, beside), layout)
    else:
        assert read_features(saved(later, beside), layout).columns["x"].tolist() == result


def test_a_chunk_learns_from_earlier_ones_and_may_not_contradict_them(read, saved, monkeypatch):
    monkeypatch.setattr(features, "ROWS_PER_CHUNK", 1)
    layout = like(read("13/02/2024"))
    chunks = feature_chunks(saved("2/13/2024|01/02/2024"), layout)
    assert [each.columns["x"].tolist() for each in chunks] == [[FEB_13], [JAN_2]]
    with pytest.raises(UserError, match=r"line 2.*'01/02/2024'"):
        list(feature_chunks(saved("01/02/2024|2/13/2024"), layout))


def test_styles_leave_with_their_rows(read, tmp_path):
    save_table(tmp_path / "copy", read("1.234,5|950|0"))
    table = load_table(tmp_path / "copy")
    assert table.column_styles()["x"] == ["decimal comma"]
    rest = table.take(np.array([False, True, True]))
    assert (rest.styles, rest.column_styles()) == ({}, read("950|0").column_styles())


def test_typed_dates_and_decimals_are_read(tmp_path):
    noon = datetime.datetime(2024, 2, 13, 13, tzinfo=datetime.timezone(datetime.timedelta(hours=1)))
    columns = {"x": [noon], "day": [noon.date()], "price": [decimal.Decimal("1.250")], "z": [1]}
    parquet.write_table(pyarrow.table(columns), tmp_path / "rows.parquet")
    table = read_features(TableSource.of(tmp_path / "rows.parquet"), ColumnLayout("z"))
    assert [each[0] for each in table.columns.values()] == [FEB_13 + 0.5, FEB_13, 1.25]
    moments = np.array(["2024-02-13T12"], "datetime64[ns]")
    np.savez(tmp_path / "rows.npz", x=moments, z=[1])
    table = read_features(TableSource.of(tmp_path / "rows.npz"), ColumnLayout("z"))
    assert table.columns["x"].tolist() == [FEB_13 + 0.5]
    for form in ({"x": moments}, moments[:, None], [{"x": moments[0]}]):
        table = features_from(form, ColumnLayout(None, kinds={"x": False}))
        assert table.columns["x"].tolist() == [FEB_13 + 0.5]


@given(
    st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=4),
    st.integers(0, 3),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_grouped_numbers_are_right_once_the_mark_is_stated(read, digits, places, marks):
    plain = [f"{each / 10**places:,.{places}f}" for each in digits]
    cells = [each.translate(str.maketrans(",.", marks)) for each in plain]
    table = read(cells, decimal="point" if marks[1] == "." else "comma")
    assert table.columns["x"].tolist() == [float(each.replace(",", "")) for each in plain]


@given(st.lists(st.text("0123.,-_e ", max_size=7) | st.floats() | st.integers(), max_size=12))
def test_the_short_way_reads_a_cell_as_the_general_one_does(cells):
    short, general = Cells("x"), Cells("x")
    for cell in ["1", "0", "0.5", "1.250", "0,5", "1,250", 2.5, *cells]:
        short.add(cell, "")
        general._add_any(cell, "")
    assert short._form_numbers == general._form_numbers
    assert short.texts().tolist() == general.texts().tolist()


def test_numbered_columns_follow_the_key_too():
    def read(*cells, **keys):
        numbers = Numbers(["obs_0", "reward"], None, TableFormat(**keys))
        for cell in cells:
            numbers.add(Row("line 2", {"obs_0": "1", "reward": cell}))
        return numbers.table()[:, 1].tolist()

    assert read("950", "12.000", "1.001", "3,5", decimal="comma") == [950, 12000, 1001, 3.5]
    assert read("950", "12.000", decimal="point") == [950, 12]
    assert read("3.5", "1,250", decimal="point") == [3.5, 1250]
    for cells in (["950", "12.000"], ["950", "12.000", "3,5"]):
        with pytest.raises(UserError, match="decimal=comma"):
            read(*cells)
