"""Tests whether a model's inducing points or its posterior give away people's rows."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import cdist

from trl_unlearn.bayes.frames import Frame
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.personal import CROWD
from trl_unlearn.core.table import Table
from trl_unlearn.data.encoding import MOST_EXPOSED, Encoder, owners_of, sides

# In squared standard deviations. Rows that differ in one category are 2 apart.
LEAD = 1.5


def spreads_of(inputs: Array, encoder: Encoder) -> Array:
    """Return the standard deviation of each input that is a number, and 1 for the others."""
    return np.where(encoder.is_number & (np.ptp(inputs, axis=0) > 0), inputs.std(0), 1)


def singles_out(points: Array, encoder: Encoder, sample: Table) -> bool:
    """Whether a point lies much nearer to one person's row than to those of a crowd.

    Tuning draws a point onto any row that lies apart. With under two rows for each point, most
    points begin as a row, and distances say too little of free text, so both count as well.
    """
    inputs, owners = encoder.inputs(sample), owners_of(sample)
    has_words = any(code["kind"] == "words" for code in encoder.columns.values())
    if has_words or owners.max() + 1 < CROWD or len(sample) < 2 * len(points):
        return True
    spreads = spreads_of(inputs, encoder)
    squares = np.full((owners.max() + 1, len(points)), np.inf)
    np.minimum.at(squares, owners, cdist(inputs / spreads, points / spreads, "sqeuclidean"))
    squares.sort(0)
    return bool((squares[CROWD - 1] - squares[0]).max() > LEAD)


def input_holders(frame: Frame, table: Table) -> list[int]:
    """Count the people in each group that one of a linear model's inputs sets apart.

    The precision's row for such an input is a weighted sum of that group's whole rows.
    """
    if frame.has_votes or not frame.has_a_weight_per_input:
        return []
    owners = owners_of(table := frame.encoder.usable(table))
    groups = _groups(frame.encoder, table)
    return [int(np.count_nonzero(np.bincount(owners[rows]))) for rows in groups]


def exposes_a_row(holders: list[int]) -> bool:
    return any(0 < count <= MOST_EXPOSED for count in holders)


def _groups(encoder: Encoder, table: Table) -> Iterator[Array]:
    for name, code in encoder.columns.items():
        if code["kind"] == "number":
            is_missing = np.isnan(column := table.columns[name])
            yield from (is_missing, ~is_missing & (column != 0), ~is_missing & (column != 1))
            if code.get("marks_outliers"):
                yield sides(code, column) != 0
        else:
            marks = Encoder({name: code}, encoder.target).inputs(table) != 0
            yield from (*marks.T, ~marks.any(1))
