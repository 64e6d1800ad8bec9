"""The keys of `method: dqn`, with their defaults and limits."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from trl_unlearn.configs.agents import ExplorationSection
from trl_unlearn.configs.common import (
    AnyCase,
    Count,
    Positive,
    Section,
    Whole,
)
from trl_unlearn.configs.off_policy import LayersSection, OffPolicyConfig


class NetworkSection(LayersSection):
    """The Q-network."""

    cnn: Annotated[Literal["small", "nature"], AnyCase] = "small"
    """What reads an image. `nature` is the usual one for Atari, or MinAtar's under 36 pixels."""
    dueling: bool = False
    """Learn a state value and advantages, as two heads. Null does so unless `module` is set."""

    @model_validator(mode="before")
    @classmethod
    def _own_outputs_are_values(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("dueling", False) is None:
            return values | {"dueling": values.get("module") is None}
        return values


class DqnSection(Section):
    double: bool = False
    """Choose the next action with the online network, and value it with the target network."""
    n_step: Annotated[Count, Field(le=1000)] = 1
    """Steps of reward in a TD target. Null is 5, or 3 with a source, or 1 with a density ratio."""
    buffer_size: Count = 100_000
    """Steps kept for replay."""
    warmup: Whole = 1_000
    """Steps of random actions before the first update."""
    train_every: Count = 4
    """Steps between two update phases."""
    updates: Count = 1
    """Gradient steps in an update phase."""
    target_every: Count = 250
    """Environment steps between two syncs of the target network."""
    loss: Annotated[Literal["huber", "mse"], AnyCase] = "huber"
    """The loss on the TD error."""
    reward_clip: Positive | None = None
    """Learn from rewards that are clipped to this size. Returns are reported without that."""
    max_grad_norm: Positive = 10.0
    """Each seed's gradient is clipped to this norm."""


class DqnConfig(OffPolicyConfig):
    """A DQN agent, with or without transfer."""

    method: Annotated[Literal["dqn"], AnyCase] = "dqn"
    """The family of methods. RWT-DQN is `dqn` with `transfer.mode: rwt`."""
    algorithm: Annotated[Literal["dqn"], AnyCase] = "dqn"
    """What learns in each shard: `dqn`, `sac` or, from a log, `iql` or `bc`. Its keys apply."""
    exploration: ExplorationSection = ExplorationSection()
    network: NetworkSection = NetworkSection()
    dqn: DqnSection = DqnSection()

    @field_validator("dqn", mode="before")
    @classmethod
    def _n_step_suits_the_ratio(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, dict) or values.get("n_step", 1) is not None:
            return values
        transfer = info.data.get("transfer")  # It is missing if it has an error of its own.
        if transfer and transfer.ratio_method != "one":
            return values | {"n_step": 1}
        # A correction has to learn the difference of all n rewards.
        return values | {"n_step": 3 if transfer and transfer.used else 5}

    @model_validator(mode="after")
    def _a_ratio_needs_single_steps(self) -> Self:
        if self.transfer.ratio_method != "one" and self.dqn.n_step > 1:
            raise ValueError("a density ratio is that of one step: set dqn.n_step=1")
        return self
