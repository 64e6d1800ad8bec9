"""The keys that every off-policy algorithm has."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from trl_unlearn.configs.agents import AgentConfig
from trl_unlearn.configs.common import Count, Kwargs, Positive, Real, Section, Widths
from trl_unlearn.configs.transfer import BY_MODE, TransferSection

LEAST_PRETRAINING = 2_000


class LayersSection(Section):
    hidden: Widths = [64, 64]
    """Widths of the ReLU layers. Images pass through a small CNN first."""
    layer_norm: bool = False
    """Normalise each hidden layer of a Q-network, which keeps the values from diverging."""
    module: str | None = None
    """Your own `nn.Module`, as `module:Class`: DQN's whole network, or SAC's encoder."""
    kwargs: Kwargs = {}
    """Passed to that class."""


class OffPolicyConfig(AgentConfig):
    """The keys of an agent that takes gradient steps on stored transitions.

    An algorithm adds a section under its own name. If it acts, that has `warmup` and `train_every`.
    """

    prefers_best = True
    derived_keys = (*AgentConfig.derived_keys, "weight_decay", *(f"transfer.{k}" for k in BY_MODE))
    later_keys: ClassVar[dict[str, Any]] = {"standardise": False, "weight_decay": 0.0}
    # The most steps that a source is pretrained on by default.
    usual_pretraining: ClassVar[int] = 100_000

    algorithm: str = "dqn"
    """What learns in each shard: `dqn`, `sac` or, from a log, `iql` or `bc`. Its keys apply."""
    lr: Positive = 1e-3
    """Adam's learning rate."""
    weight_decay: Real = 0.0
    """AdamW's weight decay."""
    batch_size: Annotated[Count, Field(le=2**20)] = 64
    """Rows in an update. With sources, this many from the target and from each of them."""
    num_envs: Annotated[Count, Field(le=1024)] = 1
    """Copies of the environment that each seed steps at once. Every count of steps is of all."""
    standardise: bool = True
    """Scale the inputs and rewards by those seen so far, so that their units do not matter."""
    transfer: TransferSection = TransferSection()
    network: LayersSection = LayersSection()

    @property
    def has_start(self) -> bool:
        return self.transfer.has_start

    @classmethod
    def _usual_under_align(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return the defaults of the keys under `transfer` that follow from other keys."""
        try:
            steps = int(values.get("steps", cls.model_fields["steps"].default))
            warmup = max(int(values.get(name, {}).get("warmup", 0)) for name in ("dqn", "sac"))
        except (AttributeError, TypeError, ValueError, OverflowError):
            return {}  # The key's own check says what is wrong.
        length = min(max(10 * steps, LEAST_PRETRAINING), cls.usual_pretraining)
        return {"pretrain": max(length, 2 * warmup), "adapt": length}

    @model_validator(mode="before")
    @classmethod
    def _transfer_follows_its_mode(cls, values: Any) -> Any:
        if not isinstance(keys := values.get("transfer"), dict):
            return values
        usual = cls._usual_under_align(values)
        return values | {"transfer": TransferSection.with_usual(keys, usual)}

    @field_validator("weight_decay", mode="before")
    @classmethod
    def _null_is_the_methods_own(cls, value: Any) -> Any:
        return cls.model_fields["weight_decay"].default if value is None else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.network.kwargs and self.network.module is None:
            raise ValueError("network.kwargs needs network.module")
        if self.transfer.mode == "finetune" and not self.has_start:
            raise ValueError("transfer.mode finetune needs transfer.pretrain or transfer.start")
        if self.num_envs > 1 and (self.mentor.is_given or self.method != self.algorithm):
            owner = "a mentor watches" if self.mentor.is_given else f"method {self.method} takes"
            raise ValueError(f"{owner} one copy of the environment: set num_envs=1")
        if (every := self.value_of(f"{self.algorithm}.train_every")) is None:
            return self
        first_update = (self.value_of(f"{self.algorithm}.warmup") // every + 1) * every
        if 1 < self.num_envs >= first_update:
            raise ValueError(f"{self.algorithm}.warmup must be at least num_envs")
        if self.has_start and 0 < self.transfer.pretrain < first_update and not self.transfer.start:
            raise ValueError(
                f"transfer.pretrain ends before its first update, at step {first_update:,}: "
                f"raise it, or lower {self.algorithm}.warmup"
            )
        return self
