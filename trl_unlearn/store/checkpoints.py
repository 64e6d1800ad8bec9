"""Saves and loads a checkpoint, with each of its `Sealed` states in a file of its own."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from trl_unlearn.core.files import flush_folder
from trl_unlearn.core.state import Sealed, State, load_state, save_state
from trl_unlearn.store.run_folder import RunFolder

# In a checkpoint's file, the keys of a `Sealed` stand under this in place of its states.
APART = "sealed_apart"


def _file(folder: RunFolder, keys: tuple[str, ...]) -> Path:
    return folder.blocks / quote(f"{'.'.join(keys)}.safetensors", safe="")


@dataclass(frozen=True)
class _OnDisk(Mapping[str, State]):
    """Loads a state each time that it is asked for, so that only one is mapped at once."""

    files: Mapping[str, Path]

    def __getitem__(self, key: str) -> State:
        return load_state(self.files[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def _attached(branch: State, folder: RunFolder, keys: tuple[str, ...]) -> Iterator[Path]:
    """Put back each sealed part below `branch`, and yield its files."""
    for key, value in branch.items():
        if isinstance(value, dict) and value.keys() == {APART}:
            files = {each: _file(folder, (*keys, key, each)) for each in value[APART]}
            branch[key] = _OnDisk(files)
            yield from files.values()
        elif isinstance(value, dict):
            yield from _attached(value, folder, (*keys, key))


def load_checkpoint(folder: RunFolder) -> State:
    checkpoint = load_state(folder.checkpoint)
    set(_attached(checkpoint["job"], folder, ()))
    return checkpoint


def sealed_files(folder: RunFolder, checkpoint: State) -> set[Path]:
    """Return the files that a checkpoint, as `load_state` gave it, depends on."""
    return set(_attached(checkpoint["job"], folder, ()))


def save_checkpoint(folder: RunFolder, checkpoint: State, written: Collection[Path]) -> set[Path]:
    """Save it, and return the files that it depends on. Those that are `written` stay as they are.

    Any other file is from steps that a crash lost, which may have gone another way.
    """
    parts: dict[Path, State] = {}

    def detached(branch: State, keys: tuple[str, ...]) -> State:
        if isinstance(branch, Sealed):
            parts.update({_file(folder, (*keys, key)): part for key, part in branch.items()})
            return {APART: list(branch)}
        return {
            key: detached(value, (*keys, key)) if isinstance(value, dict) else value
            for key, value in branch.items()
        }

    rest = checkpoint | {"job": detached(checkpoint["job"], ())}
    if new := [file for file in parts if file not in written]:
        folder.blocks.mkdir(exist_ok=True)
        for file in new:
            save_state(file, parts[file])
        flush_folder(folder.blocks)
    save_state(folder.checkpoint, rest)
    if dropped := set(folder.blocks.glob("*.safetensors")) - parts.keys():
        flush_folder(folder.private)  # The old checkpoint must not outlast its files.
        for file in dropped:
            file.unlink()
    return set(parts)
