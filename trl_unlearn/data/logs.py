"""Reads a table of logged steps, or a Minari data set."""

import logging
from array import array
from collections.abc import Sequence

import numpy as np

from trl_unlearn.core.codecs import MAX_ACTIONS, Codecs, ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import Log
from trl_unlearn.core.masks import MASK, NONE_LEGAL
from trl_unlearn.core.people import NOBODY, UserFilter, parse_user
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.id_columns import no_such_column, with_no_hidden_ids
from trl_unlearn.data.ids import check_ids, require_none_passed_over
from trl_unlearn.data.mask_columns import log_mask_columns, mask_columns, read_masks, with_masks
from trl_unlearn.data.placeholders import PlaceholderCheck
from trl_unlearn.data.steps import Numbers, encode, numbered, open_rows, parse_flag, require_action
from trl_unlearn.data.tables import column_name

NEEDED = ("obs_0", "action", "reward", "next_obs_0", "terminated")

logger = logging.getLogger(__name__)


def read_observations(path: TableSource, codecs: Codecs) -> tuple[Array, Array | None]:
    """Return the encoded observations to act on, and any action masks in columns of their own."""
    first, rows = open_rows(path, ["obs_0"], (), None)
    codec, actions = codecs.observations, codecs.actions
    numbers = Numbers(numbered(path, first, "obs"), codec)
    masks, flags = mask_columns(path, first, actions.count) if actions.is_discrete else [], []
    if codec.appends_mask and not masks:
        raise UserError(
            f"the agent was trained with action masks, so {path} needs the columns {MASK}_0 to "
            f"{MASK}_{codec.mask_size - 1}"
        )
    for row in rows:
        read = numbers.add(row)
        flags.append(read_masks(row, masks))
        inside = read[codec.mask] if codec.mask and not codec.appends_mask else []
        given = [each for each in (flags[-1], inside) if each]
        if given and not any(map(all, zip(*given, strict=False))):
            raise UserError(f"{row.where}: {NONE_LEGAL}")
    seen = encode(path, numbers.table(), codec, "obs")
    return seen, np.array(flags) if masks else None


def read_log(
    path: TableSource,
    *,
    user_column: str | None,
    needs_users: bool = False,
    user_filter: UserFilter,
    codecs: Codecs | None,
    actions: int | None = None,
    source_key: str | None = None,
    lost_rewards: Sequence[float] | None = None,
    check: PlaceholderCheck | None = None,
) -> Log:
    """Read the transitions of the users who pass the filter.

    Without the user column, each episode counts as a user, named by `episode` or numbered from 0. A
    transfer source's (`source_key`) belong to no one, since the numbers would clash with the
    target's. Ids that seem to be in another column are refused, unless `user_column` is None.
    A step whose reward is in `lost_rewards` is left out, but its user is still listed.
    """
    user_column = user_column and column_name(user_column)
    key = f"{source_key or 'data'}.user_column"
    optional = ("episode", "truncated", *([] if user_column is None else [user_column]))
    first, rows = open_rows(path, NEEDED, optional, codecs)
    if needs_users and user_column not in first.cells:
        raise no_such_column(path, user_column, key, first.cells)
    rows = with_no_hidden_ids(path, rows, user_column, key)
    seen, reached = numbered(path, first, "obs"), numbered(path, first, "next_obs")
    if len(seen) != len(reached):
        raise UserError(f"{path} has {len(seen)} obs columns and {len(reached)} next_obs columns")
    lowest = codecs.actions.lowest if codecs else 0
    masks, flags = log_mask_columns(path, first, codecs, actions), array("b")
    count = codecs.actions.count if codecs else actions or len(masks) // 2 or MAX_ACTIONS
    has_users, has_episodes = user_column in first.cells, "episode" in first.cells
    has_no_owner = source_key is not None and not has_users

    columns, codec = [*seen, *reached, "action", "reward"], codecs.observations if codecs else None
    numbers, marks, ended = Numbers(columns, codec), array("q"), 0
    rewards, lines = array("d"), list[str]()  # Float32 would round 99999999.
    places: dict[str, int | None] = {}
    users: list[str] = []
    episodes: dict[tuple[int, str], int] = {}
    for row in rows:
        terminated = row.read("terminated", parse_flag)
        truncated = "truncated" in first.cells and row.read("truncated", parse_flag)
        episode = row.read("episode", parse_user) if has_episodes else ""
        user = row.read(str(user_column), parse_user) if has_users else episode or str(ended)
        ended += terminated or truncated
        if user not in places:
            places[user] = len(users) if has_no_owner or user_filter(user) else None
            users += [user] * (places[user] is not None)
        if (place := places[user]) is None:
            continue
        *_, action, reward = numbers.add(row)
        rewards.append(reward)
        if check:
            lines.append(row.where.removeprefix(f"{path}, "))
        require_action(row, action, lowest, count)
        if masks:
            flags.extend(read_masks(row, masks))
        number = episodes.setdefault((place, episode), len(episodes))
        marks.extend((place, number, terminated, truncated))
    table = numbers.table()
    if not users:
        raise UserError(f"{path} has no rows but those of excluded people")
    if not has_no_owner:
        check_ids(path, places)
        require_none_passed_over(path, places, user_filter)
    if not has_users and user_column is not None:
        known = {*columns, *masks, *optional, "terminated"}
        unread = [name for name in first.cells if name not in known]
        outcome = (
            "its rows are no one's, and cannot be excluded or forgotten"
            if has_no_owner
            else "each episode is a person, whom `forget --by-row` takes by its number"
        )
        advice = f"; if one of {unread!r:.200} says who, set {key}" if unread else ""
        logger.warning("%s has no column %r, so %s%s", path, user_column, outcome, advice)

    marked = np.asarray(marks).reshape(-1, 4)
    # People's steps may alternate in the file. Each episode keeps its own order.
    order = np.argsort(marked[:, 1], kind="stable")
    before, after = (table[order, at : at + len(seen)] for at in (0, len(seen)))
    if codec:
        before, after = encode(path, before, codec, "obs"), encode(path, after, codec, "next_obs")
    if check:
        counted = np.array([has_no_owner or check.user_filter(each) for each in users])[
            marked[:, 0]
        ]
        where, entries = np.array(lines, object)[counted], _measurements(codec, len(seen))
        cells = table if counted.all() else table[counted]
        numeric = [*entries, *(at + len(seen) for at in entries)]
        check.name_observations(path, {columns[at]: cells[:, at] for at in numeric}, where)
        check.settle_rewards(path, np.asarray(rewards)[counted], where, lost_rewards)
    allowed = np.split(np.asarray(flags).reshape(len(table), len(masks))[order], 2, 1)
    before, after = with_masks(before, allowed[0], codec), with_masks(after, allowed[1], codec)
    owner, episode_of, terminal, cut = marked[order].T
    steps = {
        "observation": before,
        "action": table[order, -2].astype(np.int64) - lowest,
        "reward": table[order, -1].astype(np.float32),
        "next_observation": after,
        "terminated": terminal.astype(bool),
        "truncated": cut.astype(bool),
        "user": owner.copy(),
    }
    if has_no_owner:
        users, steps["user"] = [], np.full_like(owner, NOBODY)
    steps["episode"] = unbroken(episode_of, steps)
    if (is_lost := np.isin(rewards, lost_rewards or [])[order]).all():
        raise UserError(f"{path} has no steps but those whose reward is lost")
    steps = _without_steps(steps, is_lost) if is_lost.any() else steps
    return Log(users, steps, has_users, before.shape[1] - len(seen))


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
    return kept | {"episode": np.unique(segments, return_inverse=True)[1]}


def unbroken(episode: Array, steps: dict[str, Array]) -> Array:
    """Number the contiguous segments that an n-step return may span. A missing row ends one."""
    breaks = (episode[1:] != episode[:-1]) | (steps["terminated"] | steps["truncated"])[:-1]
    breaks |= (steps["observation"][1:] != steps["next_observation"][:-1]).any(1)
    return np.concatenate([[0], breaks.cumsum()])
