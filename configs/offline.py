"""The keys of the algorithms that learn from a log alone, `bc` and `iql`."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from trl_unlearn.configs.common import AnyCase, Count, Real, Section
from trl_unlearn.configs.off_policy import OffPolicyConfig


class OfflineConfig(OffPolicyConfig):
    """What both have. They are no methods of their own, but the shards of `logged`."""

    @model_validator(mode="after")
    def _has_a_log_alone(self) -> Any:
        if self.method != "logged":
            raise ValueError(f"{self.algorithm} learns from a log: train `exact_logged`")
        if self.transfer.used or self.has_start:
            raise ValueError(f"{self.algorithm} takes no source: train `exact_dqn_logged` for that")
        return self


class BcConfig(OfflineConfig):
    """Behaviour cloning."""

    algorithm: Annotated[Literal["bc"], AnyCase] = "bc"
    """Behaviour cloning: the agent takes the action that the log most likely would."""


class IqlSection(Section):
    expectile: Annotated[Real, Field(ge=0.5, lt=1)] = 0.7
    """0.5 values the log's own policy. Nearer to 1, it values the best of the logged actions."""
    beta: Real = 3.0
    """An action counts e^beta times as much for each typical advantage. With 0, it clones."""
    n_step: Annotated[Count, Field(le=1000)] = 3
    """Steps of reward in a TD target."""


class IqlConfig(OfflineConfig):
    """Implicit Q-learning."""

    algorithm: Annotated[Literal["iql"], AnyCase] = "iql"
    """Implicit Q-learning: cloning that favours the logged actions which did better."""
    iql: IqlSection = IqlSection()
