"""The keys of `method: noisy`, with their defaults and limits."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from trl_unlearn.configs.agents import EnvSection, paying_run
from trl_unlearn.configs.common import (
    AnyCase,
    CheckpointSection,
    Count,
    Fraction,
    Kwargs,
    LogSection,
    Places,
    Positive,
    Real,
    RunConfig,
    Section,
    Whole,
    given_keys,
    usual_eval_every,
)

MAX_LEAVES = 2**20


class ReleasesSection(Section):
    """The noise on the counts, and when they are released."""

    rho: Annotated[Positive, Field(ge=1e-9, le=1)] | None = 0.1
    """How far one episode may move the learner, in total variation. Null or 1 adds no noise."""
    release: Annotated[Literal["tree", "epochs"], AnyCase] = "tree"
    """`tree` puts an episode in several sums. `epochs` puts it in one, and suits large leaves."""
    leaf: Count = 64
    """Episodes between two releases of noisy counts. They are played with one policy."""
    clip: Positive | None = None
    """The largest norm of an episode's counts. Null is the largest possible, so none is scaled."""
    planned_steps: Count | None = None
    """The `steps` that the noise is calibrated for. `resume --steps` sets it."""


class UcbSection(Section):
    horizon: Annotated[Count, Field(le=10_000)] = 20
    """Steps that are planned for. A longer episode is cut off."""
    reward_bound: Positive | None = None
    """Rewards are clipped to ± this. Null is the task's `reward_range`, or random play's most."""
    by_step: bool = False
    """Count each step of the horizon apart, as the paper does. False pools them."""
    threshold: Real = 2.0
    """A count under this many deviations of its noise is taken as zero."""
    sampling_bonus: Real = 1.0
    """The weight of the bonus for sampling error, 1 / √visits."""
    noise_bonus: Real = 1.0
    """The weight of the bonus for noise, its deviation / visits."""
    exploration: Fraction = 0.0
    """The chance of a random action. Before the first release it is 1."""


class EncoderSection(Section):
    """The encoder that turns continuous states into codes."""

    codes: Annotated[Count, Field(le=100_000)] | None = None
    """Soft codes that stand in for states. Null counts discrete states themselves."""
    episodes: Annotated[Count, Field(le=10**6)] = 1_000
    """Episodes of random play, with no user, to fit the encoder and find the reward's bound."""
    sharpness: Positive = 4.0
    """How strongly the built-in encoder favours the nearest code."""


class OwnEncoderSection(Section):
    """The user's module, in place of the built-in encoder."""

    module: str | None = None
    """Your own frozen `nn.Module`, as `module:Class`. The softmax of its outputs is the code."""
    kwargs: Kwargs = {}
    """Passed to that class."""


class NoisyEvalSection(Section):
    every: Whole = 0
    """Steps between evaluations; 0 is off. Null is `steps` / 20."""
    episodes: Annotated[Count, Field(le=100_000)] = 100
    """Greedy episodes in an evaluation."""


class NoisyConfig(RunConfig):
    """A UCB-VI agent on noisy counts."""

    step_unit = "environment steps"
    later_keys: ClassVar[dict[str, Any]] = {"standardise": False}
    derived_keys = ("eval.every",)

    method: Annotated[Literal["noisy"], AnyCase] = "noisy"
    threads: Annotated[Count, Field(le=1024)] = 1
    """CPU threads for the encoder."""
    steps: Count = 2_621_440
    """The run's length. It has `steps / planner.horizon` episodes, however soon they end."""
    roster: Places = None
    """As for `dqn`, but an empty place is an episode that counts nothing."""
    standardise: bool = True
    """Scale the built-in encoder's inputs by a rule that no units and no placeholder can upset."""
    env: EnvSection = EnvSection(id="trl_unlearn/RiverSwim-v0")
    unlearning: ReleasesSection = ReleasesSection()
    planner: UcbSection = UcbSection()
    encoder: EncoderSection = EncoderSection()
    network: OwnEncoderSection = OwnEncoderSection()
    eval: NoisyEvalSection = Field(NoisyEvalSection(), validate_default=True)
    log: LogSection = LogSection()
    checkpoint: CheckpointSection = CheckpointSection(every=0)

    def parent_runs(self) -> dict[str, str]:
        return paying_run("env", self.env.id, self.env.kwargs)

    def lengthening(self, steps: int) -> dict[str, Any]:
        return {"steps": steps, "unlearning.planned_steps": self.planned_steps}

    @property
    def planned_steps(self) -> int:
        return self.unlearning.planned_steps or self.steps

    def episodes_in(self, steps: int) -> int:
        return steps // self.planner.horizon

    @property
    def leaf(self) -> int:
        return min(self.unlearning.leaf, self.episodes_in(self.planned_steps))

    @field_validator("eval", mode="before")
    @classmethod
    def _eval_follows_steps(cls, section: Any, info: ValidationInfo) -> Any:
        if isinstance(keys := given_keys(section), dict) and keys.get("every") is None:
            return keys | {"every": usual_eval_every(info.data.get("steps", 1))}
        return keys

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if min(self.steps, self.planned_steps) < self.planner.horizon:
            raise ValueError("steps is less than one episode of planner.horizon")
        if self.episodes_in(self.steps) // self.leaf > MAX_LEAVES:
            raise ValueError(f"a run may have {MAX_LEAVES:,} releases: raise unlearning.leaf")
        if self.network.module and not self.encoder.codes:
            raise ValueError("network.module needs encoder.codes, its number of outputs")
        if self.network.kwargs and not self.network.module:
            raise ValueError("network.kwargs needs network.module")
        return self
