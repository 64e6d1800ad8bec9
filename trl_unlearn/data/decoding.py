"""Decodes a text file of any size, saved as UTF-8, UTF-16 or Windows-1252, a block at a time."""

import io
import logging
import re
from collections.abc import Iterator
from typing import IO, Any

from bs4.dammit import UnicodeDammit

from trl_unlearn.core.errors import UserError

logger = logging.getLogger(__name__)

BLOCK = 2**18
# Ends at an even offset that is not inside a character, nor before a byte-order mark.
SAFE_CUT = re.compile(
    rb"(?s)(?:..)*?(?!\xef\xbb|\xfe\xff|\xff\xfe)(?=[^\x80-\xbf\xdc-\xdf][^\xdc-\xdf])"
)


def as_text(name: object, file: IO[bytes], longest_line: int) -> IO[str]:
    """Wrap a binary file as text, with its line endings as they are."""
    stream = _BlockStream(_in_utf8(name, _blocks(name, file, longest_line)))
    return io.TextIOWrapper(io.BufferedReader(stream), "utf-8", newline="")


def _blocks(name: object, file: IO[bytes], longest_line: int) -> Iterator[bytes]:
    """Yield a file in blocks of whole characters."""
    pending = bytearray(file.read(BLOCK))
    while block := file.read(BLOCK):
        if cut := SAFE_CUT.match(block):
            yield bytes(pending + block[: cut.end()])
            pending = bytearray(block[cut.end() :])
        elif len(pending) > 4 * longest_line:
            raise UserError(f"{name} has a line of more than {longest_line:,} characters")
        else:
            pending += block
    yield bytes(pending)


def _in_utf8(name: object, blocks: Iterator[bytes]) -> Iterator[bytes]:
    so_far: list[str] = []
    for block in filter(None, blocks):
        # It takes the first that fits: that so far, a byte-order mark's, and then these two.
        decoded = UnicodeDammit(block, so_far, user_encodings=["utf-8", "windows-1252"])
        encoding, text = str(decoded.original_encoding), decoded.unicode_markup or ""
        is_binary = so_far != [encoding] and text[:100].count("\0") > 2
        is_guessed = not re.fullmatch(r"utf-(8|16.e)|windows-1252", encoding)
        if is_binary or is_guessed or (text and decoded.contains_replacement_characters):
            raise UserError(f"{name} is damaged, or not text in UTF-8, UTF-16 or Windows-1252")
        if encoding == "windows-1252" and so_far != [encoding]:
            logger.warning("%s is not UTF-8, and is read as Windows-1252", name)
        so_far = [encoding]
        yield text.encode()


class _BlockStream(io.RawIOBase):
    """A readable stream over an iterator of blocks."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._block = blocks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (count := self._block.readinto(buffer)):
            self._block = io.BytesIO(next(self._blocks, b""))
        return count or self._block.readinto(buffer)
