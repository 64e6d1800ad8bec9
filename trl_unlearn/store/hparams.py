"""Writes a run's settings for TensorBoard's HParams tab.

Each run is one session, and none declares an experiment: TensorBoard would take the first that it
met for all runs. Without one, it finds the keys that differ among whichever runs it is given.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.private_keys import PRIVATE_KEYS
from trl_unlearn.core.text import printable
from trl_unlearn.store.events import FILE_VERSION, HPARAMS_FILE, as_records
from trl_unlearn.store.mentions import FILE_KEYS
from trl_unlearn.store.run_folder import RunFolder

PATH_KEYS = (*FILE_KEYS, "run", "start")
# Under `kwargs` a text may be a path or an address, and a list may be of ids. A word is shown.
WORD = re.compile(r"[\w-]*")
LONGEST_TEXT = 200
# They change no result, and would fill the table's first columns.
UNSHOWN = ("checkpoint", "device", "log")


def write_hparams(folder: RunFolder, config: RunConfig, swept: Sequence[str]) -> None:
    """Replace the run's session. With `seeds` that is their mean, so they share one row.

    A sweep's run shows the `swept` keys alone, or TensorBoard would pad them with constant ones.
    The file is apart from the curves, since TensorBoard keeps the first session that it reads.
    """
    data = HParamsPluginData()
    for key, value in public_settings(config).items():
        is_shown = _is_under(key, ("method", *swept)) if swept else not _is_under(key, UNSHOWN)
        if not is_shown:
            continue
        field = {bool: "bool_value", str: "string_value"}.get(type(value), "number_value")
        setattr(data.session_start_info.hparams[key], field, value)
    session = Summary.Value(
        tag=metadata.SESSION_START_INFO_TAG,
        metadata=metadata.create_summary_metadata(data),
        tensor=metadata.NULL_TENSOR,
    )
    # A map's order is otherwise random, and equal runs should have equal files.
    session.metadata.plugin_data.content = data.SerializeToString(deterministic=True)
    events = Event(file_version=FILE_VERSION), Event(summary=Summary(value=[session]))
    place = folder.mean if config.seeds else folder.path
    place.mkdir(exist_ok=True)
    (place / HPARAMS_FILE).write_bytes(as_records(events))


def public_settings(config: RunConfig) -> dict[str, bool | float | str]:
    """Return the config's values by dotted key, less any that may name people or their files."""
    settings: dict[str, bool | float | str] = {}
    for key, value in _leaves(config.model_dump(exclude={"seed"} if config.seeds else None)):
        if _may_name_people(key, value):
            continue
        if not (isinstance(value, int | float) and abs(value) < 2**53):
            text = value if isinstance(value, str) else json.dumps(value)
            value = printable(text[:LONGEST_TEXT])
        settings[printable(key)] = value
    return settings


def _is_under(key: str, sections: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _leaves(values: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the values that are not private, by dotted key. A list of numbers is one value."""
    for name, value in values.items() if isinstance(values, dict) else enumerate(values):
        if (key := f"{prefix}{name}") in PRIVATE_KEYS:
            continue
        is_nested = isinstance(value, list) and not all(isinstance(v, int | float) for v in value)
        if is_nested or isinstance(value, dict):
            yield from _leaves(value, f"{key}.")
        else:
            yield key, value


def _may_name_people(key: str, value: Any) -> bool:
    *sections, name = key.split(".")
    if "kwargs" in sections and isinstance(value, str):
        return name in PATH_KEYS or name.isdecimal() or not WORD.fullmatch(value)
    return name in PATH_KEYS and isinstance(value, str | None)
