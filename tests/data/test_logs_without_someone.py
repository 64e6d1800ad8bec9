"""A named log without someone equals one that never had them."""

import numpy as np
import pyarrow as pa
import pytest

from trl_unlearn.configs.loading import load_config
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.log_schema import learn_schema
from trl_unlearn.data.logs import read_log


def rows(user, cells, reached):
    fixed = {"user_id": user, "action": "go", "reward": 1}
    paired = enumerate(zip(cells, reached, strict=True))
    return [fixed | {"time": at, "x": now, "next_x": then} for at, (now, then) in paired]


def read(records, like=None):
    table, keys = pa.Table.from_pylist(records), load_config("exact_dqn_logged").data.keys
    source = TableSource.of(table)
    return read_log(
        source, user_column="user_id", user_filter=bool, codecs=None, keys=keys, like=like
    )


def assert_same_without(theirs, rest, batch):
    logs = [log.followed_by(read(batch, log), 1) for log in (read(theirs + rest), read(rest))]
    left, fresh = logs[0].only(lambda user: user != "odd"), logs[1]
    np.testing.assert_equal(left.steps, fresh.steps)
    assert learn_schema([left], 1) == learn_schema([fresh], 1)


@pytest.mark.parametrize("cells", [["12 kg", "14 kg"], ["$1,200.5", "$9"], ["13/02/24", "1/2/24"]])
@pytest.mark.parametrize("has_words", ["x", "next_x"])
def test_words_in_a_feature_or_in_its_next_value_alone_leave_no_trace(cells, has_words):
    theirs = [row | {has_words: "unknown"} for row in rows("odd", cells * 3, cells * 3)]
    assert_same_without(theirs, rows("al", cells, cells), rows("bo", cells, cells))


@pytest.mark.parametrize("date", ["9999-12-31 23:59:59.999999", "0001-01-01T00:00+01:00"])
def test_the_ends_of_time_may_stand_among_words(date):
    words, dates = ["open"] * 5, [date, "2024-03-01T09:30:00.123457"]
    assert_same_without(
        rows("odd", words, words), rows("al", dates, dates), rows("bo", dates, dates)
    )


@pytest.mark.parametrize("order", [1, -1])
def test_a_feature_and_its_next_value_settle_each_others_mark(order):
    words, cells = ["open"] * 5, [["1,250", "2,375"], ["1,5", "2"]][::order]
    assert_same_without(rows("odd", words, words), rows("al", *cells), rows("bo", *cells))
