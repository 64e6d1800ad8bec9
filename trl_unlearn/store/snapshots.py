"""The saved states of a run's shards, one file for each shard and step."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trl_unlearn.core.state import State, load_state, save_state
from trl_unlearn.data.saved_replay import records_of_copy, rejoin

PRETRAINED = "pretrained.safetensors"


def snapshot_name(shard: int, step: int) -> str:
    return f"shard_{shard}_step_{step}.safetensors"


def stops(steps: int, every: int) -> list[int]:
    """Return the steps at which a snapshot is saved."""
    return [*range(every, steps, every), steps] if steps else []


class Snapshots:
    """A store of snapshots that writes to `folder`, and also reads the `kept` files elsewhere."""

    def __init__(self, folder: Path, kept: Iterable[Path] = ()) -> None:
        self._folder, self._kept = folder, {path.name: path for path in kept}

    def path(self, name: str) -> Path:
        return self._kept.get(name, self._folder / name)

    def __contains__(self, name: str) -> bool:
        return self.path(name).exists()

    def load(self, name: str, *, tensors: bool = True) -> State:
        return load_state(self.path(name), tensors=tensors)

    def records(self, shard: int, steps: Iterable[int], role: str) -> dict[str, Any]:
        """Return a shard's transitions from the first environment of the target, or of a source."""
        jobs = (self.load(snapshot_name(shard, step))["job"] for step in steps)
        pieces = [job[f"{role}_replay"] for job in jobs]
        return records_of_copy(rejoin(pieces, pieces[-1]["written"]))[0]

    def save(self, name: str, state: State) -> None:
        self._folder.mkdir(exist_ok=True)
        save_state(self._folder / name, state)
