"""Builds a tabular or kernel agent, which plans afresh on all its steps."""

from collections.abc import Iterator

import torch

from trl_unlearn.agents.planning.plans import PlanPolicy
from trl_unlearn.configs.agents import AgentConfig
from trl_unlearn.configs.planners import PlannerConfig
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.log import Log
from trl_unlearn.core.memory import require_memory
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.state import State
from trl_unlearn.envs.models import scorable_model
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.methods.base import Context, StoredRun
from trl_unlearn.methods.planner.model import (
    build_blueprint,
    build_planner,
    bytes_to_plan,
    describe_planner,
    shipped_policy,
)
from trl_unlearn.methods.rl.card import describe_agent, gate_parts
from trl_unlearn.methods.rl.earlier_runs import steps_in_replay
from trl_unlearn.methods.rl.method import AgentMethod
from trl_unlearn.methods.rl.online import open_parts
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.training.regret import Regret
from trl_unlearn.training.runner import Setup
from trl_unlearn.training.update_schedule import Replanning

LABELS = {"rwt": "RWT-Q", "pool": "pooled Q", "none": "Q"}
KEYED_BY_STATES = {
    "cells": "the states that people were in, by which its table is keyed",
    "kernel": "some of the states that people were in, which are its kernel's landmarks",
}


class PlannerMethod(AgentMethod[PlannerConfig]):
    def build(self, context: Context[PlannerConfig]) -> Setup:
        config = context.config
        parts = open_parts(context, config.steps, torch.device("cpu"))
        builder, members, every = parts.builder, len(parts.seeds), config.planner.every
        description = describe_planner(config, builder.codecs)
        logged = sum(len(s.experience) for s in parts.sources if isinstance(s.experience, Log))
        rows = logged + config.steps * (1 + builder.lanes(parts.sources))
        size = bytes_to_plan(description, rows, members)
        require_memory(
            size, builder.device, "a plan (see steps, transfer.ratio and kernel.landmarks)"
        )

        blueprint = build_blueprint(description)
        planner = build_planner(config, blueprint, members)
        hopeful, greedy = (PlanPolicy(blueprint, planner.plans, each) for each in (True, False))
        supervised = parts.supervise(greedy)
        target, data_sources = parts.experience(hopeful, supervised)
        update_phase = Replanning(planner, data_sources, every, config.steps - config.steps % every)
        known = scorable_model(parts.targets.first)
        regret = known and Regret(*known, builder.codecs.observations, members)
        label = f"{config.method} {LABELS[config.transfer.mode]}"
        return parts.setup(
            label, description, update_phase, target, greedy, supervised, regret=regret
        )

    def policy(self, model: State, user_objects: UserObjects, device: torch.device) -> Policy:
        return shipped_policy(model)

    def steps(self, run: StoredRun[AgentConfig]) -> Log:
        return steps_in_replay(run)

    def describe(self, config: PlannerConfig, model: State) -> ModelDescription:
        return describe_agent(f"{config.method.capitalize()} agent", config, model)

    def personal_parts(self, model: State) -> Iterator[PersonalPart]:
        """List any gate, and each basis with its coefficients, which say what was done there."""
        yield from gate_parts(model)
        for stage, _expert, _rows, basis, *_ in model["stages"]:
            if description := KEYED_BY_STATES.get(model["bases"][basis]["kind"]):
                for name in model["weights"]:
                    if name.startswith(f"bases.{basis}.") or name == f"greedy.{stage}.detail":
                        yield description, ("weights", name)
