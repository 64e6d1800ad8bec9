"""Removes forgotten users' ids from a config, and detects them in other text."""

import itertools
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.core.people import Forgotten
from trl_unlearn.core.spellings import letter_cases

FILE_KEYS = ("path", "test_path", "demonstrations")
# In characters. An email address may have 254.
LONGEST_ID = 256


def mentions(text: str, forgotten: Forgotten, *, short_ids: bool = False) -> bool:
    """Return whether `text` spells a forgotten id as whole words, in the usual letter cases.

    An id such as `7` or `a` is in much text by chance, and counts only with `short_ids`.
    """
    if not forgotten.hashes:
        return False
    words = re.findall(r"[^\W\d_]+|\d+|.", text, re.DOTALL)
    phrases = {
        phrase
        for start in range(len(words))
        for phrase in itertools.takewhile(
            lambda each: len(each) <= LONGEST_ID,
            itertools.accumulate(words[start : start + LONGEST_ID]),
        )
        if short_ids or len(phrase) >= (5 if phrase.isdecimal() else 3)
    }
    spellings = {cased for each in phrases for cased in letter_cases(each)}
    return not forgotten.hashes.isdisjoint(forgotten.hashes_of(spellings))


def unnamed(config: RunConfig, forgotten: Forgotten, has_copies: bool = True) -> RunConfig:
    """Return the config without the forgotten users' ids, as the run then stores it.

    If the run `has_copies` of its data files, a path that names such a user is removed too.
    """
    if not forgotten.hashes:
        return config
    values = config.model_dump()
    values["exclude_users"] = [user for user in config.exclude_users if user not in forgotten]
    if values.get("roster"):
        values["roster"] = [None if u and u in forgotten else u for u in values["roster"]]
    for key, section, name in config_texts(values):
        kind = re.sub(r"\.\d+$", "", key).rpartition(".")[2]  # A path may be one of a list.
        if has_copies and kind in FILE_KEYS and ".kwargs." not in key:
            path, is_batch = PurePath(section[name]), key.startswith("data.added.")
            in_folders = (unquote(part.partition("=")[2]) for part in path.parts)  # As user_id=7.
            if (
                mentions(str(path), forgotten)
                or any(each and each in forgotten for each in in_folders)
                or (is_batch and mentions(path.stem, forgotten, short_ids=True))
            ):
                section[name] = f"{kind}_removed_by_forget"
    return config.model_validate(values)


def keys_that_mention(config: RunConfig, forgotten: Forgotten) -> list[str]:
    """Return the keys that the user set to a text with a forgotten id in it."""
    values = config.model_dump(exclude_defaults=True, exclude={"roster", "exclude_users"})
    return [
        key for key, section, name in config_texts(values) if mentions(section[name], forgotten)
    ]


def config_texts(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield each string's dotted key, the dict or list that holds it, and its name there."""
    for name, value in section.items() if isinstance(section, dict) else enumerate(section):
        if isinstance(value, str):
            yield f"{prefix}{name}", section, name
        elif isinstance(value, dict | list):
            yield from config_texts(value, f"{prefix}{name}.")
