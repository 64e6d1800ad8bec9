"""Reads a file that names people."""

from pathlib import Path

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import parse_user
from trl_unlearn.data.tables import column_name, is_table, read_table

COLUMN = "user_id"
MAX_BYTES = 10**9


def read_user_list(path: Path) -> set[str]:
    """A table with a `user_id` column, or a file with any other ending and an id on each line."""
    if is_table(path):
        wanted = f"{COLUMN} (a plain list, one id a line, goes in a .txt file)"
        rows = read_table(path, lambda columns: COLUMN in columns, wanted)
        return {row.read(COLUMN, parse_user) for row in rows if not row.is_empty}
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it holds more than the {MAX_BYTES / 1e9:g} GB supported")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: save it as that") from error
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if not (users := set(lines[1:] if lines and column_name(lines[0]) == COLUMN else lines)):
        raise UserError(f"{path} has no ids")
    return users
