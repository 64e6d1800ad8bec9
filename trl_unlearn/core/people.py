"""Who an episode belongs to, and how its environment is reset."""

from dataclasses import dataclass

from trl_unlearn.core.seeding import derive_seed

NOBODY = -1


@dataclass(frozen=True)
class Visit:
    """One episode. `user` is the person's place in the roster, which their records carry."""

    user: int
    user_id: str | None
    reset_seed: int


def roster_visit(seed: int, episode: int) -> Visit:
    """The roster "0", "1", ..., with one episode each.

    The reset seed comes from the id and the number of that person's earlier visits, not from
    the place in the queue, so that leaving someone out does not change the others' episodes.
    """
    user_id, earlier_visits = str(episode), 0
    return Visit(episode, user_id, derive_seed(seed, "visit", user_id, earlier_visits))


def source_visit(seed: int, lane: int, episode: int) -> Visit:
    """An episode in a simulator, which holds no one's data."""
    return Visit(NOBODY, None, derive_seed(seed, "source", lane, episode))
