"""The keys that every agent has, whatever it learns with."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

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
    every: Whole = 5_000
    """Steps between two evaluations; the last step has one too. 0 is off."""
    episodes: Annotated[Count, Field(le=100_000)] = 10
    """Greedy episodes in an evaluation."""
    max_steps: Count = 10_000
    """An evaluation episode that has not ended by itself is cut off here."""
    keep_best: bool = False
    """Save the weights with the best `eval/return`, and not the last. Needs `eval.every`."""


class LearnedRewardSection(Section):
    """A reward model to train on."""

    run: str | None = None
    """A reward model's run, whose scores replace training's rewards. Evaluation is unchanged."""
    features: StepFeatures = "next_observation"
    """The reward model's input, flattened: `next_observation` or `observation_action`."""


class SpeedSection(Section):
    """How environments are stepped and updates are launched."""

    batched: bool | None = None
    """Step all copies of CartPole, the grid or the track at once. Null does so if it is faster."""
    workers: Annotated[Whole, Field(le=256)] = 0
    """Processes that step the copies of any other environment. With 0, the trainer steps them."""
    graphs: bool = False
    """Run updates and batched steps as CUDA graphs. Other devices ignore it."""


class ActingConfig(RunConfig):
    """The keys of every method that acts in an environment."""

    step_unit = "environment steps"

    threads: Annotated[Count, Field(le=1024)] = 1
    """CPU threads for torch. More help wide networks, images and many seeds."""
    steps: Count = 50_000
    """Steps in the target environment, for each seed."""
    roster: Places = None
    """The user of each episode, in order and repeated. Null is "0", "1", and so on, once each."""
    env: EnvSection = EnvSection()
    mentor: MentorSection = MentorSection()
    gate: GateSection = GateSection()
    eval: EvalSection = EvalSection()
    log: LogSection = LogSection()
    checkpoint: CheckpointSection = CheckpointSection()

    def parent_runs(self) -> dict[str, str]:
        return paying_run("env", self.env.id, self.env.kwargs) | super().parent_runs()


class AgentConfig(ActingConfig):
    """The keys of every agent that learns from rewards."""

    derived_keys: ClassVar[tuple[str, ...]] = ("transfer.mode",)

    gamma: Fraction = 0.99
    """The discount."""
    exploration: ExplorationSection = ExplorationSection()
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
