"""Text files give the same rows in UTF-8, UTF-16 and Windows-1252."""

import pytest
from table_helpers import column, write

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data import decoding
from trl_unlearn.data.user_lists import read_user_list

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("word", ["é", "Zoë", "€", "“Ørsted”", "Šárka", "Smith, João"])
def test_a_list_of_one_short_id(tmp_path, encoding, word):
    path = write(tmp_path / "ids.txt", f"{word}\r\n".encode(encoding))
    assert read_user_list(TableSource.of(path)) == {word}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_first_accent_that_comes_late(tmp_path, encoding, caplog):
    names = ["a" * 999] * 600 + ["Müller"] + ["b" * 999] * 300 + ["CAFÉ\u2019S"]
    path = write(tmp_path / "a.csv", "\n".join(["name", *names]).encode(encoding))
    assert column(path, "name") == names
    assert caplog.text.count("Windows-1252") == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("block", [4, 6, 8, 10, 14])
def test_no_character_is_lost_between_blocks(tmp_path, monkeypatch, encoding, block):
    monkeypatch.setattr(decoding, "BLOCK", block)
    names = ["😊😊😊", "Ã©", "名", "x\ufeff\ufeff\ufeffy", "ééééééé", "\uff21"] * 3
    path = write(tmp_path / "a.csv", "\r\n".join(["\ufeffname", *names]).encode(encoding))
    assert column(path, "name") == names


@pytest.mark.parametrize("content", ["name\nx".encode("utf-16-le"), b"name\n\x81\x8d\xff"])
def test_other_bytes_are_refused(tmp_path, content):
    with pytest.raises(UserError, match="not text in UTF-8, UTF-16 or Windows-1252"):
        column(write(tmp_path / "a.csv", content), "name")
