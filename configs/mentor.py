"""The keys under `mentor` and `gate`, which say whom an agent asks for help, and when."""

from typing import Annotated, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from trl_unlearn.configs.common import AnyCase, DataPath, Fraction, Positive, Real, Section
from trl_unlearn.configs.logs import LogTableKeys

Distance = Annotated[Literal["plain", "scaled", "learned"], AnyCase]
EntryUnits = Positive | Annotated[list[Positive], Field(min_length=1)]

ACTION_RADIUS = 0.05


class MentorSection(LogTableKeys):
    """Who the mentor is, and when it is asked at random."""

    id: str | None = None
    """`terminal`, `env` for the environment's own, or `module:function`. Null is no mentor."""
    run: str | None = None
    """A trained run whose model is the mentor, in place of `mentor.id`."""
    timeout: Annotated[Positive, Field(le=10**7)] | None = None
    """The seconds that an answer may take. Null waits without end."""
    checks: Real | None = 0.0
    """The expected number of random queries in the run or epoch. Null is the paper's k."""
    doubling: bool = False
    """Work in epochs of 1, 2, 4, ... steps, so that nothing depends on `steps`."""
    demonstrations: DataPath | None = None
    """A table of observations and actions, whose rows count as answers."""
    user_column: str | None = "user_id"
    """That table's column of user ids. Null says that it has no ids."""
    regret: bool = False
    """Log the gap in reward to the mentor playing a copy alone. Null is true, but for a person."""
    map: Annotated[list[int], Field(min_length=2, max_length=2)] = [0, -1]
    """The two entries of an observation that `mentor/map` shows."""

    @property
    def is_given(self) -> bool:
        return self.id is not None or self.run is not None

    @property
    def is_a_person(self) -> bool:
        return self.run is None and (self.id or "").lower() == "terminal"

    @field_validator("regret", mode="before")
    @classmethod
    def _spares_a_person(cls, regret: object, info: ValidationInfo) -> object:
        return not cls.model_construct(**info.data).is_a_person if regret is None else regret

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.regret and self.is_a_person:
            raise ValueError("regret would ask the person at every step: set mentor.regret=false")
        return self


class GateSection(Section):
    """The gate, which asks the mentor before an action in an unfamiliar state."""

    enabled: bool = True
    """False leaves only `mentor.checks`, and protects from nothing. It is for baselines."""
    radius: Real | None = 0.2
    """How near a state must be to one where the mentor took the action. Null is the paper's ε."""
    action_radius: Fraction = ACTION_RADIUS
    """How near a continuous action must be to the mentor's, as a share of each entry's range."""
    distance: Distance = "scaled"
    """`plain` in `gate.units`, `scaled` by the remembered states' deviations, or `learned`."""
    units: EntryUnits = 1.0
    """What `plain` divides an observation by. A list has one for each entry."""
    substitute: bool = True
    """Replace an unfamiliar action by the best familiar one, or the nearest if continuous."""
