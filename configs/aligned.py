"""The keys of `method: aligned`: an agent that trains in a simulator, aligned with a log."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from trl_unlearn.configs.agents import ExplorationSection
from trl_unlearn.configs.common import AnyCase, Count, Fraction, Positive, Real, Section, Whole
from trl_unlearn.configs.dqn import DqnSection, NetworkSection
from trl_unlearn.configs.from_log import FromLogConfig
from trl_unlearn.configs.off_policy import LayersSection
from trl_unlearn.configs.sac import SacSection
from trl_unlearn.configs.transfer import TransferSection

# What a run with neither a log nor a simulator shows itself on.
EXAMPLE_SOURCE = "Pendulum-v1"
EXAMPLE_TARGET = {
    "id": "trl_unlearn/ShiftedTask-v0",
    "kwargs": {"task": EXAMPLE_SOURCE, "physics": {"g": 14, "m": 1.6}},
}


class SimulatorSection(TransferSection):
    """`transfer`, which names the simulator."""

    curved_features: Annotated[Whole, Field(le=512)] = 0
    """Random sines that the gap may use. More coefficients mean more retraining, or more noise."""
    survey: Annotated[Count, Field(ge=256, le=10**6)] = 16_384
    """Steps of random play in the simulator, which give the gap its scales and features."""


class RoundingSection(Section):
    retrain_share: Annotated[Positive, Field(le=1)] = 0.002
    """The gap's grid is coarse enough that about this share of people would cause retraining."""
    rounding_error: Fraction = 0.2
    """But rounding may change the gap by only this share of its size, and the reward by a
    quarter of this share of its spread. With 0 it is not rounded."""


class GapPrivacySection(Section):
    epsilon: Annotated[Positive, Field(ge=0.01, le=1000)] | None = None
    """Each person's budget, from 0.01 to 1,000. Null is not private."""
    delta: Annotated[Real, Field(gt=0, lt=1)] | None = None
    """Null is 1e-7. Keep it below one over the number of people."""
    lifetime_epsilon: Positive | None = None
    """The most that all fits may spend together, as deletions retrain. Null is 5 times epsilon."""
    unit: Annotated[Literal["user"], AnyCase] = "user"
    """What is protected: all of one person's rows."""


class AlignedConfig(FromLogConfig):
    """An agent that people reach only through the gap between their log and a simulator."""

    step_unit = "steps of training in the simulator"
    may_outlast_a_deletion = True
    derived_keys = (*FromLogConfig.derived_keys, "env.id", "transfer.source.id")

    method: Annotated[Literal["aligned"], AnyCase] = "aligned"
    algorithm: Annotated[Literal["auto", "dqn", "sac"], AnyCase] = "auto"
    """What learns in the simulator. `auto` is `dqn` for discrete actions, and else `sac`."""
    exploration: ExplorationSection = ExplorationSection()
    network: NetworkSection = NetworkSection()
    dqn: DqnSection = DqnSection()
    sac: SacSection = SacSection()
    transfer: SimulatorSection = SimulatorSection()
    unlearning: RoundingSection = RoundingSection()
    privacy: GapPrivacySection = GapPrivacySection()

    @property
    def repeats_itself(self) -> bool:
        return self.device == "auto" or not self.speed.graphs

    def for_actions(self, are_discrete: bool) -> Self:
        """Return it with the algorithm that these actions call for, unless one is named."""
        usual = "dqn" if are_discrete else "sac"
        if (algorithm := usual if self.algorithm == "auto" else self.algorithm) == "dqn":
            return self.model_copy(update={"algorithm": algorithm})
        layers = LayersSection(**self.network.model_dump(exclude={"dueling", "cnn"}))
        return self.model_copy(update={"algorithm": algorithm, "network": layers})

    @classmethod
    def _usual_under_align(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {}

    @model_validator(mode="before")
    @classmethod
    def _has_an_example(cls, values: Any) -> Any:
        data, env, transfer = (values.get(name) or {} for name in ("data", "env", "transfer"))
        if not all(isinstance(each, dict) for each in (data, env, transfer)):
            return values
        source = transfer.get("source") or {}
        is_named = not isinstance(source, dict) or source.get("id") or transfer.get("sources")
        if is_named or data.get("path") is not None or env.get("id") is not None:
            return values
        named = transfer | {"source": source | {"id": EXAMPLE_SOURCE}}
        return values | {"env": env | EXAMPLE_TARGET, "transfer": named}

    @model_validator(mode="after")
    def _people_reach_only_the_gap(self) -> Self:
        transfer = self.transfer
        if len(transfer.given) != 1 or any(each.is_logged for each in transfer.given.values()):
            raise ValueError("method aligned needs one simulator: set transfer.source.id")
        if transfer.mode != "align":
            raise ValueError("method aligned takes transfer.mode=align, with no guard or ratio")
        if transfer.has_start or transfer.adapt:
            raise ValueError(
                "method aligned trains in the aligned simulator from nothing: raise steps, and "
                "unset transfer.start, transfer.pretrain and transfer.adapt"
            )
        if self.holds_out:
            raise ValueError("method aligned holds no one out: give `eval --data` other people")
        if self.data.path is None and self.env.id is None:
            raise ValueError("method aligned needs data.path, or an env.id to log random play in")
        return self
