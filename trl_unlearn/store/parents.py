"""The keys of a config that name other runs."""

import functools
import operator
from collections.abc import Mapping
from pathlib import Path

from trl_unlearn.configs.common import SomeConfig

# This key names an export, not a run, so `lineage` traces it separately.
BACKBONE = "reward.backbone"


def pays_rewards(key: str) -> bool:
    return key == "reward.run" or key.endswith(".kwargs.run")


def with_paths(config: SomeConfig, paths: Mapping[str, Path]) -> SomeConfig:
    if not paths:
        return config
    values = config.model_dump()
    for key, path in paths.items():
        *sections, name = (int(part) if part.isdecimal() else part for part in key.split("."))
        functools.reduce(operator.getitem, sections, values)[name] = str(path)  # type: ignore[arg-type,index]
    return config.model_validate(values)
