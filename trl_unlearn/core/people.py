"""User ids: parsing them, filtering out forgotten users, and assigning users to episodes."""

import hashlib
import itertools
import re
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.seeding import derive_seed
from trl_unlearn.core.spellings import WHOLE_FLOAT, likeness, usual_spellings

NOBODY = -1

# Takes a user id, and returns whether that user's data may be used.
UserFilter = Callable[[str], bool]


def parse_user(value: Any) -> str:
    """Return a user id as text, so that 007 is not 7. A table library's 7.0 becomes 7."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"an id should be a text or a whole number, not {value!r:.40}")
    if not (user := str(value).strip()):
        raise ValueError("the id is empty")
    return user


def require_one_spelling(source: object, users: Collection[str]) -> None:
    """Refuse ids such as 7 beside 7.0, since forgetting one would leave the other's rows."""
    for user in users:
        if (whole := WHOLE_FLOAT.fullmatch(user)) and whole[1] in users:
            raise UserError(
                f"{source} has the ids {whole[1]!r} and {user!r}: spell them alike if they are "
                "one person, and rename one if not"
            )


@dataclass(frozen=True)
class Forgotten:
    """The set of forgotten users, as keyed hashes. Without the key, no guessed id can be checked.

    `other_keys` are the keys of hashes inherited from other runs. `likenesses` are hashes of the
    normalised ids, where those differ from the ids. `are_rows`, which is not stored, tells a run
    that inherits the set whether the ids are row numbers.
    """

    key: str = field(default_factory=lambda: secrets.token_hex(32))
    hashes: frozenset[str] = frozenset()
    other_keys: frozenset[str] = frozenset()
    likenesses: frozenset[str] = frozenset()
    are_rows: bool | None = None

    def hashes_of(self, users: Collection[str]) -> set[str]:
        return {_keyed(key, user) for key in (self.key, *self.other_keys) for user in users}

    def __contains__(self, user: str) -> bool:
        return bool(self.hashes) and not self.hashes.isdisjoint(self.hashes_of([user]))

    def resembles(self, user: str) -> bool:
        """Return whether this id is a spelling of a forgotten user's id."""
        if not self.hashes:
            return False
        tried = self.hashes_of(usual_spellings(user) | {likeness(user)})
        return not (self.hashes.isdisjoint(tried) and self.likenesses.isdisjoint(tried))

    def adding(self, users: Iterable[str]) -> "Forgotten":
        named = set(users)
        alike = set(map(likeness, named)) - named
        return replace(
            self,
            hashes=self.hashes.union(_keyed(self.key, user) for user in named),
            likenesses=self.likenesses.union(_keyed(self.key, user) for user in alike),
        )

    def joining(self, others: Iterable["Forgotten"]) -> "Forgotten":
        hashes, keys, alike = self.hashes, self.other_keys, self.likenesses
        for other in others:
            hashes, keys = hashes | other.hashes, keys | other.other_keys | {other.key}
            alike |= other.likenesses
        return Forgotten(self.key, hashes, keys - {self.key}, alike)


def _keyed(key: str, user: str) -> str:
    text = user.encode(errors="surrogatepass")
    return hashlib.blake2b(text, key=bytes.fromhex(key), digest_size=16).hexdigest()


@dataclass(frozen=True)
class Exclusions:
    """A user filter that passes everyone who is neither excluded nor forgotten."""

    excluded: frozenset[str]
    forgotten: Forgotten

    def __call__(self, user: str) -> bool:
        return user not in self.excluded and user not in self.forgotten


def all_but(excluded: Collection[str], forgotten: Forgotten) -> UserFilter:
    return Exclusions(frozenset(excluded), forgotten)


@dataclass(frozen=True)
class Visit:
    """One episode's user and reset seed. `user`, stored in replay, is their first queue index."""

    user: int
    user_id: str | None
    reset_seed: int

    @property
    def options(self) -> dict[str, Any] | None:
        return None if self.user_id is None else {"user_id": self.user_id}


def source_visit(seed: int, env_index: int, episode: int) -> Visit:
    """Return a visit for an episode in a simulator, which belongs to no user."""
    return Visit(NOBODY, None, derive_seed(seed, "source", env_index, episode))


@dataclass(frozen=True)
class Roster:
    """The order in which users get episodes: `listed` in a cycle, or else "0", "1", and so on."""

    listed: Sequence[str | None] | None
    user_filter: UserFilter

    def places(self) -> Iterator[str | None]:
        """Yield the user at each position, endlessly. None is an empty or filtered-out position."""
        named = map(str, itertools.count()) if self.listed is None else itertools.cycle(self.listed)
        return (user if user is not None and self.user_filter(user) else None for user in named)

    def only(self, belongs: UserFilter) -> "Roster":
        return Roster(self.listed, lambda user: belongs(user) and self.user_filter(user))

    @property
    def is_empty(self) -> bool:
        return self.listed is not None and not any(
            itertools.islice(self.places(), len(self.listed))
        )

    def visits(self, seed: int, *, skip_empty: bool) -> Iterator[Visit | None]:
        """Yield each position's visit, seeded by the user's id and their number of earlier visits.

        Leaving a user out therefore does not change the others' episodes.
        """
        earlier, first = Counter[str](), dict[str, int]()
        for place, user in enumerate(filter(None, self.places()) if skip_empty else self.places()):
            if user is None:
                yield None
                continue
            seeded = derive_seed(seed, "visit", user, earlier[user])
            yield Visit(first.get(user, place), user, seeded)
            if self.listed is not None:
                earlier[user] += 1
                first.setdefault(user, place)


class Queue:
    """Maps an episode number to its visit, skipping empty positions. Fastest in rising order."""

    def __init__(self, roster: Roster, seed: int) -> None:
        assert not roster.is_empty
        self._roster, self._seed = roster, seed
        self._rest: Iterator[Visit | None] = iter(())
        self._next = -1

    def __call__(self, episode: int) -> Visit:
        if not 0 <= self._next <= episode:
            self._rest, self._next = self._roster.visits(self._seed, skip_empty=True), 0
        visit = next(itertools.islice(self._rest, episode - self._next, None))
        self._next = episode + 1
        assert visit is not None
        return visit

    def every(self, stride: int, first: int) -> Callable[[int], Visit]:
        """Return the queue of one of `stride` copies of an environment, which take turns."""
        own = Queue(self._roster, self._seed)
        return lambda episode: own(first + stride * episode)


def is_place_number(user: str) -> bool:
    """Return whether this id is one of the default roster's "0", "1", and so on."""
    return re.fullmatch(r"0|[1-9][0-9]{0,17}", user) is not None


def is_held_out(share: float, user: str) -> bool:
    """Choose a share of all people. It takes no seed, so all runs are measured on the same ones."""
    return deal(0, "held out", user, 10**6) < share * 10**6


def deal(seed: int, purpose: str, user: str, piles: int) -> int:
    """Assign a user to one of `piles` groups by a hash, independently of every other user."""
    return derive_seed(seed, purpose, user) % piles
