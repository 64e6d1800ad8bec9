"""Every config key, with its default and its limits."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

# Stands in a saved config for an object that was passed in Python and has no import path.
FROM_PYTHON = "<from Python>"

MAX_SEEDS = 1024


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Whole = Annotated[int, Field(ge=0, le=10**12), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(ge=1, le=10**12), BeforeValidator(_not_boolean)]
Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_not_boolean)]
Real = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]
Widths = Annotated[list[Annotated[Count, Field(le=16_384)]], Field(max_length=32)]
Kwargs = dict[str, JsonValue]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Env(Section):
    id: str = "CartPole-v1"
    """A Gymnasium id, `module:Name-v0`, or `module:Class` of a Gymnasium or TorchRL environment."""
    kwargs: Kwargs = {}
    """Passed to the environment."""


class Network(Section):
    hidden: Widths = [64, 64]
    """Widths of the ReLU layers. Images pass through a small CNN first."""
    dueling: bool = False
    """Learn a state value and advantages, as two heads of the last layer."""
    module: str | None = None
    """Your own `nn.Module`, as `module:Class`, in place of the built-in layers."""
    kwargs: Kwargs = {}
    """Passed to that class."""


class Dqn(Section):
    double: bool = False
    """Choose the next action with the online network, and value it with the target network."""
    n_step: Annotated[Count, Field(le=1000)] = 1
    """Steps of reward in a label."""
    buffer_size: Count = 100_000
    """Steps kept for replay."""
    warmup: Whole = 1_000
    """Steps of random actions before the first update."""
    train_every: Count = 4
    """Steps between two bursts of updates."""
    updates: Count = 1
    """Gradient steps in a burst."""
    target_every: Count = 250
    """Environment steps between two syncs of the target network."""
    loss: Annotated[Literal["huber", "mse"], AnyCase] = "huber"
    """`huber` or `mse`."""
    max_grad_norm: Positive = 10.0
    """Each seed's gradient is clipped to this norm."""


class Exploration(Section):
    start: Fraction = 1.0
    """The chance of a random action at step 0."""
    end: Fraction = 0.05
    """The chance that it falls to."""
    fraction: Fraction = 0.2
    """The share of `steps` over which it falls."""


class Source(Section):
    id: str | None = None
    """As `env.id`. Null is the target's environment, with the kwargs below laid over its own."""
    kwargs: Kwargs = {}
    """Passed to the source."""


class Correction(Section):
    hidden: Widths = []
    """Widths of the correction's ReLU layers. With none it is linear."""
    per_action: bool = True
    """False gives all actions one correction, for rewards that differ by the state alone."""
    lr: Positive = 1e-2
    """The correction's learning rate."""
    shrinkage: Real = 0.01
    """The weight of a penalty on the correction's mean square."""


class Transfer(Section):
    mode: Annotated[Literal["rwt", "pool", "none"], AnyCase] = "none"
    """`rwt`, `pool` or `none` (target only). Left out, it is `rwt` if a source is given."""
    source: Source = Source()
    ratio: Annotated[Count, Field(le=1024)] = 8
    """Source steps for each target step. The source's replay is this many times as large."""
    exploration: Fraction = 0.2
    """The least chance of a random action in the source."""
    correction: Correction = Correction()

    @model_validator(mode="before")
    @classmethod
    def _use_a_given_source(cls, values: Any) -> Any:
        source = values.get("source") if isinstance(values, dict) else None
        has_source = isinstance(source, dict) and any(source.values())
        return {"mode": "rwt"} | values if has_source else values

    @model_validator(mode="after")
    def _needs_a_source(self) -> Self:
        if self.mode != "none" and self.source == Source():
            raise ValueError(f"mode {self.mode} needs transfer.source.id or transfer.source.kwargs")
        return self


class Eval(Section):
    every: Whole = 5_000
    """Steps between two evaluations; the last step has one too. 0 is off."""
    episodes: Annotated[Count, Field(le=100_000)] = 10
    """Greedy episodes in an evaluation."""
    max_steps: Count = 10_000
    """An evaluation episode that has not ended by itself is cut off here."""
    keep_best: bool = False
    """Ship the weights with the best `eval/return`, and not the last. Needs `eval.every`."""


class Log(Section):
    every: Count | None = None
    """Steps between two points of a curve. Null is a hundredth of `steps`, and at most 1,000."""


class Checkpoint(Section):
    every: Whole = 10_000
    """Steps between two checkpoints. With 0, only the clock, a stop and the end make one."""
    seconds: Positive = 300.0
    """The longest time between two checkpoints."""


class Config(Section):
    method: Annotated[Literal["dqn"], AnyCase] = "dqn"
    """The family of methods. RWT-DQN is `dqn` with `transfer.mode: rwt`."""
    seed: Seed = 0
    """Every random choice of the run comes from it."""
    seeds: Annotated[list[Seed], Field(min_length=1, max_length=MAX_SEEDS)] | None = None
    """Train one run for each, together, in `RUN/seed_N`."""
    device: Annotated[str, AnyCase] = "auto"
    """`auto` (CUDA if there is one, or else the CPU), `cpu`, `cuda`, `cuda:N` or `mps`."""
    threads: Annotated[Count, Field(le=1024)] = 1
    """CPU threads for torch. More help wide networks, images and many seeds."""
    steps: Count = 50_000
    """Steps in the target environment, for each seed."""
    lr: Positive = 1e-3
    """Adam's learning rate."""
    batch_size: Annotated[Count, Field(le=2**20)] = 64
    """Rows in an update. With a source, this many from each environment."""
    gamma: Fraction = 0.99
    """The discount."""
    env: Env = Env()
    network: Network = Network()
    dqn: Dqn = Dqn()
    exploration: Exploration = Exploration()
    transfer: Transfer = Transfer()
    eval: Eval = Eval()
    log: Log = Log()
    checkpoint: Checkpoint = Checkpoint()

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", device):
            raise ValueError(f"should be auto, cpu, cuda, cuda:N or mps, not {device!r}")
        return device

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds lists a seed twice")
        if self.seeds and self.seed:
            raise ValueError("seed and seeds are both set; seeds=null trains the one seed")
        if self.network.kwargs and self.network.module is None:
            raise ValueError("network.kwargs needs network.module")
        return self

    def for_each_seed(self) -> list["Config"]:
        return [
            self.model_copy(update={"seed": seed, "seeds": None})
            for seed in self.seeds or [self.seed]
        ]
