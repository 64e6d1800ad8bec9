"""The keys of every agent whose target task is a log of people's episodes."""

from functools import partial
from typing import Annotated, Self

from pydantic import Field, model_validator

from trl_unlearn.configs.agents import EnvSection
from trl_unlearn.configs.common import Count, DataPath, Real, Section
from trl_unlearn.configs.logs import LastRowKey, LogTableKeys, Names
from trl_unlearn.configs.off_policy import OffPolicyConfig
from trl_unlearn.configs.transfer import LostRewards
from trl_unlearn.core.log_keys import LogKeys
from trl_unlearn.core.people import is_held_out


class OptionalEnvSection(EnvSection):
    id: str | None = None  # type: ignore[assignment]
    """The environment for the spaces and evaluation. Null takes the spaces from the file."""


class AddedSection(Section):
    """A batch from `add`, and the step at which it joins. It may list its own lost rewards."""

    path: DataPath | None
    step: Count
    lost_rewards: LostRewards | None = None


class LoggedDataSection(LogTableKeys):
    path: DataPath | None = None
    """The logged episodes. Null logs random play in `env.id`, or else in CartPole-v1."""
    test_path: DataPath | None = None
    """Other people's episodes, from which the agent's return is estimated as it trains."""
    test_share: Annotated[Real, Field(le=0.9)] = 0.0
    """The share of the people who are held out for that, chosen by a hash of their ids."""
    added: Annotated[list[AddedSection], Field(max_length=10_000)] = []
    """Later batches, each a `path` and the `step` at which it joins. `add` writes these."""
    user_column: str | None = "user_id"
    """The column of user ids. Null says that the file has no ids."""
    ignore: Names = []
    """Columns that are not features."""
    categories: Names = []
    """Features that are text as it stands, even where they look like numbers."""
    last_row: LastRowKey = None
    """An episode's unmarked last row: `terminated`, or `truncated` (null, if others are marked)."""
    history: Annotated[Count, Field(le=256)] = 1
    """How many of a person's rows an observation stacks, the present one included."""
    lost_rewards: LostRewards | None = None
    """Rewards that mark a lost one, whose steps are left out. Null stops at one like -9999."""
    actions: Annotated[Count, Field(le=10_000)] | None = None
    """How many actions there are, without `env.id`. Null is one more than the largest logged."""
    continuous: bool = False
    """The action is an amount, even if it is always whole or takes at most 100 values."""
    standardise: bool = True
    """False leaves the observations unscaled, whatever `standardise` says."""
    generated_episodes: Annotated[Count, Field(le=10**7)] = 2_000
    """Episodes to log without a `path`, one for each person."""

    @property
    def keys(self) -> LogKeys:
        own = self.model_dump(include={"ignore", "categories", "last_row", "history"})
        own["is_estimated"] = partial(is_held_out, self.test_share) if self.test_share else None
        return self.log_keys("data", is_continuous=self.continuous or None, **own)


class FromLogConfig(OffPolicyConfig):
    """An agent that takes no steps in its target."""

    env: OptionalEnvSection = OptionalEnvSection()
    data: LoggedDataSection = LoggedDataSection()

    @property
    def holds_out(self) -> bool:
        return bool(self.data.test_path or self.data.test_share)

    def round_at(self, step: int) -> int:
        """Return the round of training in which a batch that is added at `step` joins."""
        return step

    @model_validator(mode="after")
    def _reads_a_log(self) -> Self:
        if self.mentor.is_given:
            raise ValueError(f"method {self.method} takes no mentor, since it takes no steps")
        if self.reward.run is not None:
            raise ValueError("reward.run: a log has its rewards")
        if self.roster is not None:
            raise ValueError("roster: a log says who came")
        if self.env.wrappers and not self.env.id:
            raise ValueError("env.wrappers needs env.id: a log is read as it is")
        if self.data.lost_rewards and self.data.path is None and not self.data.added:
            raise ValueError("data.lost_rewards is for the file in data.path")
        if self.data.path is None and (self.data.keys.names_columns or self.data.history > 1):
            raise ValueError("data.columns and the like describe a file: set data.path")
        if self.data.test_path and (self.data.test_share or self.data.path is None):
            raise ValueError("data.test_path needs data.path, and takes no data.test_share")
        if self.data.continuous and (self.data.actions or self.data.columns.actions):
            raise ValueError("data.continuous is for actions that are not counted or listed")
        if self.data.actions and self.env.id:
            raise ValueError("data.actions is for a run without env.id, which has its own")
        for key, source in self.transfer.used.items():
            if not (source.is_logged or source.id or self.env.id):
                raise ValueError(f"a source needs {key}.id or env.id")
        return self
