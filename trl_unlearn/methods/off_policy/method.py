"""Builds an agent that learns online from replay, with any sources and mentor."""

from collections.abc import Iterator

import torch

from trl_unlearn.agents.policy import training_policy
from trl_unlearn.configs.agents import AgentConfig
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.log import Log
from trl_unlearn.core.state import State
from trl_unlearn.methods.base import Context, StoredRun
from trl_unlearn.methods.off_policy.dqn import build_learner, train_frequency
from trl_unlearn.methods.off_policy.pretraining import Pretraining, SharedStart
from trl_unlearn.methods.rl.earlier_runs import steps_in_replay
from trl_unlearn.methods.rl.method import AgentMethod
from trl_unlearn.methods.rl.networks import build_network, describe_model, greedy_policy
from trl_unlearn.methods.rl.online import open_parts
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.training.runner import Setup
from trl_unlearn.training.update_schedule import GradientSteps

LABELS = {
    "rwt": "RWT-DQN",
    "pool": "pooled DQN",
    "darc": "DARC",
    "finetune": "fine-tuned DQN",
    "none": "DQN",
}


class OffPolicyMethod(AgentMethod[DqnConfig]):
    title = "DQN agent"

    def build(self, context: Context[DqnConfig]) -> Setup:
        config, user_objects = context.config, context.user_objects
        parts = open_parts(context, min(config.dqn.buffer_size, config.steps), context.device)
        codecs, device, start = parts.builder.codecs, parts.builder.device, None
        description = describe_model(config, codecs)
        network = build_network(description, parts.seeds, user_objects).to(device)
        learner, policy = (
            build_learner(config, network),
            training_policy(network, codecs.observations),
        )
        if config.has_start:
            pretraining = Pretraining(config, description, user_objects, device)
            start = SharedStart(config, pretraining, parts.sources, context.folder)
            if config.exclude_users and config.transfer.start and start.has_people:
                raise UserError(
                    "exclude_users cannot reach what transfer.start learned from people"
                )

        def pretraining_work() -> Iterator[None]:
            if start:
                yield from start.applied_to(network, len(parts.seeds))
                learner.sync_target_network()

        supervised = parts.supervise(policy)
        target, data_sources = parts.experience(policy, supervised)
        update_phase = GradientSteps(learner, data_sources, train_frequency(config, codecs))
        label = LABELS[config.transfer.mode]
        return parts.setup(
            label, description, update_phase, target, policy, supervised, start, pretraining_work()
        )

    def policy(self, model: State, user_objects: UserObjects, device: torch.device) -> Policy:
        return greedy_policy(model, user_objects, device)

    def steps(self, run: StoredRun[AgentConfig]) -> Log:
        return steps_in_replay(run)
