"""Reads a table of logged steps, an NPZ file of images, or a Minari data set."""

import logging
import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trl_unlearn.core.codecs import MAX_ACTIONS, Codecs, ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import IS_FIRST, Log
from trl_unlearn.core.log_keys import LogKeys
from trl_unlearn.core.people import NOBODY, UserFilter, parse_user
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.action_columns import action_columns, checked_actions, seem_continuous
from trl_unlearn.data.arrays import is_npz
from trl_unlearn.data.log_columns import USUAL, candidates, find_columns, header_names, how_to_name
from trl_unlearn.data.log_owners import LogOwners
from trl_unlearn.data.mask_columns import (
    log_mask_columns,
    read_masks,
    warn_of_other_masks,
    with_masks,
)
from trl_unlearn.data.minari_sets import is_minari, minari_rows
from trl_unlearn.data.named_log import NamedLog
from trl_unlearn.data.named_reader import Expected, NamedReader
from trl_unlearn.data.npz_logs import npz_rows
from trl_unlearn.data.numbers import as_number
from trl_unlearn.data.pictures import Pictures, in_digits
from trl_unlearn.data.placeholders import Measured, Place, PlaceholderCheck, Places
from trl_unlearn.data.steps import (
    Numbers,
    encode,
    is_blank,
    numbered,
    open_rows,
    parse_flag,
    require_action,
    without_late_columns,
)
from trl_unlearn.data.tables import Row, column_name

logger = logging.getLogger(__name__)

OPTIONAL = "episode", "truncated", "propensity"
# An observation that was written twice may differ by this much.
ROUNDING = 1e-3


def read_log(
    path: TableSource,
    *,
    user_column: str | None,
    needs_users: bool = False,
    user_filter: UserFilter,
    codecs: Codecs | None,
    actions: int | None = None,
    keys: LogKeys = LogKeys(),  # noqa: B008
    like: Log | Expected | None = None,
    lost_rewards: Sequence[float] | None = None,
    check: PlaceholderCheck | None = None,
) -> Log:
    """Read the rows of the users who pass the filter, as transitions or as a `NamedLog`.

    An added batch, or a source, is read `like` the run's log, or as a model's columns are expected.
    Ids that seem to be in another column are refused, unless `user_column` is None. A step whose
    reward is in `lost_rewards` is left out, but its user is still listed.
    """
    user_column, needed = user_column and column_name(user_column), ("action", "reward")
    pictures, spaces = Pictures(), codecs
    table = _rows_with_pictures(path, codecs, keys, user_column, pictures)
    first, rows = open_rows(
        path, header_names(keys, user_column), how_to_name(keys, needed), codecs, table=table
    )
    if pictures.codec:
        if isinstance(like, NamedLog | Expected):
            raise UserError(f"{path} holds images, and the run learns from named columns")
        codecs = codecs and in_digits(codecs)
    owners = LogOwners(path, first, keys.section, user_column, user_filter)
    if actions or isinstance(like, NamedLog):
        keys = replace(keys, is_continuous=isinstance(like, NamedLog) and bool(like.entries))
    entries = action_columns(path, first, keys, codecs)
    whole = ["obs_0", *(entries or ["action"]), "reward", "next_obs_0", "terminated"]
    if pictures.codec or _is_numbered(first, whole, keys, codecs, like):
        if lacking := [name for name in whole if name not in first.cells]:
            raise UserError(f"{path} needs the columns of the run's log, and lacks {lacking[0]}")
        rows = without_late_columns(path, first, rows, (*OPTIONAL, user_column))
        rows = owners.checked(rows, needs_users)
        how = entries, lost_rewards, check, keys, not pictures.codec
        steps = _read_numbered(path, first, rows, owners, codecs, actions, *how)
        return pictures.put_back(steps, path, spaces) if pictures.codec else steps

    expected = like if isinstance(like, Expected) else Expected.of(codecs, actions, like)
    features = None if expected.kinds is None else list(expected.kinds)
    columns = find_columns(path, first, keys, needed, user_column, features, entries)
    unfound = (
        name for role in USUAL if role not in columns.roles for name in candidates(keys, role)
    )
    optional = [user_column, *unfound, *(f"next_{name}" for name in columns.features)]
    rows = without_late_columns(path, first, rows, optional)
    reader = NamedReader(path, first, keys, columns, expected)
    log = reader.read(owners.checked(rows, needs_users), owners)
    if check and like is None:
        reader.require_plain_actions(log)
    if codecs:
        warn_of_other_masks(path, bool(log.mask_size), codecs.observations)
    log, _ = reader.in_order(reader.without_lost_rewards(log, lost_rewards, check))
    if check and not (like and keys.section == "data"):
        logger.warning("%s", reader.describe(log))
    return log


def _rows_with_pictures(
    path: TableSource,
    codecs: Codecs | None,
    keys: LogKeys,
    user_column: str | None,
    pictures: Pictures,
) -> Iterator[Row] | None:
    """Return the rows of a kind of file that can hold images, which go to `pictures`."""

    def keep(seen: Array, stated: ObservationCodec) -> Array:
        pictures.codec = codecs.observations if codecs else stated
        return pictures.numbered(encode(path, seen, pictures.codec, "obs"))

    is_by_names = keys.names_columns or keys.history > 1
    if is_minari(path):
        return None if is_by_names else minari_rows(path, codecs, keep)
    if not is_npz(path):
        return None
    if is_by_names:
        raise UserError(
            f"{path} is read by its arrays' usual names, one image a row: unset {keys.section}."
            "columns, history, ignore, categories and last_row"
        )
    return npz_rows(path, codecs, pictures, user_column)


def _is_numbered(
    first: Row,
    whole: Sequence[str],
    keys: LogKeys,
    codecs: Codecs | None,
    like: Log | Expected | None,
) -> bool:
    """Return whether a file has the columns of `whole` transitions, and needs no schema."""
    is_source = keys.section != "data"
    if like is not None and not is_source:
        return not isinstance(like, NamedLog | Expected)
    if not (is_source and codecs) and (keys.history > 1 or isinstance(like, NamedLog)):
        return False
    is_whole = first.cells.keys() >= set(whole) and as_number(first.cells[whole[1]]) is not None
    return is_whole and not keys.names_columns


def _read_numbered(
    path: TableSource,
    first: Row,
    rows: Iterator[Row],
    owners: LogOwners,
    codecs: Codecs | None,
    actions: int | None,
    entries: Sequence[str],
    lost_rewards: Sequence[float] | None,
    check: PlaceholderCheck | None,
    keys: LogKeys,
    are_measured: bool,
) -> Log:
    """Read whole transitions, whose observations are in `obs_0`... and `next_obs_0`...

    A continuous action has its `entries` in those columns. Unless the observations `are_measured`,
    none can be a placeholder.
    """
    seen, reached = numbered(path, first, "obs"), numbered(path, first, "next_obs")
    if len(seen) != len(reached):
        raise UserError(f"{path} has {len(seen)} obs columns and {len(reached)} next_obs columns")
    masks, flags = [] if entries else log_mask_columns(path, first, codecs, actions), array("b")
    lowest, count = 0, actions or len(masks) // 2 or MAX_ACTIONS
    if codecs and not entries:
        lowest, count = codecs.actions.lowest, codecs.actions.count
    has_episodes = "episode" in first.cells

    columns = [*seen, *reached, *(entries or ["action"]), "reward"]
    codec = codecs.observations if codecs else None
    is_wide = codecs and codecs.actions.dtype == np.float64
    numbers = Numbers(columns, None if is_wide else codec, path.format)
    marks, places = array("i"), Places(path)
    rewards = array("d")  # Float32 would round 99999999.
    ends, propensities = array("b"), array("d")
    # Only all of the column can show whether an action that is no code is a mistake.
    may_be_continuous, mistake = not (codecs or actions or masks), None
    episodes: dict[tuple[int, str], int] = {}
    for row in rows:
        terminated = row.read("terminated", parse_flag)
        truncated = "truncated" in first.cells and row.read("truncated", parse_flag)
        episode = row.read("episode", parse_user) if has_episodes else ""
        if (place := owners.place(row, episode, terminated or truncated)) is None:
            continue
        has_no_next = is_blank(row.cells.get(reached[0])) and all(
            is_blank(row.cells.get(name)) for name in reached
        )
        *_, action, reward = numbers.add(_staying(row, seen, masks) if has_no_next else row)
        rewards.append(reward)
        places.add(row)
        if "propensity" in first.cells:
            propensities.append(row.read("propensity", _parse_propensity))
        if not entries and not mistake:
            try:
                require_action(row, action, lowest, count)
            except UserError as error:
                if not may_be_continuous:
                    raise
                mistake = error
        if masks:
            flags.extend(read_masks(_staying(row, seen, masks) if has_no_next else row, masks))
        number = episodes.setdefault((place, episode), len(episodes))
        marks.extend((place, number))
        ends.extend((terminated, truncated, has_no_next))
    table, users = numbers.table(), owners.users
    if mistake and not seem_continuous(table[:, -2]):
        raise UserError(f"{mistake}, or as amounts, data.continuous=true") from None
    known = {*columns, *masks, "terminated", *OPTIONAL}
    owners.finish([name for name in first.cells if name not in known])

    marked = np.asarray(marks).reshape(-1, 2)
    if check:
        is_in = np.array([owners.has_no_owner or check.user_filter(each) for each in users])
        counted = np.flatnonzero(is_in[marked[:, 0]])
        cells, where = table if len(counted) == len(table) else table[counted], places.of(counted)
        measured = {
            columns[start + at]: Measured(cells[:, start + at], key, (at,))
            for start, key in ((0, "observation"), (len(seen), "next_observation"))
            for at in _measurements(codec, len(seen))
            if are_measured
        }
        check.name_observations(path, measured, where)
        check.settle_rewards(path, np.asarray(rewards)[counted], where, lost_rewards)
        del counted, cells, where, measured
    # People's steps may alternate in the file. Each episode keeps its own order.
    order = np.argsort(marked[:, 1], kind="stable")
    rows_in_order = order if (np.diff(marked[:, 1]) < 0).any() else slice(None)  # No copy.
    before, after = (table[rows_in_order, at : at + len(seen)] for at in (0, len(seen)))
    if entries:
        values = table[:, 2 * len(seen) : -1]
        taken = checked_actions(values, entries, codecs, lambda at: f"{path}, {places[at]}")[order]
        del values
    elif mistake:  # It stays one column, which a deletion may show to be codes after all.
        taken = table[order, -2].astype(np.float32)
    else:
        taken = table[order, -2].astype(np.int64) - lowest
    paid = table[order, -1].astype(np.float32)
    del table  # So that it does not stay beside its copies.
    if codec:
        before, after = encode(path, before, codec, "obs"), encode(path, after, codec, "next_obs")
    allowed = np.split(np.asarray(flags).reshape(len(order), len(masks))[order], 2, 1)
    before, after = with_masks(before, allowed[0], codec), with_masks(after, allowed[1], codec)
    owner, episode_of = marked[order].T
    terminal, cut, is_blank_next = np.asarray(ends).reshape(-1, 3)[order].T
    steps = {
        "observation": before,
        "action": taken,
        "reward": paid,
        "next_observation": after,
        "terminated": terminal.astype(bool),
        "truncated": cut.astype(bool),
        "user": owner.astype(np.int64),
    }
    if owners.has_no_owner:
        users, steps["user"] = [], np.full(len(owner), NOBODY, np.int64)
    steps["episode"] = unbroken(episode_of, steps)
    begins = np.append(True, (np.diff(episode_of) != 0) | (terminal | cut)[:-1].astype(bool))
    if not first.cells.keys() & {"episode", "truncated"}:
        begins |= _jumps(path, steps, begins, places.of(order) if keys.is_estimated else None)
    steps[IS_FIRST] = begins
    if not np.isnan(propensities).all():
        steps["propensity"] = np.asarray(propensities)[order]
        if not (entries or mistake) and (is_wrong := steps["propensity"] > 1).any():
            line = places.of(order)(int(is_wrong.argmax()))
            raise UserError(f"{path}, {line}, column 'propensity': it should be at most 1")
    is_last = np.append(np.diff(episode_of) != 0, True) | steps["truncated"]
    is_open = is_blank_next > terminal
    if keys.is_estimated:  # An estimate needs their last rewards, and no next observation.
        is_open &= ~(is_last & np.array([*map(keys.is_estimated, users)])[owner])
    is_open = _open_ends(path, is_open, is_last, places.of(order))
    if (is_lost := np.isin(rewards, lost_rewards or [])[order] | is_open).all():
        raise UserError(f"{path} has no steps but those whose reward is lost, or that lead nowhere")
    steps = _without_steps(steps, is_lost) if is_lost.any() else steps
    return Log(users, steps, owners.has_users, before.shape[1] - len(seen))


def _jumps(
    path: TableSource, steps: dict[str, Array], begins: Array, places: Place | None
) -> Array:
    """Mark the rows that start far from where the last ended, as after an unmarked time limit."""
    rows = np.flatnonzero((np.diff(steps["episode"], prepend=0) != 0) & ~begins)
    now, reached = steps["observation"][rows], steps["next_observation"][rows - 1]
    jumps = np.zeros(len(begins), bool)
    jumps[rows] = ~np.isclose(now, reached, ROUNDING, ROUNDING).all(1)
    if places and jumps.any():
        logger.warning(
            "%s: rows that do not start where the last one ended count as new episodes: %s, first "
            "in %s. If they are not, the returns are wrong: add a column `episode`",
            path,
            f"{jumps.sum():,}",
            places(int(jumps.argmax())),
        )
    return jumps


def _parse_propensity(cell: Any) -> float:
    if is_blank(cell):
        return math.nan
    if (value := as_number(cell)) is None or not 0 < value < math.inf:
        raise ValueError(f"a propensity should be a number above 0, not {cell!r:.40}")
    return value


def _staying(row: Row, seen: list[str], masks: list[str]) -> Row:
    """Return a last row with its own observation and mask in place of the blank next ones."""
    own = [*seen, *masks[: len(masks) // 2]]
    return replace(row, cells=row.cells | {f"next_{name}": row.cells.get(name) for name in own})


def _open_ends(path: TableSource, is_open: Array, is_last: Array, places: Place) -> Array:
    """Check the rows that have neither a next observation nor an end. They are no steps."""
    if (is_wrong := is_open & ~is_last).any():
        raise UserError(
            f"{path}, {places(int(is_wrong.argmax()))}, column 'next_obs_0': only an episode's "
            "last row may leave it blank"
        )
    if is_open.any():
        logger.warning(
            "%s: last rows that are not terminated and have no next observation are not learned "
            "from: %s, first in %s",
            path,
            f"{is_open.sum():,}",
            places(int(is_open.argmax())),
        )
    return is_open


def _measurements(codec: ObservationCodec | None, size: int) -> list[int]:
    """Return the places in an observation that hold neither a category nor a byte."""
    if codec is None:
        return list(range(size))
    kinds = [leaf.counts is None and not leaf.is_bytes for leaf in codec.leaves]
    return list(np.flatnonzero(np.repeat(kinds, [leaf.size for leaf in codec.leaves])))


def _without_steps(steps: dict[str, Array], is_dropped: Array) -> dict[str, Array]:
    """Drop some steps, and end the segment at each, so that no n-step return spans the gap."""
    segments = (steps["episode"] + is_dropped.cumsum())[~is_dropped]
    kept = {name: column[~is_dropped] for name, column in steps.items()}
    kept[IS_FIRST] = np.diff(steps[IS_FIRST].cumsum()[~is_dropped], prepend=0) != 0
    return kept | {"episode": np.unique(segments, return_inverse=True)[1]}


def unbroken(episode: Array, steps: dict[str, Array]) -> Array:
    """Number the contiguous segments that an n-step return may span. A missing row ends one."""
    breaks = (episode[1:] != episode[:-1]) | (steps["terminated"] | steps["truncated"])[:-1]
    breaks |= (steps["observation"][1:] != steps["next_observation"][:-1]).any(1)
    return np.concatenate([[0], breaks.cumsum()])
