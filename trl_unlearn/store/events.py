"""Writes and reads TensorBoard event files, which can be rewound to a checkpoint."""

import io
import logging
import math
import os
import struct
import textwrap
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import DataClass, Summary, SummaryMetadata
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.files import flush_to_disk
from trl_unlearn.core.interfaces import Metrics
from trl_unlearn.core.stored import MISMATCH, damaged
from trl_unlearn.store.tags import TAGS, describe

logger = logging.getLogger(__name__)

PREFIX = "events.out.tfevents."
# It sorts before the curves' files, since TensorBoard may follow only the last one.
HPARAMS_FILE = "config.tfevents"
FILE_VERSION = "brain.Event:2"
# A record is its data's length, that length's checksum, the data, and the data's checksum.
HEADER, CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
DATA_CLASSES = {
    "scalars": DataClass.DATA_CLASS_SCALAR,
    "images": DataClass.DATA_CLASS_BLOB_SEQUENCE,
}


class EventLog:
    """A synchronous event writer. Torch's has a thread, which would hide a full disk.

    `kept` gives each file's size at the checkpoint. Anything beyond is truncated, since those steps
    will be repeated. New events go to a new file, which an open TensorBoard picks up.
    """

    def __init__(
        self, folder: Path, kept: Mapping[str, int], tags: Mapping[str, str] = TAGS
    ) -> None:
        self._folder, self._tags = folder, tags
        self._described: set[str] = set()
        self._stopped_at: float | None = None
        for name, size in kept.items():
            if not (path := folder / name).exists() or path.stat().st_size < size:
                logger.warning("%s is missing or cut short, so the curves have a gap", path)
        for path in folder.glob(PREFIX + "*"):
            if path.name not in kept:
                path.unlink()
            elif path.stat().st_size > kept[path.name]:
                os.truncate(path, kept[path.name])
        # TensorBoard reads the files in the order of their names.
        self._path = folder / f"{PREFIX}{len(kept):06d}.{time.time_ns()}"
        self._append(file_version=FILE_VERSION)

    def stop_clock(self) -> None:
        """Give all later events one timestamp, for runs whose step time reveals the data's size."""
        self._stopped_at = time.time()

    def write(self, step: int, metrics: Metrics) -> None:
        for tag, series in metrics.series.items():
            for at, value in enumerate(series, 1):
                if not math.isnan(value):  # A gap.
                    self.write(at, Metrics({tag: value}))
        values = [
            Summary.Value(tag=tag, simple_value=value, metadata=self._metadata(tag, "scalars"))
            for tag, value in metrics.scalars.items()
        ]
        for tag, pixels in metrics.images.items():
            png = io.BytesIO()
            Image.fromarray(pixels).save(png, "PNG")
            height, width, channels = pixels.shape
            image = Summary.Image(
                height=height, width=width, colorspace=channels, encoded_image_string=png.getvalue()
            )
            metadata = self._metadata(tag, "images")
            values.append(Summary.Value(tag=tag, image=image, metadata=metadata))
        self._append(step=step, summary=Summary(value=values))

    def _metadata(self, tag: str, plugin: str) -> Any:
        """Describe a tag, once in each file."""
        if tag in self._described:
            return None
        self._described.add(tag)
        return described(plugin, describe(tag, self._tags))

    def write_text(self, step: int, tag: str, text: str) -> None:
        self._append(step=step, summary=_as_text(tag, text))

    def _append(self, **fields: Any) -> None:
        event = Event(wall_time=self._stopped_at or time.time(), **fields)
        with self._path.open("ab") as file:
            file.write(as_records([event]))

    def commit(self) -> dict[str, int]:
        """Sync the events to disk, and return the files' sizes for a checkpoint to keep."""
        flush_to_disk(self._path)
        return {path.name: path.stat().st_size for path in sorted(self._folder.glob(PREFIX + "*"))}


def described(plugin: str, meaning: str) -> Any:
    """Return a tag's metadata. TensorBoard's fast loader needs the data class."""
    return SummaryMetadata(
        plugin_data=SummaryMetadata.PluginData(plugin_name=plugin),
        summary_description=meaning,
        data_class=DATA_CLASSES[plugin],
    )


def as_records(events: Iterable[Any]) -> bytes:
    """Return events as an event file holds them."""
    writer = RecordWriter(content := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    return content.getvalue()


def copy_events(old: Path, new: Path, kept: Mapping[str, int], config: Path) -> dict[str, int]:
    """Copy a folder's events with another `config` as its text, and return the new `kept` sizes."""
    text, sizes = _as_text("config", config.read_text(encoding="utf-8")), {}
    for path in old.glob(PREFIX + "*"):
        records = bytearray()
        for end, event in read_events(path):
            if any(value.tag == "config" for value in event.summary.value):
                event.summary.CopyFrom(text)
            records += as_records([event])
            if end <= kept.get(path.name, 0):
                sizes[path.name] = len(records)
        (new / path.name).write_bytes(records)
        flush_to_disk(new / path.name)
    return sizes


def _as_text(tag: str, text: str) -> Any:
    """Indent a text, so that TensorBoard's Markdown shows it verbatim."""
    return text_pb(tag, textwrap.indent(text, "    "), describe(tag))


def read_curve(folder: Path, tag: str) -> dict[int, float]:
    """Return a tag's value at each step."""
    return {
        event.step: value.simple_value
        for path in sorted(folder.glob(PREFIX + "*"))
        for _, event in read_events(path)
        for value in event.summary.value
        if value.tag == tag and value.HasField("simple_value")
    }


def read_events(path: Path, start: int = 0, verify: bool = True) -> Iterator[tuple[int, Any]]:
    """Yield a file's events from the byte `start`, each after the offset at which it ends.

    Damage raises, where TensorBoard's loader stops silently. A last record that is cut short is
    left out, since it may still be being written.
    """
    try:
        with path.open("rb") as file:
            file.seek(start)
            content = file.read()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    at = 0
    while at + HEADER.size <= len(content):
        length, checksum = HEADER.unpack_from(content, at)
        if verify and masked_crc32c(content[at : at + 8]) != checksum:
            raise damaged(path, MISMATCH)
        data, end = content[at + HEADER.size : at + HEADER.size + length], at + HEADER.size + length
        if (at := end + CHECKSUM.size) > len(content):
            return
        if verify and (masked_crc32c(data),) != CHECKSUM.unpack_from(content, end):
            raise damaged(path, MISMATCH)
        yield start + at, Event.FromString(data)
