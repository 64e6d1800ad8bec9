"""The keys that every agent has, whatever it learns with."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from trl_unlearn.configs.common import (
    CheckpointSection,
    Count,
    Fraction,
    Kwargs,
    LogSection,
    Places,
    RunConfig,
    Section,
    StepFeatures,
    Whole,
    Wrappers,
    given_keys,
    usual_eval_every,
)
from trl_unlearn.configs.mentor import GateSection, MentorSection
from trl_unlearn.configs.transfer import SourcesSection


def paying_run(key: str, env_id: str | None, kwargs: Kwargs) -> dict[str, str]:
    """Return the reward run that the environment under `key` reads, if it reads one."""
    run = kwargs.get("run") if env_id == "trl_unlearn/LearnedReward-v0" else None
    return {f"{key}.kwargs.run": run} if isinstance(run, str) else {}


class EnvSection(Section):
    id: str = "CartPole-v1"
    """A Gymnasium id, `module:Name-v0`, or an environment's `module:Class` or `module:function`."""
    kwargs: Kwargs = {}
    """Passed to the environment."""
    wrappers: Wrappers = []
    """Gymnasium wrappers, innermost first: each `module:Class`, or `{module:Class: arguments}`."""


class ExplorationSection(Section):
    """The epsilon-greedy schedule."""

    start: Fraction = 1.0
    """The chance of a random action at step 0."""
    end: Fraction = 0.05
    """The final chance of a random action."""
    fraction: Fraction = 0.2
    """The share of `steps` over which that chance falls linearly."""


class EvalSection(Section):
    """When and how the agent is evaluated. The run's config fills in the keys that are null."""

    every: Whole = 0
    """Steps between evaluations; 0 is off. Null is `steps` / 20, or 0 if a person is the mentor."""
    episodes: Annotated[Count, Field(le=100_000)] = 10
    """Greedy episodes in an evaluation."""
    max_steps: Count = 10_000
    """An evaluation episode that has not ended by itself is cut off here."""
    keep_best: bool = False
    """Save the weights with the best `eval/return`, and not the last. Null is true for a `dqn`
    that is evaluated, unless it has a mentor or a `reward.run`."""


class LearnedRewardSection(Section):
    """A reward model to train on."""

    run: str | None = None
    """A reward model's run, whose scores replace training's rewards. Evaluation is unchanged."""
    features: StepFeatures = "next_observation"
    """The reward model's input, flattened: `next_observation` or `observation_action`."""


class SpeedSection(Section):
    """How environments are stepped and updates are launched."""

    batched: bool | None = None
    """Step all copies of CartPole, Pendulum, the grid or the track at once. Null: if faster."""
    workers: Annotated[Whole, Field(le=256)] = 0
    """Processes that step the copies of any other environment. With 0, the trainer steps them."""
    graphs: bool = False
    """Run updates and batched steps as CUDA graphs. Other devices ignore it."""


class ActingConfig(RunConfig):
    """The keys of every method that acts in an environment."""

    step_unit = "environment steps"
    derived_keys: ClassVar[tuple[str, ...]] = ("eval.every", "eval.keep_best")
    # Whether the method tends to lose what it had learned, and may save earlier weights instead.
    prefers_best: ClassVar[bool] = False

    threads: Annotated[Count, Field(le=1024)] = 1
    """CPU threads for torch. More help wide networks, images and many seeds."""
    steps: Count = 50_000
    """Steps in the target environment, for each seed."""
    roster: Places = None
    """The user of each episode, in order and repeated. Null is "0", "1", and so on, once each."""
    env: EnvSection = EnvSection()
    mentor: MentorSection = MentorSection()
    gate: GateSection = GateSection()
    eval: EvalSection = Field(EvalSection(), validate_default=True)
    log: LogSection = LogSection()
    checkpoint: CheckpointSection = CheckpointSection()

    def parent_runs(self) -> dict[str, str]:
        return paying_run("env", self.env.id, self.env.kwargs) | super().parent_runs()

    @classmethod
    def _evaluates_by_default(cls, mentor: MentorSection) -> bool:
        return not mentor.is_a_person  # An evaluation asks the mentor too.

    @field_validator("eval", mode="before")
    @classmethod
    def _eval_follows_steps(cls, section: Any, info: ValidationInfo) -> Any:
        if not isinstance(keys := given_keys(section), dict):
            return keys
        # A key with an error of its own is missing from `info.data`.
        steps, mentor = info.data.get("steps", 1), info.data.get("mentor", MentorSection())
        if keys.get("every") is None:
            every = usual_eval_every(steps) if cls._evaluates_by_default(mentor) else 0
            keys = keys | {"every": every}
        if keys.get("keep_best") is None:
            # A return with a mentor's help would favour the weights that ask the most.
            is_best = cls.prefers_best and keys["every"] not in (0, "0") and not mentor.is_given
            keys = keys | {"keep_best": is_best}
        return keys


class AgentConfig(ActingConfig):
    """The keys of every agent that learns from rewards."""

    derived_keys = (*ActingConfig.derived_keys, "transfer.mode")

    gamma: Fraction = 0.99
    """The discount."""
    reward: LearnedRewardSection = LearnedRewardSection()
    transfer: SourcesSection = SourcesSection()
    speed: SpeedSection = SpeedSection()

    def source_key(self, number: int) -> str:
        return f"transfer.sources.{number}" if self.transfer.sources else "transfer.source"

    def parent_runs(self) -> dict[str, str]:
        runs: dict[str, str | None] = {**super().parent_runs()}
        if self.value_of("transfer.has_start"):
            runs["transfer.start"] = self.value_of("transfer.start")
        for number, source in enumerate(self.transfer.used.values()):
            key = self.source_key(number)
            if source.is_logged:
                runs[f"{key}.run"] = source.run
            else:
                runs |= paying_run(key, source.id or self.env.id, source.kwargs)
        return {key: path for key, path in runs.items() if path is not None}

    @model_validator(mode="before")
    @classmethod
    def _a_learned_reward_keeps_the_last(cls, values: Any) -> Any:
        """Turn `keep_best` off by default if `eval/return` is not what the agent is trained for."""
        reward, keys = (given_keys(values.get(name, {})) for name in ("reward", "eval"))
        is_plain = isinstance(reward, dict) and isinstance(keys, dict)
        if is_plain and reward.get("run") is not None and keys.get("keep_best") is None:
            return values | {"eval": keys | {"keep_best": False}}
        return values

    @model_validator(mode="after")
    def _a_gate_needs_a_mentor(self) -> Self:
        is_default = (self.mentor, self.gate) == (MentorSection(), GateSection())
        if not (self.mentor.is_given or is_default):
            raise ValueError("the keys under mentor and gate need mentor.id or mentor.run")
        if self.mentor.is_given and (self.speed.batched or self.speed.workers):
            raise ValueError(
                "a mentor is asked between steps: unset speed.batched and speed.workers"
            )
        return self
