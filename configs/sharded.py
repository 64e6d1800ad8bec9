"""The keys that `method: sharded` and `method: logged` add to those of their algorithm."""

from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from trl_unlearn.configs.agents import EnvSection
from trl_unlearn.configs.common import AnyCase, Count, DataPath, Real, Section, Whole
from trl_unlearn.configs.logs import LastRowKey, LogTableKeys, Names
from trl_unlearn.configs.off_policy import OffPolicyConfig
from trl_unlearn.configs.transfer import LostRewards
from trl_unlearn.core.log_keys import LogKeys
from trl_unlearn.core.people import is_held_out

DEFAULT_SNAPSHOTS = 16
MAX_SNAPSHOT_FILES = 100_000


class ShardsSection(Section):
    shards: Annotated[Count, Field(le=1024)] = 8
    """Independent learners that the users are split among."""
    snapshot_every: Count | None = None
    """Steps between two snapshots, which a deletion rewinds to. Null is a sixteenth of `steps`."""
    pretrain: Whole = 0
    """As `transfer.pretrain`, but each seed trains its own start. That key takes priority."""
    planned_steps: Count | None = None
    """The `steps` that defaults and schedules are based on. `resume --steps` sets it."""


class ShardedConfig(OffPolicyConfig):
    """An ensemble of agents, each trained online on its own shard of the users."""

    prefers_best = False

    method: Annotated[Literal["sharded"], AnyCase] = "sharded"
    unlearning: ShardsSection = ShardsSection()

    @property
    def training_device(self) -> str:
        """`auto` means the CPU: only it repeats a shard bit for bit, as an audit needs."""
        return "cpu" if self.device == "auto" else self.device

    @property
    def planned_steps(self) -> int:
        return self.unlearning.planned_steps or self.steps

    def lengthening(self, steps: int) -> dict[str, Any]:
        return {"steps": steps, "unlearning.planned_steps": self.planned_steps}

    @property
    def snapshot_every(self) -> int:
        return self.unlearning.snapshot_every or -(-self.planned_steps // DEFAULT_SNAPSHOTS)

    @property
    def eval_every(self) -> int:
        """`eval.every`, rounded up to a snapshot."""
        return -(-self.eval.every // self.snapshot_every) * self.snapshot_every

    @property
    def has_start(self) -> bool:
        return super().has_start or (self.transfer.mode != "none" and self.unlearning.pretrain > 0)

    @property
    def slices(self) -> int:
        """The number of groups in which logged users join a shard."""
        return 1

    def shard_steps(self, steps: int) -> int:
        """Return one shard's share of `steps`, which is equal whatever users the shards have."""
        return -(-steps // self.unlearning.shards)

    @classmethod
    def _usual_under_align(cls, values: dict[str, Any]) -> dict[str, Any]:
        keys = values.get("unlearning")
        has_own = isinstance(keys, dict) and keys.get("pretrain")
        return {} if has_own else super()._usual_under_align(values) | {"adapt": 0}

    @model_validator(mode="after")
    def _can_forget(self) -> Self:
        if self.transfer.adapt:
            raise ValueError("shards take no transfer.adapt: raise their updates instead")
        if self.mentor.demonstrations is not None:
            raise ValueError(
                "mentor.demonstrations would reach every shard: give them as transfer.source.path"
            )
        if self.eval.keep_best:
            raise ValueError(
                "eval.keep_best would let one shard's people choose the others' weights"
            )
        if self.steps // self.snapshot_every * self.unlearning.shards > MAX_SNAPSHOT_FILES:
            raise ValueError(
                f"a run may have {MAX_SNAPSHOT_FILES:,} snapshots: raise unlearning.snapshot_every"
            )
        return self


class SlicesSection(ShardsSection):
    slices: Annotated[Count, Field(le=1024)] = 8
    """A shard's people join in this many groups, one at each of the first snapshots."""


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


class LoggedConfig(ShardedConfig):
    """A sharded ensemble, trained offline on a log."""

    step_unit = "updates"
    derived_keys = (*ShardedConfig.derived_keys, "env.id")
    later_keys = ShardedConfig.later_keys | {"data.lost_rewards": []}

    method: Annotated[Literal["logged"], AnyCase] = "logged"  # type: ignore[assignment]
    weight_decay: Real = 0.5
    """AdamW's weight decay, without which a shard learns the noise in its few rows."""
    conservatism: Real = 0.5
    """For `dqn` alone, the weight of a penalty on the values of actions that were not logged."""
    env: OptionalEnvSection = OptionalEnvSection()
    data: LoggedDataSection = LoggedDataSection()
    unlearning: SlicesSection = SlicesSection()

    @property
    def slices(self) -> int:
        return self.unlearning.slices

    def shard_steps(self, steps: int) -> int:
        """Return all of `steps`: no environment is stepped, so there is nothing to share."""
        return steps

    @property
    def holds_out(self) -> bool:
        return bool(self.data.test_path or self.data.test_share)

    @property
    def arrivals(self) -> list[int]:
        """The steps after which a slice or an added batch joins."""
        rounds = [*range(self.slices), *(self.round_at(each.step) for each in self.data.added)]
        return [each * self.snapshot_every for each in rounds]

    def round_at(self, step: int) -> int:
        """Return the number of snapshot periods that have begun by `step`."""
        return -(-step // self.snapshot_every)

    @model_validator(mode="before")
    @classmethod
    def _generates_in_cartpole(cls, values: Any) -> Any:
        data, env = values.get("data") or {}, values.get("env") or {}
        is_plain = isinstance(data, dict) and isinstance(env, dict)
        if is_plain and data.get("path") is None and env.get("id") is None:
            return values | {"env": env | {"id": "CartPole-v1"}}
        return values

    @model_validator(mode="after")
    def _uses_the_whole_log(self) -> Self:
        if self.mentor.is_given:
            raise ValueError("method logged takes no mentor, since it takes no steps")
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
        if self.transfer.ratio_method == "known" and not self.env.id:
            raise ValueError("a known density ratio needs env.id")
        if any(self.round_at(each.step) >= self.round_at(self.steps) for each in self.data.added):
            raise ValueError("data.added has a batch that would never join: raise steps")
        if self.unlearning.slices > self.round_at(self.steps):
            raise ValueError(
                "unlearning.slices is more than the snapshots, so some people would never join: "
                "lower it, or raise steps"
            )
        return self
