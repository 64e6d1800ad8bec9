"""Checks of the numbers that the public parts are given."""

import math
from numbers import Integral, Real
from typing import Any

from torch import nn

from trl_unlearn.core.errors import UserError


def is_number(value: Any) -> bool:
    return isinstance(value, Real)


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise UserError(f"{name} must be a whole number of 1 or more, not {value!r}")


def require_positive(name: str, value: Any) -> None:
    if not (is_number(value) and 0 < value < math.inf):
        raise UserError(f"{name} must be a finite number above 0, not {value!r}")


def require_apart(base: nn.Module, correction: nn.Module) -> None:
    if any(each.requires_grad for each in {*base.parameters()} & {*correction.parameters()}):
        raise UserError(
            "the base and the correction share trainable weights, through which the target "
            "task's rows would change the base: freeze those weights, or copy them"
        )
