"""Who comes, in what order, and how their environment is reset."""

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

# Whether a person takes part.
UserFilter = Callable[[str], bool]


def parse_user(value: Any) -> str:
    """As text, so that 007 is not 7. A table library may have turned 7 into 7.0."""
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
    """Exports that were joined may spell one person both ways, and half would be forgotten."""
    for user in users:
        if (whole := WHOLE_FLOAT.fullmatch(user)) and whole[1] in users:
            raise UserError(
                f"{source} has the ids {whole[1]!r} and {user!r}: spell them alike if they are "
                "one person, and rename one if not"
            )


@dataclass(frozen=True)
class Forgotten:
    """People known by a keyed hash alone. Without the key, no guess at an id can be checked.

    Some hashes may be under `other_keys`, those of the runs that this one was rebuilt for.
    `likenesses` are hashes of what an id shares with its other spellings, where that is not the id.
    `are_rows` tells a new run that takes them over whether they are row numbers. It is not stored.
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
        """Whether this id, in some spelling, is that of someone who was forgotten."""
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
    """Admits everyone but the people who are excluded or forgotten."""

    excluded: frozenset[str]
    forgotten: Forgotten

    def __call__(self, user: str) -> bool:
        return user not in self.excluded and user not in self.forgotten


def all_but(excluded: Collection[str], forgotten: Forgotten) -> UserFilter:
    return Exclusions(frozenset(excluded), forgotten)


@dataclass(frozen=True)
class Visit:
    """One episode. `user`, which its records carry, is the person's first place in the queue."""

    user: int
    user_id: str | None
    reset_seed: int

    @property
    def options(self) -> dict[str, Any] | None:
        return None if self.user_id is None else {"user_id": self.user_id}


def source_visit(seed: int, lane: int, episode: int) -> Visit:
    """An episode in a simulator, which holds no one's data."""
    return Visit(NOBODY, None, derive_seed(seed, "source", lane, episode))


@dataclass(frozen=True)
class Roster:
    """`listed`, over and over, or else "0", "1", and so on. None is a place left empty."""

    listed: Sequence[str | None] | None
    user_filter: UserFilter

    def places(self) -> Iterator[str | None]:
        """Without end. Those who are not admitted leave their places empty."""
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
        """A reset seed comes from the id and the number of that person's earlier visits.

        Leaving someone out therefore does not change the others' episodes.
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
    """The visit of each episode, with the empty places skipped. It is quickest in rising order."""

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


def is_place_number(user: str) -> bool:
    """Whether the roster "0", "1", and so on has this id."""
    return re.fullmatch(r"0|[1-9][0-9]{0,17}", user) is not None


def deal(seed: int, purpose: str, user: str, piles: int) -> int:
    """A person's pile, which depends on no one else."""
    return derive_seed(seed, purpose, user) % piles
