"""The keys of `method: sac`, with their defaults and limits."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from trl_unlearn.configs.common import AnyCase, Count, Positive, Section, Whole
from trl_unlearn.configs.off_policy import OffPolicyConfig


class SacSection(Section):
    buffer_size: Count = 1_000_000
    """Steps kept for replay."""
    warmup: Whole = 1_000
    """Steps before the first update. Actions are uniform in them, unless there is a start."""
    train_every: Count = 32
    """Steps between two update phases."""
    updates: Count = 32
    """Gradient steps in an update phase."""
    tau: Annotated[Positive, Field(le=1)] = 0.005
    """How far the target critics move towards the critics at each update."""
    temperature: Positive = 0.1
    """The entropy's first weight, in typical rewards. It is tuned from there."""
    target_entropy: Annotated[float, Field(lt=0.69, allow_inf_nan=False)] = -1.0
    """The entropy that it is tuned to keep, for each entry of an action scaled to [-1, 1]."""


class SacConfig(OffPolicyConfig):
    """A soft actor-critic agent, with or without transfer."""

    usual_pretraining: ClassVar[int] = 20_000

    method: Annotated[Literal["sac"], AnyCase] = "sac"
    algorithm: Annotated[Literal["sac"], AnyCase] = "sac"
    """What learns in each shard: `dqn`, `sac` or, from a log, `iql` or `bc`. Its keys apply."""
    sac: SacSection = SacSection()

    @model_validator(mode="after")
    def _within_its_scope(self) -> Self:
        if self.value_of("data"):
            raise ValueError("sac needs an environment: for a log alone, train `exact_logged`")
        if self.transfer.is_guarded:
            raise ValueError("transfer.guard weighs several Q-networks, which only dqn has")
        return self
