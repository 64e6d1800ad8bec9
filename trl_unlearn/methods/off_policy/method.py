"""Builds an agent that learns online from replay, with any sources and mentor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trl_unlearn.configs.agents import AgentConfig
from trl_unlearn.configs.off_policy import OffPolicyConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Job
from trl_unlearn.core.log import Log
from trl_unlearn.core.records import Batch, Steps
from trl_unlearn.core.state import State
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.methods.base import Context, StoredRun
from trl_unlearn.methods.off_policy.algorithms import (
    algorithm_of,
    describe_model,
    label_of,
    policy_in,
)
from trl_unlearn.methods.off_policy.members import Members, warn_if_too_short
from trl_unlearn.methods.off_policy.pretraining import SharedStart
from trl_unlearn.methods.rl.card import describe_agent
from trl_unlearn.methods.rl.method import AgentMethod
from trl_unlearn.methods.rl.online import OnlineTask, online_setup
from trl_unlearn.methods.rl.placing import on_the_faster_device
from trl_unlearn.methods.rl.stored import steps_in_replay
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.online import OnlineJob
from trl_unlearn.training.phase import Preparation
from trl_unlearn.training.runner import Setup


class OffPolicyMethod(AgentMethod[OffPolicyConfig]):
    """`method: dqn` or `sac`: one agent for each seed, trained by that algorithm."""

    policy = staticmethod(policy_in)

    def build(self, context: Context[OffPolicyConfig]) -> Setup:
        config, task = context.config, OnlineTask(context, describe_model)
        context, notice = _placed(context, task)
        members = Members(context, task.description, task.names, config.steps)
        start = SharedStart(context, task.codecs, task.sources) if config.has_start else None
        if start and config.exclude_users and config.transfer.start and start.has_people:
            raise UserError("exclude_users cannot reach what transfer.start learned from people")
        learner, size_key = members.learner, f"{config.algorithm}.buffer_size"
        data, selection = task.connect(members.builder, learner, members.policy, size_key)
        if context.folder is None:
            warn_if_too_short(config, members.schedule, config.steps)

        def take_start(job: Job) -> None:
            if start and start.weights and job.step == 0:
                members.start_from([start.weights] * len(context.seeds))
                learner.sync_target_network()

        def begin(folders: Sequence[RunFolder]) -> OnlineJob:
            for folder in folders:
                task.save_inputs(folder)
                if start:
                    start.save(folder)
            return OnlineJob(members.updates(data), selection)

        preparation = Preparation(start.phase, take_start) if start else None
        setup = online_setup(config, begin, label_of(config))
        return setup._replace(preparation=preparation, notice=notice, device=context.device)

    def describe(self, config: OffPolicyConfig, model: State) -> ModelDescription:
        return describe_agent(f"{algorithm_of(model).title} agent", config, model)

    def steps(self, run: StoredRun[AgentConfig]) -> Log:
        return steps_in_replay(run)


def _placed(context: Context[Any], task: OnlineTask) -> tuple[Context[Any], str]:
    config, codecs, algorithm = context.config, task.codecs, algorithm_of(task.description)

    def forward() -> None:
        made = task.description, [0], context.user_objects, torch.device("cpu")
        seen = np.zeros((1, codecs.observations.width), codecs.observations.dtype)
        action = np.zeros((1, *codecs.actions.shape), codecs.actions.dtype)
        step = Steps(seen, action, np.zeros(1, np.float32), np.zeros(1, np.float32), seen)
        algorithm.td_errors(algorithm.networks(*made), Batch.of_members([step]))

    schedule, rows = algorithm.schedule(config, codecs), config.batch_size * (1 + len(task.sources))
    steps = schedule.train_every / schedule.updates / config.num_envs
    return on_the_faster_device(context, forward, rows, steps)
