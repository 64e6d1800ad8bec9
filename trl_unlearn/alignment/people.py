"""Compares a log's people with a source, each from their own rows alone."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trl_unlearn.alignment.source_model import Comparison, SourceModel
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.log import Log
from trl_unlearn.core.records import Steps
from trl_unlearn.core.seeding import derive_seed, generator
from trl_unlearn.core.state import State, as_arrays, as_tensors
from trl_unlearn.data.replay import single_steps

# A gap of a few dozen numbers needs no more rows than about these, or more people than these.
ENOUGH_ROWS, ENOUGH_PEOPLE = 2**15, 2**13
LEAST_ROWS_EACH = 8
# A person's rows change fold after this many, so that even one person has some held out.
ROWS_PER_FOLD = 64


class Person(NamedTuple):
    """The rows of one person that the gap is fitted on. `key` is a digest of them and the id."""

    key: bytes
    seed: int
    rows: Array


class Compared(NamedTuple):
    """People's comparisons, one person after another, with each one's `keys` and `counts` of rows.

    `is_second` is each row's fold.
    """

    keys: Array
    counts: Array
    is_second: Array
    rows: Comparison

    @property
    def owners(self) -> Array:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def state(self) -> State:
        return as_tensors(self._asdict() | {"rows": self.rows._asdict()})

    @classmethod
    def from_state(cls, state: State) -> "Compared":
        arrays = as_arrays({name: state[name] for name in cls._fields})
        return cls(rows=Comparison(**arrays.pop("rows")), **arrays)


def rows_for_each(people: int, seed: int) -> int:
    """Return the most rows of one person. It halves as the people double, where the seed says."""
    halvings = math.floor(math.log2(people) + generator(seed, "rows for each").random())
    return max(2 * ENOUGH_ROWS >> halvings, LEAST_ROWS_EACH)


def _people(
    log: Log, steps: Steps, seed: int, most_rows: int, most: int | None
) -> Iterator[Person]:
    """Yield up to `most` people, in an order that a hash of their ids gives."""
    order = np.argsort(log.steps["user"], kind="stable")
    starts = np.searchsorted(log.steps["user"][order], np.arange(len(log.users) + 1))
    seeded = [
        (derive_seed(seed, "person", log.users[at]), log.users[at], at)
        for at in np.flatnonzero(np.diff(starts)).tolist()
    ]
    table = np.column_stack(steps)
    for own_seed, user, at in sorted(seeded)[:most]:
        rows = order[starts[at] : starts[at + 1]]
        if len(rows) > most_rows:
            rows = rows[np.arange(most_rows) * len(rows) // most_rows]
        named = f"{user!a}".encode() + table[rows].tobytes()
        yield Person(hashlib.blake2b(named, digest_size=16).digest(), own_seed, rows)


def compare_people(
    source: SourceModel,
    log: Log,
    gamma: float,
    seed: int,
    most_rows: int,
    most: int | None = None,
    known: Compared | None = None,
) -> Compared:
    """Compare each person's rows with the source's answers. Those `known` are not asked again."""
    steps = single_steps(log.steps, gamma)
    people = list(_people(log, steps, seed, most_rows, most))
    parts, places = [known.rows] if known else [], {}
    if known:
        starts = itertools.accumulate(known.counts.tolist(), initial=0)
        places = dict(zip(map(bytes, known.keys), starts, strict=False))
    end = len(known.is_second) if known else 0
    for key, own_seed, rows in people:
        if key not in places:
            parts.append(source.compare(steps.at(rows), own_seed))
            places[key], end = end, end + len(rows)
    whole = (
        parts[0] if len(parts) == 1 else Comparison(*map(np.concatenate, zip(*parts, strict=True)))
    )
    counts = np.array([len(each.rows) for each in people])
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    firsts, seeds = np.repeat([(places[each.key], each.seed) for each in people], counts, 0).T
    keys = np.frombuffer(b"".join(each.key for each in people), np.uint8).reshape(len(people), -1)
    is_second = (seeds + within // ROWS_PER_FOLD) % 2 == 1
    return Compared(keys, counts, is_second, whole.at(firsts + within))
