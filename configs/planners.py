"""The keys of `method: tabular` and `method: kernel`, which plan on all their steps at once."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from trl_unlearn.configs.agents import AgentConfig, ExplorationSection
from trl_unlearn.configs.common import AnyCase, Count, Positive, Real, Section
from trl_unlearn.configs.transfer import SourcesSection

Bandwidth = Positive | Annotated[list[Positive], Field(min_length=1)]
# Any less, and a fit to few rows is singular.
Ridge = Annotated[Positive, Field(ge=1e-12)]


class PlannerSection(Section):
    """Fitted value iteration with ridge regression."""

    horizon: Annotated[Count, Field(le=10_000)] = 50
    """Steps that a plan looks ahead. Each is one backup of every row."""
    every: Count = 32
    """The fewest steps between two plans. Until the first, actions are random."""
    ridge: Ridge = 0.1
    """The ridge penalty of the base, or of a baseline's only fit, in rows."""
    bonus: Real | None = None
    """Training raises a value by this times that fit's standard error. Null is 1% of a reward."""
    relative_bonus: bool = False
    """Read this bonus and the correction's in typical rewards, and not in the rewards' units."""


class RidgeCorrectionSection(Section):
    kind: Annotated[Literal["linear", "cells", "kernel"], AnyCase] = "linear"
    """`linear` in the features, free in all `cells`, or in a smooth `kernel`."""
    bandwidth: Bandwidth = 6.0
    """The correction kernel's bandwidth, as `kernel.bandwidth`."""
    ridge: Ridge = 0.1
    """The correction's ridge penalty, in rows."""
    bonus: Real = 0.0
    """The second part of the bonus, as `planner.bonus` but for the correction's fit."""


class RidgeTransferSection(SourcesSection):
    correction: RidgeCorrectionSection = RidgeCorrectionSection()


class KernelSection(Section):
    bandwidth: Bandwidth = 2.0
    """The Gaussian kernel's width, in the observations' deviations. A list has one per entry."""
    landmarks: Annotated[Count, Field(le=4096)] = 256
    """The kernel is approximated through at most this many of the states seen."""


class PlannerConfig(AgentConfig):
    """The keys that both planners have."""

    later_keys: ClassVar[dict[str, Any]] = {"standardise": False}

    steps: Count = 5_000
    """Steps in the target environment, for each seed."""
    standardise: bool = True
    """Scale the inputs by a rule that no units and no placeholder can upset."""
    exploration: ExplorationSection = ExplorationSection()
    transfer: RidgeTransferSection = RidgeTransferSection()
    planner: PlannerSection = PlannerSection()


class TabularConfig(PlannerConfig):
    """A planner with a table of discrete states."""

    method: Annotated[Literal["tabular"], AnyCase] = "tabular"


class KernelConfig(PlannerConfig):
    """A planner with kernel ridge regression."""

    method: Annotated[Literal["kernel"], AnyCase] = "kernel"
    kernel: KernelSection = KernelSection()
