"""The keys of `method: mentored` and `method: hedge`, which learn from a mentor's answers alone."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from trl_unlearn.configs.agents import ActingConfig, EnvSection, EvalSection
from trl_unlearn.configs.common import (
    AnyCase,
    Count,
    Kwargs,
    Positive,
    Real,
    Section,
    Whole,
    Widths,
)
from trl_unlearn.configs.mentor import Distance, EntryUnits, GateSection, MentorSection

Finite = Annotated[float, Field(allow_inf_nan=False)]


class TrackSection(EnvSection):
    id: str = "trl_unlearn/Track-v0"
    """A Gymnasium id, `module:Name-v0`, or an environment's `module:Class` or `module:function`."""


class NeededMentorSection(MentorSection):
    """`mentor`, which defaults to the environment's own."""

    id: str | None = "env"
    """`terminal`, `env` for the environment's own, or `module:function`."""


class StrictGateSection(GateSection):
    """`gate`, which by default asks and never substitutes."""

    substitute: bool = False
    """Replace an unfamiliar action with a familiar one. Off, as these methods learn by asking."""


class ImitationEvalSection(EvalSection):
    every: Whole = 0
    """Steps between evaluations; 0 is off. Null is `steps` / 20 with `mentor.regret`, else 0."""
    episodes: Annotated[Count, Field(le=100_000)] = 3
    """Episodes in an evaluation."""


class ImitationConfig(ActingConfig):
    """The keys of every method that learns from a mentor's answers, and not from rewards."""

    later_keys: ClassVar[dict[str, Any]] = {"standardise": False}

    standardise: bool = True
    """Scale the inputs by a rule that no units and no placeholder can upset."""
    env: TrackSection = TrackSection()
    mentor: NeededMentorSection = NeededMentorSection()
    gate: StrictGateSection = StrictGateSection()
    eval: ImitationEvalSection = Field(ImitationEvalSection(), validate_default=True)

    @classmethod
    def _evaluates_by_default(cls, mentor: MentorSection) -> bool:
        """The environment may be a real system, unless `mentor.regret` plays a copy of it too."""
        return mentor.regret and not mentor.is_a_person

    def lengthening(self, steps: int) -> dict[str, Any] | None:
        is_fixed = self.mentor.checks == 0 and self.gate.radius is not None
        return {"steps": steps} if self.mentor.doubling or is_fixed else None

    @model_validator(mode="after")
    def _has_a_mentor(self) -> Self:
        if not self.mentor.is_given:
            raise ValueError(f"method {self.method} needs mentor.id or mentor.run")
        return self


class ClassifierSection(Section):
    """The network that imitates the mentor."""

    hidden: Widths = [64, 64]
    """Widths of the ReLU layers."""
    module: str | None = None
    """Your own `nn.Module`, as `module:Class`, in place of the built-in layers."""
    kwargs: Kwargs = {}
    """Passed to that class."""


class ImitationSection(Section):
    """The update schedule of that network."""

    every: Count = 16
    """Steps between two update phases."""
    updates: Count = 2
    """Gradient steps in an update phase."""
    pretrain: Whole = 500
    """Gradient steps on any demonstrations, before the first action."""


class MentoredConfig(ImitationConfig):
    """A network that imitates a mentor, under a gate."""

    method: Annotated[Literal["mentored"], AnyCase] = "mentored"
    lr: Positive = 3e-3
    """Adam's learning rate."""
    batch_size: Annotated[Count, Field(le=2**20)] = 64
    """Answers in an update."""
    network: ClassifierSection = ClassifierSection()
    imitation: ImitationSection = ImitationSection()


class PapersMentorSection(NeededMentorSection):
    checks: Real | None = None
    """The expected number of random queries in the run or epoch. Null is the paper's k."""


class PapersGateSection(StrictGateSection):
    radius: Real | None = None
    """How near a state must be to one where the mentor took the action. Null is the paper's ε."""
    distance: Distance = "plain"
    """`plain` in `gate.units`, or `scaled` by the remembered states' deviations."""
    units: EntryUnits | None = None  # type: ignore[assignment]
    """What `plain` divides by. Null is the cover's sides for the paper's ε, and otherwise 1."""


class HedgeSection(Section):
    """The slab classifiers, and how Hedge chooses among them."""

    rule: Annotated[Literal["weights", "halving"], AnyCase] = "weights"
    """Draw a slab by exponential `weights`, or take the vote of those that erred least."""
    cuts: Annotated[Count, Field(le=2**16)] = 256
    """The equal bins that each direction is cut into. A slab is a range of them."""
    directions: Annotated[Whole, Field(le=4096)] = 0
    """Random directions for slabs, besides the axes."""
    low: Finite | list[Finite] | None = None
    """Where the cuts begin, for all entries or for each. Null is the space's bound."""
    high: Finite | list[Finite] | None = None
    """Where the cuts end, in the same form."""


class HedgeConfig(ImitationConfig):
    """The paper's algorithm for asking a mentor: Hedge under a gate."""

    method: Annotated[Literal["hedge"], AnyCase] = "hedge"
    mentor: PapersMentorSection = PapersMentorSection()
    gate: PapersGateSection = PapersGateSection()
    hedge: HedgeSection = HedgeSection()
