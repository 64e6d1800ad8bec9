"""Describes a planner for its model file, and reads that description."""

import numpy as np

from trl_unlearn.agents.nn.networks import of_expert
from trl_unlearn.agents.planning.bases import (
    GaussianBasis,
    Linear,
    RidgeBasis,
    TabularBasis,
    is_one_category,
)
from trl_unlearn.agents.planning.plans import PlanSpec, Stage
from trl_unlearn.configs.planners import KernelConfig, PlannerConfig
from trl_unlearn.core.codecs import Codecs, ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.state import State

MAX_FEATURES = 1024
# In typical rewards.
DEFAULT_BONUS = 0.01


def describe_planner(config: PlannerConfig, codecs: Codecs) -> State:
    codec, transfer, correction = codecs.observations, config.transfer, config.transfer.correction
    _ = codecs.actions.count  # It refuses continuous actions.
    _require_fitting(config, codec)
    landmarks, bases = 256, {"trend": {"kind": "linear"}, "base": State(kind="cells")}
    if isinstance(config, KernelConfig):
        landmarks = config.kernel.landmarks
        bases["base"] = {"kind": "kernel", **config.kernel.model_dump()}

    bonus, is_relative = config.planner.bonus, config.planner.relative_bonus
    base = (
        "base",
        config.planner.ridge,
        DEFAULT_BONUS if bonus is None else bonus,
        is_relative or bonus is None,
    )
    stages, sources = {}, len(transfer.given) if transfer.mode == "rwt" else 0
    for at in range(sources):
        is_table = correction.kind == "linear" and is_one_category(codec)
        kind = "cells" if is_table else correction.kind
        shape = {"bandwidth": correction.bandwidth, "landmarks": landmarks}
        bases["correction"] = {"kind": kind, **(shape if kind == "kernel" else {})}
        stages[of_expert("base", at)] = Stage(at, at, *base)
        second = Stage(at, "target", "correction", correction.ridge, correction.bonus, is_relative)
        stages[of_expert("correction", at)] = second
    if transfer.is_guarded or not sources:
        stages["alone"] = Stage(sources, "pooled" if transfer.mode == "pool" else "target", *base)
    return {
        "method": config.method,
        "spaces": codecs.description,
        "bases": bases,
        **({"standardise": True} if config.standardise else {}),
        "stages": [[name, *stage] for name, stage in stages.items()],
    }


def _require_fitting(config: PlannerConfig, codec: ObservationCodec) -> None:
    if not isinstance(config, KernelConfig) and not codec.is_category.all():
        raise UserError("a table needs discrete observations: use method=kernel, or the config dqn")
    if codec.feature_count > MAX_FEATURES and not is_one_category(codec):
        raise UserError(
            f"an observation has {codec.feature_count:,} features, and method {config.method} "
            f"takes up to {MAX_FEATURES:,}: use the config dqn"
        )
    bandwidths = {"transfer.correction.bandwidth": config.transfer.correction.bandwidth}
    if isinstance(config, KernelConfig):
        bandwidths["kernel.bandwidth"] = config.kernel.bandwidth
    for key, given in bandwidths.items():
        if isinstance(given, list) and len(given) != codec.size:
            raise UserError(f"{key} has {len(given)} entries, and an observation {codec.size}")


def build_plan_spec(description: State) -> PlanSpec:
    codecs = Codecs.from_description(description["spaces"])
    codec = codecs.observations
    has_units = ~codec.is_category & description.get("standardise", False)

    def basis(shape: State) -> RidgeBasis:
        if shape["kind"] == "kernel":
            return GaussianBasis(shape["bandwidth"], shape["landmarks"], has_units)
        return Linear(codec, has_units) if shape["kind"] == "linear" else TabularBasis()

    return PlanSpec(
        {name: basis(shape) for name, shape in description["bases"].items()},
        {name: Stage(*stage) for name, *stage in description["stages"]},
        codecs.actions.count,
        bool(has_units.any()),
    )


def bytes_to_plan(description: State, rows: int, members: int) -> int:
    """Estimate the memory: one member's features and values, and every member's Gram matrices."""
    codecs = Codecs.from_description(description["spaces"])
    codec, actions = codecs.observations, codecs.actions.count
    linear = 1 if is_one_category(codec) else codec.feature_count
    widths = [shape.get("landmarks", linear) for shape in description["bases"].values()]
    states = float(rows)
    if codec.is_category.all():
        counts = [leaf.counts for leaf in codec.leaves if leaf.counts is not None]
        states = min(states, float(np.concatenate(counts).prod(dtype=float)))
    stages = len(description["stages"])
    grams = (members + 2) * stages * actions * max(widths) ** 2
    return 8 * int((states + rows) * sum(widths) + 4 * stages * states * actions + grams)
