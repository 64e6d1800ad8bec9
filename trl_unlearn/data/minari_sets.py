"""Reads a Minari data set as the rows of a log."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from trl_unlearn.core.codecs import ActionCodec, Codecs, DiscreteCodec, ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.masks import MASK
from trl_unlearn.core.spaces import Leaf, layout
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.opening import require_size, require_width
from trl_unlearn.data.tables import Row, column_name

logger = logging.getLogger(__name__)

PREFIX = "minari:"
Keep = Callable[[Array, ObservationCodec], Array]
# Not read: Minari's episode statistics, and names that would clash with observation columns.
NOT_COLUMNS = re.compile(
    r"id|total_steps|rewards_(sum|mean|std|max|min)|(next_)?(obs_\d+|action(_mask)?(_\d+)?)"
)
# Minari checks a file with assertions, and lets its libraries' errors through.
DAMAGE = (AssertionError, AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError)


def is_minari(source: TableSource) -> bool:
    """Return whether this is a Minari data set's id or folder, and not a folder of tables."""
    if len(source.paths) != 1 or str(source).startswith(PREFIX):
        return len(source.paths) == 1
    for data in (Path(source) / "data", Path(source)):
        with suppress(OSError), (data / "metadata.json").open("rb") as file:
            return (data / "main_data.hdf5").exists() or b'"minari_version"' in file.read(10**8)
    return False


def minari_rows(
    source: TableSource, wanted: Codecs | None, keep: Keep | None = None
) -> Iterator[Row]:
    """Yield a row for each step, with metadata, reset options and infos as extra columns.

    Observations with images are given to any `keep`, and the columns have what that returns.
    """
    path = Path(source)
    try:
        storage = _open(path)
        codecs = _codecs(path, storage)
        if wanted:
            _require_same_parts(path, codecs, wanted)
        codec, keep = codecs.observations, keep if codecs.observations.has_frames else None
        if keep:
            require_size(path, storage.total_steps * codec.size * codec.dtype.itemsize)
        else:
            require_width(path, 2 * codec.size)
            require_size(path, storage.total_steps * 2 * codec.size * np.float32().nbytes)
        numbers, count = range(storage.total_episodes), 0
        episodes = zip(
            storage.get_episodes(numbers), storage.get_episode_metadata(numbers), strict=True
        )
        for episode, metadata in episodes:
            yield from _steps(f"{path}, episode {episode['id']}", episode, metadata, codecs, keep)
            count += len(episode["rewards"])
        if count != storage.total_steps:
            raise UserError(f"{path} lists {storage.total_steps:,} steps, but {count:,} were found")
    except ImportError as error:
        raise UserError(
            f"{path} is a Minari data set, which needs `pip install 'trl_unlearn[minari]'`: {error}"
        ) from error
    except UserError:
        raise
    except DAMAGE as error:
        raise UserError(f"cannot read the Minari data set {path}: {error!r:.300}") from error


def _find(path: Path) -> Path:
    folder, remedy = path, "name a data set's folder, or a file"
    if str(path).startswith(PREFIX):
        from minari.storage.datasets_root_dir import get_dataset_path

        name = path.as_posix().removeprefix(PREFIX)
        folder, remedy = get_dataset_path(name), f"`minari download {name}` fetches it"
    for data in (folder / "data", folder):
        if (data / "metadata.json").is_file():
            return data
    raise UserError(f"there is no Minari data set in {folder}: {remedy}")


def _open(path: Path) -> Any:
    data = _find(path)
    import minari
    from minari.dataset.minari_storage import MinariStorage

    require_size(path, sum(file.stat().st_size for file in data.rglob("*")))
    metadata = MinariStorage.read_raw_metadata(data)
    if not {"observation_space", "action_space"} <= metadata.keys():
        # Minari would make the environment to find them, importing whatever the data set names.
        raise UserError(
            f"{path} does not state its spaces, and its environment is never run to find them: "
            "if you trust it, load it with Minari and save it again"
        )
    if (version := metadata["minari_version"]) not in minari.supported_dataset_versions:
        raise UserError(
            f"{path} is from Minari {version}, which Minari {minari.__version__} cannot read"
        )
    return MinariStorage.read(data)


def _codecs(path: Path, storage: Any) -> Codecs:
    observed = storage.observation_space
    if isinstance(observed, spaces.Dict):
        parts = {key: part for key, part in observed.items() if not isinstance(part, spaces.Text)}
        for key in sorted(observed.keys() - parts.keys()):
            logger.warning("%s: the observation's %r is text, and is not read", path, key)
        observed = spaces.Dict(parts)
    try:
        return Codecs.from_spaces(observed, storage.action_space)
    except UserError as error:
        # Drop the message's second half, which is advice on wrapping an environment.
        raise UserError(f"{path}: {str(error).partition(';')[0]}") from error


def _require_same_parts(path: Path, found: Codecs, wanted: Codecs) -> None:
    """Refuse spaces that differ in structure from the environment's, even if their sizes match."""
    theirs, ours = (
        [(leaf.path, leaf.shape) for leaf in each.observations.leaves] for each in (found, wanted)
    )
    is_flat = any(len(parts) == 1 and len(parts[0][1]) <= 1 for parts in (theirs, ours))
    if theirs != ours and not is_flat:
        raise UserError(
            f"{path}: an observation's keys and shapes are {theirs!r:.200}, and the "
            f"environment's are {ours!r:.200}"
        )
    given, taken = found.actions.description, wanted.actions.description
    kinds = {found.actions.is_discrete, wanted.actions.is_discrete}
    is_numbered = kinds == {True} and "Discrete" in (given["type"], taken["type"])
    if layout(given) != layout(taken) and not is_numbered:
        raise UserError(
            f"{path}: its actions are {given!r:.200}, and the environment's are {taken!r:.200}"
        )


def _steps(
    where: str,
    episode: Mapping[str, Any],
    metadata: Mapping[str, Any],
    codecs: Codecs,
    keep: Keep | None,
) -> Iterator[Row]:
    count = len(episode["rewards"])
    parts = [_part(episode["observations"], leaf) for leaf in codecs.observations.leaves]
    seen = np.concatenate(parts, 1)
    columns = _further_columns(episode["infos"] or {}, metadata, count) | {
        "episode": [int(episode["id"])] * count,
        **_action_columns(episode["actions"], codecs.actions, count),
        "reward": np.ravel(episode["rewards"]).tolist(),
        "terminated": np.ravel(episode["terminations"]).tolist(),
        "truncated": np.ravel(episode["truncations"]).tolist(),
    }
    if len(seen) != count + 1:
        raise UserError(f"{where}: {count} steps need {count + 1} observations, not {len(seen)}")
    columns |= _mask_columns(where, seen, episode["infos"] or {}, codecs.observations)
    names, seen = [*columns], keep(seen, codecs.observations) if keep else seen
    names += [f"{prefix}_{at}" for prefix in ("obs", "next_obs") for at in range(seen.shape[1])]
    for step, cells in enumerate(zip(*columns.values(), strict=True)):
        values = (*cells, *seen[step : step + 2].ravel().tolist())
        yield Row(f"{where}, step {step}", dict(zip(names, values, strict=True)))


def _action_columns(actions: Any, codec: ActionCodec, count: int) -> dict[str, list[Any]]:
    if isinstance(codec, DiscreteCodec):
        return {
            "action": [codec.encode(_at(actions, step)) + codec.lowest for step in range(count)]
        }
    entries = np.reshape(actions, (count, *codec.shape)).T
    return {f"action_{at}": column.tolist() for at, column in enumerate(entries)}


def _mask_columns(
    where: str, seen: Array, infos: Mapping[str, Any], codec: ObservationCodec
) -> dict[str, list[Any]]:
    """Return the columns of any action masks in an episode's observations, or else its infos."""
    if inside := codec.mask_inside():
        masks = seen[:, codec.with_mask(inside).mask]
    elif MASK not in infos:
        return {}
    elif len(masks := np.asarray(infos[MASK])) != len(seen):
        raise UserError(f"{where}: {len(seen)} observations have {len(masks)} action masks")
    return {
        f"{prefix}_{action}": column.tolist()
        for prefix, rows in ((MASK, masks[:-1]), (f"next_{MASK}", masks[1:]))
        for action, column in enumerate(rows.reshape(len(rows), -1).T)
    }


def _part(observations: Any, leaf: Leaf) -> Array:
    for key in leaf.path:
        observations = observations[key]
    return np.reshape(observations, (len(observations), leaf.size))


def _at(values: Any, step: int) -> Any:
    if isinstance(values, dict):
        return {key: _at(part, step) for key, part in values.items()}
    return tuple(_at(part, step) for part in values) if isinstance(values, tuple) else values[step]


def _further_columns(
    infos: Mapping[str, Any], metadata: Mapping[str, Any], count: int
) -> dict[str, list[Any]]:
    columns = {}
    for name, value in {**infos, **(metadata.get("options") or {}), **metadata}.items():
        if isinstance(value, Mapping) or NOT_COLUMNS.fullmatch(column := column_name(name)):
            continue
        if (cells := np.ravel(value)).size == 1:
            columns[column] = cells.tolist() * count
        elif cells.size in (count, count + 1):  # The reset has an info too.
            columns[column] = cells[cells.size - count :].tolist()
    return columns
