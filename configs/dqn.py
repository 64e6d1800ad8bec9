"""The keys of `method: dqn`, with their defaults and limits."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from trl_unlearn.configs.agents import AgentConfig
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
from trl_unlearn.configs.transfer import TransferSection


class NetworkSection(Section):
    """The Q-network."""

    hidden: Widths = [64, 64]
    """Widths of the ReLU layers. Images pass through a small CNN first."""
    dueling: bool = False
    """Learn a state value and advantages, as two heads. Null does so unless `module` is set."""
    layer_norm: bool = False
    """Normalise each hidden layer, which keeps the values from diverging."""
    module: str | None = None
    """Your own `nn.Module`, as `module:Class`, in place of the built-in layers."""
    kwargs: Kwargs = {}
    """Passed to that class."""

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
    max_grad_norm: Positive = 10.0
    """Each seed's gradient is clipped to this norm."""


class DqnConfig(AgentConfig):
    """A DQN agent, with or without transfer."""

    # Its name in methods/off_policy/algorithms.py.
    algorithm: ClassVar[str] = "dqn"
    prefers_best = True
    derived_keys = (*AgentConfig.derived_keys, "weight_decay")
    later_keys: ClassVar[dict[str, Any]] = {"standardise": False, "weight_decay": 0.0}

    method: Annotated[Literal["dqn"], AnyCase] = "dqn"
    """The family of methods. RWT-DQN is `dqn` with `transfer.mode: rwt`."""
    lr: Positive = 1e-3
    """Adam's learning rate."""
    weight_decay: Real = 0.0
    """AdamW's weight decay."""
    batch_size: Annotated[Count, Field(le=2**20)] = 64
    """Rows in an update. With sources, this many from the target and from each of them."""
    standardise: bool = True
    """Scale the inputs and rewards by those seen so far, so that their units do not matter."""
    transfer: TransferSection = TransferSection()
    network: NetworkSection = NetworkSection()
    dqn: DqnSection = DqnSection()

    @property
    def has_start(self) -> bool:
        return self.transfer.has_start

    @field_validator("weight_decay", mode="before")
    @classmethod
    def _null_is_the_methods_own(cls, value: Any) -> Any:
        return cls.model_fields["weight_decay"].default if value is None else value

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
    def _consistent(self) -> Self:
        if self.network.kwargs and self.network.module is None:
            raise ValueError("network.kwargs needs network.module")
        if self.transfer.mode == "finetune" and not self.has_start:
            raise ValueError("transfer.mode finetune needs transfer.pretrain or transfer.start")
        first_update = (self.dqn.warmup // self.dqn.train_every + 1) * self.dqn.train_every
        if self.has_start and 0 < self.transfer.pretrain < first_update and not self.transfer.start:
            raise ValueError(
                f"transfer.pretrain ends before its first update, at step {first_update:,}: "
                "raise it, or lower dqn.warmup"
            )
        if self.transfer.ratio_method != "one" and self.dqn.n_step > 1:
            raise ValueError("a density ratio is that of one step: set dqn.n_step=1")
        return self
