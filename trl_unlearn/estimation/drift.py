"""Measures what fitted Q loses by moving each state to the logged rows that match it.

Each move is small, but all lean towards where the log has been. So a policy that slowly leaves the
log, as a cart that creeps to the end of its track, seems to stay in it. Here episodes are pieced
together from the same matches, but keep the difference between their state and the matched row's.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trl_unlearn.core.codecs import ObservationCodec
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.seeding import generator
from trl_unlearn.data.replay import some_of
from trl_unlearn.estimation.episodes import Episodes
from trl_unlearn.estimation.space import LogSpace

# A feature remembers its past if its correlation with its next value is above this.
LEAST_MEMORY = 0.7
ROWS_READ = 20_000
# A state has no support past the logged range of a feature, and this share of it.
BEYOND = 0.02
# The share of the rows that must lie as near to an end, for that to be a wall.
CROWDED = 0.025
# Episodes are played for about this many steps in all.
STEPS, LEAST_EPISODES, MOST_EPISODES = 50_000, 100, 2_000


class Replayed(NamedTuple):
    """Each episode's return, and the share of all steps that come after a loss of support."""

    returns: Array
    lacking: float


def remembering(episodes: Episodes, codec: ObservationCodec) -> Array:
    """Mark the entries of a row that are amounts or counts, and that change gradually."""
    rows = np.flatnonzero(~episodes.steps["terminated"])
    rows = rows[some_of(len(rows), ROWS_READ)]
    found = np.zeros(codec.width, bool)
    for at in np.flatnonzero(~codec.is_category) if len(rows) > 2 else ():
        now, then = (episodes.steps[name][rows, at] for name in ("observation", "next_observation"))
        is_known = ~np.isnan(now + then)
        now, then = now[is_known].astype(float), then[is_known].astype(float)
        if len(np.unique(now)) > 2 and now.std() * then.std() > 0 and (now != then).any():
            found[at] = np.corrcoef(now, then)[0, 1] > LEAST_MEMORY
    return found


def _reward_slopes(episodes: Episodes, carried: Array) -> Array:
    """Return the rewards' least-squares slope in each carried entry."""
    rows, slopes = some_of(len(episodes), ROWS_READ), np.zeros(len(carried))
    seen = episodes.steps["observation"][rows][:, carried].astype(float)
    spread = np.nanstd(seen, 0) + np.finfo(float).tiny
    scores = np.nan_to_num((seen - np.nanmean(seen, 0)) / spread)
    slopes[carried] = np.linalg.lstsq(scores, episodes.reward[rows], rcond=0.05)[0] / spread
    return slopes


def _limits(values: Array) -> tuple[Array, Array]:
    """Return each column's walls, and the limits of its support, both `[2, columns]`.

    An end of the range at which rows crowd, as at a top speed, is a wall. Others are infinite.
    """
    ends = np.array([np.nanmin(values, 0), np.nanmax(values, 0)])
    margin, outwards = BEYOND * (ends[1] - ends[0]), np.array([[-1], [1]])
    is_wall = np.array([(abs(values - end) <= margin).mean(0) > CROWDED for end in ends])
    return np.where(is_wall, ends, outwards * np.inf), ends + outwards * margin


def replay(
    episodes: Episodes,
    space: LogSpace,
    act: Callable[[Array, int], Array],
    carried: Array,
    length: float,
) -> Replayed:
    """Play episodes of about `length` steps, in which the `carried` entries keep their offsets."""
    rng, steps = generator(0, "replay"), episodes.steps
    count = int(np.clip(STEPS / length, LEAST_EPISODES, MOST_EPISODES))
    starts = episodes.first[np.arange(count) * len(episodes.first) // count]
    seen, live, returns = steps["observation"][starts], np.arange(count), np.zeros(count)
    taken, blind, is_lost = 0, 0, np.zeros(count, bool)
    slopes = _reward_slopes(episodes, carried)
    walls, (low, high) = _limits(episodes.observations[:, carried].astype(float))
    for time, goes_on in enumerate(episodes.horizon):
        rows, distance = space.draw_rows(seen, act(seen, time), time, rng)
        offset = np.nan_to_num(seen - steps["observation"][rows].astype(float)) * carried
        returns[live] += np.where(np.isfinite(distance), episodes.reward[rows] + offset @ slopes, 0)
        is_beyond = ((seen[:, carried] < low) | (seen[:, carried] > high)).any(1)
        is_lost[live] |= space.is_far(distance) | is_beyond
        taken, blind = taken + len(live), blind + int(is_lost[live].sum())
        following = episodes.next_decision[rows]
        stays = (following >= 0) & np.isfinite(distance) & (rng.random(len(live)) < goes_on)
        seen, live = (
            (episodes.observations[following] + offset)[stays].astype(seen.dtype),
            live[stays],
        )
        seen[:, carried] = seen[:, carried].clip(*walls)
        if not len(live):
            break
    return Replayed(returns, blind / taken)
