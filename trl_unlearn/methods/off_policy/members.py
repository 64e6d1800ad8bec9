"""An algorithm's parts for members that train together: a run's seeds, or its shards."""

import logging
from collections.abc import Sequence
from typing import Any

from trl_unlearn.agents.masking import masked
from trl_unlearn.agents.nn.units import Units
from trl_unlearn.configs.off_policy import OffPolicyConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import Rows
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.off_policy.algorithms import algorithm_of
from trl_unlearn.methods.rl.experience import ExperienceBuilder
from trl_unlearn.training.best_model import ModelSelection
from trl_unlearn.training.clock import Clock
from trl_unlearn.training.experience import OnlineExperience
from trl_unlearn.training.online import OnlineJob
from trl_unlearn.training.source_sampler import SourceSampler
from trl_unlearn.training.update_schedule import DataSources, GradientSteps, UpdateSchedule

logger = logging.getLogger(__name__)


class Members:
    """The networks that `description` calls for, their learner, and the builder of their data.

    Each member plans its exploration for `steps` steps. Replay holds the last `capacity`, by
    default the algorithm's buffer size. `starts` has any pretrained weights, one for each member.
    """

    def __init__(
        self,
        context: Context[Any],
        description: State,
        names: Sequence[str],
        steps: int,
        capacity: int | None = None,
        starts: Sequence[State] = (),
        offline: bool = False,
    ) -> None:
        config, seeds, device = context.config, context.seeds, context.device
        self.algorithm = algorithm = algorithm_of(description)
        self._description, codecs = description, Codecs.from_description(description["spaces"])
        self.schedule = schedule = algorithm.schedule(config, codecs)
        self.networks = algorithm.networks(description, seeds, context.user_objects, device)
        self.start_from(starts)
        self._has_start = config.has_start
        self.learner = algorithm.learner(config, self.networks, offline=offline)
        greedy = algorithm.policy(self.networks, codecs, training=True)
        self.policy = masked(greedy, codecs.observations)
        in_target = algorithm.exploration(config, self.policy, codecs, steps, in_source=False)
        in_source = algorithm.exploration(config, self.policy, codecs, steps, in_source=True)
        capacity = capacity or min(schedule.buffer_size, steps + config.transfer.adapt)
        self._context, self._offline = context, offline
        self.builder = ExperienceBuilder(
            *(config, codecs, device, seeds, names, in_target, in_source),
            *(capacity, schedule.n_step, self.restart if config.has_start else None),
        )

    def updates(self, data: DataSources) -> GradientSteps:
        units = features if isinstance(features := self.networks.features, Units) else None
        return GradientSteps(self.learner, data, self.schedule, units, self._has_start)

    def job(
        self, target: OnlineExperience | Rows, samplers: Sequence[SourceSampler] = (), step: int = 0
    ) -> OnlineJob:
        """Return a job that trains them on this data, without evaluating them."""
        data = self.builder.data_sources(self.learner, target, samplers)
        selection = ModelSelection(self.learner, self._description, len(data.names))
        return OnlineJob(self.updates(data), selection, step=step)

    def restart(self, member: int) -> None:
        """Give a member the weights that it would have had without a start."""
        context, algorithm = self._context, self.algorithm
        made = self._description, [context.seeds[member]], context.user_objects, context.device
        fresh = algorithm.learner(context.config, algorithm.networks(*made), offline=self._offline)
        kept = self.learner.member_state(member)["optimisers"]  # All share their count of steps.
        self.learner.load_member_state(member, fresh.member_state(0) | {"optimisers": kept})

    def start_from(self, starts: Sequence[State]) -> None:
        """Overwrite each member's weights with its pretrained ones."""
        for member, weights in enumerate(starts):
            for views in self.algorithm.start_weights(self.networks, member):
                copy_into(views, weights)


def warn_if_too_short(config: OffPolicyConfig, schedule: UpdateSchedule, steps: int) -> None:
    if not schedule.updates_by(Clock(steps, config.transfer.adapt).ticks(steps)):
        keys = f"{config.algorithm}.warmup and {config.algorithm}.train_every"
        logger.warning("the run ends before any update: see %s", keys)
