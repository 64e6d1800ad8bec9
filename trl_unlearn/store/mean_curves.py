"""Writes the mean of a run's seeds as one more TensorBoard run."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from trl_unlearn.core.errors import UserError
from trl_unlearn.store.events import FILE_VERSION, PREFIX, as_records, described, read_events
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.tags import describe

logger = logging.getLogger(__name__)

# Pretraining counts steps of its own, before those of the run.
PRETRAINING, TRAINING = range(2)


class MeanCurves:
    """Follows the seeds' event files, and appends the mean of their scalars to the run's `mean/`.

    Its first points replace whatever was there, so the mean holds nothing that the seeds' public
    files do not, not even a time. A seed without a point at some step counts with its latest.
    """

    def __init__(self, folder: RunFolder, seeds: Sequence[RunFolder]) -> None:
        self._folder, self._seeds = folder.mean, seeds
        self._file: Path | None = None
        self._offsets: dict[Path, float] = {}
        # The events that wait for a slower seed, by phase and step, each with its seed's index.
        self._waiting: dict[tuple[int, int], list[tuple[int, Any]]] = defaultdict(list)
        self._reached = [[-1] * len(seeds) for _ in (PRETRAINING, TRAINING)]
        self._latest: dict[str, dict[int, float]] = defaultdict(dict)
        self._meanings: dict[str, str] = {}
        self._described: set[str] = set()

    def update(self) -> None:
        """Append the steps that every seed has now reached or finished before."""
        for member, seed in enumerate(self._seeds):
            for path in sorted(seed.path.glob(PREFIX + "*")):
                self._read(member, path)
        running = [
            at for at, own in enumerate(self._seeds) if not own.read_summary().get("finished")
        ]
        ends = [min((steps[at] for at in running), default=math.inf) for steps in self._reached]
        ready = sorted(key for key in self._waiting if key[1] <= ends[key[0]])
        means = (self._mean(self._waiting.pop(key)) for key in ready)
        if events := [event for event in means if event.summary.value]:
            self._append(events)

    def _read(self, member: int, path: Path) -> None:
        if (start := self._offsets.get(path, 0)) >= path.stat().st_size:
            return
        try:
            # Checksums are slow, and what follows the first reading was written just now.
            for end, event in read_events(path, int(start), verify=not start):
                self._offsets[path] = end
                if tags := [v.tag for v in event.summary.value if v.HasField("simple_value")]:
                    phase = PRETRAINING if tags[0].startswith("pretrain/") else TRAINING
                    self._waiting[phase, event.step].append((member, event))
                    self._reached[phase][member] = max(self._reached[phase][member], event.step)
        except UserError as error:
            self._offsets[path] = math.inf
            logger.warning("%s; the seeds' mean lacks the rest of that file", error)

    def _mean(self, events: Sequence[tuple[int, Any]]) -> Any:
        """Return one step's event, with each of its tags that every seed has had by then."""
        tags, count = set(), len(self._seeds)
        for member, event in events:
            for value in filter(lambda each: each.HasField("simple_value"), event.summary.value):
                self._meanings.setdefault(value.tag, value.metadata.summary_description)
                self._latest[value.tag][member] = value.simple_value
                tags.add(value.tag)
        values = []
        for tag in sorted(tag for tag in tags if len(self._latest[tag]) == count):
            total = sum(self._latest[tag][member] for member in range(count))
            values.append(self._value(tag, total / count, self._meanings[tag]))
            if tag == "privacy/epsilon":  # The mean rests on every seed, so it costs their sum.
                summed = "privacy/epsilon_of_all_seeds"
                values.append(self._value(summed, total, describe(summed)))
        wall_time = max(event.wall_time for _, event in events)
        return Event(wall_time=wall_time, step=events[0][1].step, summary=Summary(value=values))

    def _value(self, tag: str, value: float, meaning: str) -> Any:
        metadata = None if tag in self._described else described("scalars", meaning)
        self._described.add(tag)
        return Summary.Value(tag=tag, simple_value=value, metadata=metadata)

    def _append(self, events: list[Any]) -> None:
        if self._file is None:
            self._folder.mkdir(exist_ok=True)
            old, began = list(self._folder.glob(PREFIX + "*")), events[0].wall_time
            for path in old:
                path.unlink()
            # An open TensorBoard takes up a file with a later name, and drops its points at START.
            numbers = (path.name.removeprefix(PREFIX).partition(".")[0] for path in old)
            number = max(map(int, filter(str.isdecimal, numbers)), default=-1) + 1
            self._file = self._folder / f"{PREFIX}{number:06d}.{int(began * 1e9)}"
            restart = Event(wall_time=began, session_log=SessionLog(status=SessionLog.START))
            events = [Event(wall_time=began, file_version=FILE_VERSION), restart, *events]
        with self._file.open("ab") as file:
            file.write(as_records(events))
