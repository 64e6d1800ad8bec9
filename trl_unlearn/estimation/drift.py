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
# Episodes are played for about this many steps in all.
STEPS, LEAST_EPISODES, MOST_EPISODES = 50_000, 100, 2_000


class Replayed(NamedTuple):
    """Each episode's return, and the share of all steps that come after a loss of support."""

    returns: Array
    lacking: float


def remembering(episodes: Episodes, codec: ObservationCodec) -> Array:
    """Mark the entries of a row that are amounts, and that change gradually."""
    rows = np.flatnonzero(~episodes.steps["terminated"])
    rows = rows[some_of(len(rows), ROWS_READ)]
    found = np.zeros(codec.width, bool)
    for at in range(codec.size if len(rows) > 2 else 0):
        now, then = (episodes.steps[name][rows, at] for name in ("observation", "next_observation"))
        is_known = ~np.isnan(now + then)
        now, then = now[is_known].astype(float), then[is_known].astype(float)
        if (now % 1).any() and now.std() * then.std() > 0 and (now != then).any():
            found[at] = np.corrcoef(now, then)[0, 1] > LEAST_MEMORY
    return found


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
    for time, goes_on in enumerate(episodes.horizon):
        rows, distance = space.draw_rows(seen, act(seen, time), time, rng)
        returns[live] += np.where(np.isfinite(distance), episodes.reward[rows], 0)
        is_lost[live] |= space.is_far(distance)
        taken, blind = taken + len(live), blind + int(is_lost[live].sum())
        offset = np.nan_to_num(seen - steps["observation"][rows]) * carried
        following = episodes.next_decision[rows]
        stays = (following >= 0) & np.isfinite(distance) & (rng.random(len(live)) < goes_on)
        seen, live = (episodes.observations[following] + offset)[stays], live[stays]
        if not len(live):
            break
    return Replayed(returns, blind / taken)
