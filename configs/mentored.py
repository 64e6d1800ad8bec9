"""The keys of `method: mentored` and `method: hedge`, which learn from a mentor's answers alone."""

from typing import Annotated, Any, Literal, Self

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
from trl_unlearn.configs.mentor import Distance, GateSection, MentorSection

Finite = Annotated[float, Field(allow_inf_nan=False)]


class TrackSection(EnvSection):
    id: str = "trl_unlearn/Track-v0"
    """A Gymnasium id, `module:Name-v0`, or `module:Class` of a Gymnasium or TorchRL environment."""


class NeededMentorSection(MentorSection):
    id: str | None = "env"
    """`terminal`, `env` for the environment's own, or `module:function`."""


class StrictGateSection(GateSection):
    substitute: bool = False
    """False, since a question is how these methods find out that they are wrong."""


class NoEvalSection(EvalSection):
    every: Whole = 0
    """Steps between two evaluations; the last step has one too. 0 is off."""


class ImitationConfig(ActingConfig):
    env: TrackSection = TrackSection()
    mentor: NeededMentorSection = NeededMentorSection()
    gate: StrictGateSection = StrictGateSection()
    eval: NoEvalSection = NoEvalSection()

    def lengthening(self, steps: int) -> dict[str, Any] | None:
        is_fixed = self.mentor.checks == 0 and self.gate.radius is not None
        return {"steps": steps} if self.mentor.doubling or is_fixed else None

    @model_validator(mode="after")
    def _has_a_mentor(self) -> Self:
        if not self.mentor.is_given:
            raise ValueError(f"method {self.method} needs mentor.id or mentor.run")
        return self


class ClassifierSection(Section):
    hidden: Widths = [64, 64]
    """Widths of the ReLU layers."""
    module: str | None = None
    """Your own `nn.Module`, as `module:Class`, in place of the built-in layers."""
    kwargs: Kwargs = {}
    """Passed to that class."""


class ImitationSection(Section):
    every: Count = 16
    """Steps between two bursts of updates."""
    updates: Count = 2
    """Gradient steps in a burst."""
    pretrain: Whole = 500
    """Gradient steps on any demonstrations, before the first action."""


class MentoredConfig(ImitationConfig):
    method: Annotated[Literal["mentored"], AnyCase] = "mentored"
    lr: Positive = 3e-3
    """Adam's learning rate."""
    batch_size: Annotated[Count, Field(le=2**20)] = 64
    """Answers in an update."""
    network: ClassifierSection = ClassifierSection()
    imitation: ImitationSection = ImitationSection()


class PapersMentorSection(NeededMentorSection):
    checks: Real | None = None
    """Questions at random steps, on average, in the run or epoch. Null is the paper's k."""


class PapersGateSection(StrictGateSection):
    radius: Real | None = None
    """How near a state must be to one where the mentor took the action. Null is the paper's ε."""
    distance: Distance = "plain"
    """`plain` in `gate.units`, or `scaled` by the deviations of what is remembered."""


class HedgeSection(Section):
    rule: Annotated[Literal["weights", "halving"], AnyCase] = "weights"
    """Draw a slab by exponential `weights`, or take the vote of those that erred least."""
    cuts: Annotated[Count, Field(le=2**16)] = 256
    """The even parts that each direction is cut into. A slab is a run of them."""
    directions: Annotated[Whole, Field(le=4096)] = 0
    """Random directions for slabs, besides the axes."""
    low: Finite | list[Finite] | None = None
    """Where the cuts begin, for all entries or for each. Null is the space's bound."""
    high: Finite | list[Finite] | None = None
    """Where they end."""


class HedgeConfig(ImitationConfig):
    method: Annotated[Literal["hedge"], AnyCase] = "hedge"
    mentor: PapersMentorSection = PapersMentorSection()
    gate: PapersGateSection = PapersGateSection()
    hedge: HedgeSection = HedgeSection()
