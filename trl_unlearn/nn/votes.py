"""Checks the votes that a user hands to a private estimator, and groups them into units."""

import logging
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from torch import Tensor

from trl_unlearn.core.errors import UserError
from trl_unlearn.privacy.units import PrivacyUnits

logger = logging.getLogger(__name__)


def units_of(
    chosen: Tensor, rejected: Tensor, users: Any, votes_per_user: int | None = None
) -> PrivacyUnits:
    """Return a unit for each id in `users`, or for each pair if that is None."""
    if not (isinstance(chosen, Tensor) and isinstance(rejected, Tensor)):
        raise UserError("chosen and rejected must be tensors, with a row for each pair")
    if chosen.shape != rejected.shape or not chosen.dim() or not len(chosen):
        raise UserError(
            "chosen and rejected must have one shape, with a row for each of one or more pairs, "
            f"not {tuple(chosen.shape)} and {tuple(rejected.shape)}"
        )
    if not (chosen.isfinite().all() and rejected.isfinite().all()):
        logger.warning("the votes hold NaN or infinity: little or nothing is learned from those")
    if users is None:
        if votes_per_user is not None:
            raise UserError("votes_per_user needs users")
        return PrivacyUnits.from_keys(np.arange(len(chosen)))
    ids = _as_ids(users)
    if len(ids) != len(chosen):
        raise UserError(f"there are {len(chosen)} pairs, but users has {len(ids)} ids")
    return PrivacyUnits.from_keys(np.array(ids), votes_per_user)


def _as_ids(users: Any) -> list[str]:
    """Return the ids as text, so that 7 and "7" are one person."""
    if isinstance(users, str | Mapping | Set) or not np.iterable(users):
        raise UserError("users must list one id for each pair, or be None to protect single pairs")
    ids = [each.tolist() if isinstance(each, Tensor | np.generic) else each for each in users]
    for each in ids:
        if not isinstance(each, int | str) or each == "":
            raise UserError(f"each id in users must be a whole number or text, not {each!r:.40}")
    return list(map(str, ids))
