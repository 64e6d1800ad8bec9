"""Builds a tabular or kernel agent, which plans afresh on all its steps."""

import logging
from collections.abc import Iterator

import numpy as np
import torch

from trl_unlearn.agents.masking import masked
from trl_unlearn.agents.planning.planner import RidgePlanner
from trl_unlearn.agents.planning.plans import PlanPolicy
from trl_unlearn.configs.agents import AgentConfig
from trl_unlearn.configs.planners import PlannerConfig
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.log import Log
from trl_unlearn.core.memory import require_memory
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.state import State, as_arrays, nested
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.methods.base import Context, StoredRun
from trl_unlearn.methods.planner.model import build_plan_spec, bytes_to_plan, describe_planner
from trl_unlearn.methods.rl.card import describe_agent, gate_parts
from trl_unlearn.methods.rl.evaluators import exact_model
from trl_unlearn.methods.rl.experience import ExperienceBuilder, epsilon_greedy, source_copies
from trl_unlearn.methods.rl.method import AgentMethod
from trl_unlearn.methods.rl.online import OnlineTask, online_setup
from trl_unlearn.methods.rl.stored import steps_in_replay
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.training.online import OnlineJob
from trl_unlearn.training.regret import Regret
from trl_unlearn.training.runner import Setup, starting
from trl_unlearn.training.update_schedule import Replanning

logger = logging.getLogger(__name__)

LABELS = {"rwt": "RWT-Q", "pool": "pooled Q", "none": "Q"}
KEYED_BY_STATES = {
    "cells": "the states that people were in, by which its table is keyed",
    "kernel": "some of the states that people were in, which are its kernel's landmarks",
}


class PlannerMethod(AgentMethod[PlannerConfig]):
    """`method: tabular` and `method: kernel`, for discrete actions."""

    def build(self, context: Context[PlannerConfig]) -> Setup:
        config, task = context.config, OnlineTask(context, describe_planner)
        codecs, members, every = task.codecs, len(context.seeds), config.planner.every
        logged = sum(len(s.experience) for s in task.sources if isinstance(s.experience, Log))
        rows = logged + config.steps * (1 + source_copies(config, task.sources))
        size, cpu = bytes_to_plan(task.description, rows, members), torch.device("cpu")
        require_memory(size, cpu, "a plan (see steps, transfer.ratio and kernel.landmarks)")

        spec = build_plan_spec(task.description)
        trust = np.ones(spec.experts)  # The sources start with even weights.
        trust[-1] = not config.transfer.is_guarded
        codec = codecs.observations
        planner = RidgePlanner(spec, members, config.planner.horizon, trust / trust.sum(), codec)
        optimistic, greedy = (
            masked(PlanPolicy(spec, planner.plans, each), codec) for each in (True, False)
        )
        in_target, in_source = (
            epsilon_greedy(config, optimistic, codecs, config.steps, every, each)
            for each in (False, True)
        )
        builder = ExperienceBuilder(
            config, codecs, cpu, context.seeds, task.names, in_target, in_source, config.steps
        )
        data, selection = task.connect(builder, planner, greedy, "steps")
        if context.folder is None and every > config.steps:
            logger.warning("the run ends before any plan: see planner.every")
        updates = Replanning(planner, data, every, config.steps - config.steps % every)
        known = exact_model(task.targets.own)
        regret = known and Regret(*known, codec, members)
        job = OnlineJob(updates, selection, regret=regret)
        label = f"{config.method} {LABELS[config.transfer.mode]}"
        return online_setup(config, starting(job, task.save_inputs), label)

    def policy(self, model: State, user_objects: UserObjects, device: torch.device) -> Policy:
        plans = [as_arrays(nested(model["weights"]))]
        return PlanPolicy(build_plan_spec(model), plans, optimistic=False)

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
