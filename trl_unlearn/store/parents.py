"""The keys of a config that name other runs."""

import functools
import operator
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from trl_unlearn.configs.agents import ActingConfig, AgentConfig, EnvSection
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.configs.transfer import TransferSection

# It names an export, and not a run, so `lineage` traces it apart from the others.
BACKBONE = "reward.backbone"
PAID_BY_A_RUN = "trl_unlearn/LearnedReward-v0"

SomeConfig = TypeVar("SomeConfig", bound=Config)


def parents_named(config: Config) -> dict[str, str]:
    """The path of each run that it reads, by a dotted key in which a list's item is its number."""
    return {key: path for key, path in _candidates(config) if isinstance(path, str)}


def backbone_named(config: Config) -> str | None:
    return config.reward.backbone if isinstance(config, BayesConfig | RewardConfig) else None


def _candidates(config: Config) -> Iterator[tuple[str, Any]]:
    if not isinstance(config, ActingConfig | NoisyConfig):
        return
    yield "env.kwargs.run", _paying_run(config.env)
    if isinstance(config, ActingConfig):
        yield "mentor.run", config.mentor.run
    if not isinstance(config, AgentConfig):
        return
    yield "reward.run", config.reward.run
    transfer = config.transfer
    if isinstance(transfer, TransferSection) and transfer.has_start:
        yield "transfer.start", transfer.start
    for number, source in enumerate(transfer.used.values()):
        key = source_key(config, number)
        if source.is_logged:
            yield f"{key}.run", source.run
        elif (source.id or config.env.id) == PAID_BY_A_RUN:
            yield f"{key}.kwargs.run", source.kwargs.get("run")


def _paying_run(env: EnvSection) -> Any:
    return env.kwargs.get("run") if env.id == PAID_BY_A_RUN else None


def source_key(config: AgentConfig, number: int) -> str:
    return f"transfer.sources.{number}" if config.transfer.sources else "transfer.source"


def pays_rewards(key: str) -> bool:
    return key == "reward.run" or key.endswith(".kwargs.run")


def with_paths(config: SomeConfig, paths: Mapping[str, Path]) -> SomeConfig:
    if not paths:
        return config
    values = config.model_dump()
    for key, path in paths.items():
        *sections, name = (int(part) if part.isdecimal() else part for part in key.split("."))
        functools.reduce(operator.getitem, sections, values)[name] = str(path)  # type: ignore[arg-type,index]
    return config.model_validate(values)  # type: ignore[return-value]
