"""The keys that `method: sharded` and `method: logged` add to those of their algorithm."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from trl_unlearn.configs.common import AnyCase, Count, Real, Section, Whole
from trl_unlearn.configs.from_log import FromLogConfig
from trl_unlearn.configs.off_policy import OffPolicyConfig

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
    def repeats_itself(self) -> bool:
        """With graphs or batched steps, speed comes first. Only the CPU then repeats a shard."""
        return self.device == "auto" or not (self.speed.graphs or self.speed.batched)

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


class LoggedConfig(FromLogConfig, ShardedConfig):
    """A sharded ensemble, trained offline on a log."""

    step_unit = "updates"
    derived_keys = (*ShardedConfig.derived_keys, "env.id")
    later_keys = ShardedConfig.later_keys | {"data.lost_rewards": []}

    method: Annotated[Literal["logged"], AnyCase] = "logged"  # type: ignore[assignment]
    weight_decay: Real = 0.5
    """AdamW's weight decay, without which a shard learns the noise in its few rows."""
    conservatism: Real = 0.5
    """For `dqn` alone, the weight of a penalty on the values of actions that were not logged."""
    unlearning: SlicesSection = SlicesSection()

    @property
    def slices(self) -> int:
        return self.unlearning.slices

    def shard_steps(self, steps: int) -> int:
        """Return all of `steps`: no environment is stepped, so there is nothing to share."""
        return steps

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
