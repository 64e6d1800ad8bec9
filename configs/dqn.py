"""The keys of `method: dqn`, with their defaults and limits."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from trl_unlearn.configs.common import (
    AnyCase,
    Checkpoint,
    Count,
    Fraction,
    Kwargs,
    Log,
    Places,
    Positive,
    Real,
    RunConfig,
    Section,
    Whole,
    Widths,
)

# Stands in a saved config for an object that was passed in Python and has no import path.
FROM_PYTHON = "<from Python>"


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


class DqnConfig(RunConfig):
    method: Annotated[Literal["dqn"], AnyCase] = "dqn"
    """The family of methods. RWT-DQN is `dqn` with `transfer.mode: rwt`."""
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
    roster: Places = None
    """Whose each episode is, in order and over again. Null is "0", "1", and so on, once each."""
    env: Env = Env()
    network: Network = Network()
    dqn: Dqn = Dqn()
    exploration: Exploration = Exploration()
    transfer: Transfer = Transfer()
    eval: Eval = Eval()
    log: Log = Log()
    checkpoint: Checkpoint = Checkpoint()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.network.kwargs and self.network.module is None:
            raise ValueError("network.kwargs needs network.module")
        return self
