"""An algorithm's parts for members that train together: a run's seeds, or its shards."""

import logging
from collections.abc import Sequence

from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.off_policy.algorithms import algorithm_named, algorithm_of
from trl_unlearn.methods.rl.experience import ExperienceBuilder
from trl_unlearn.training.update_schedule import UpdateSchedule

logger = logging.getLogger(__name__)


class Members:
    """Holds the networks that `description` calls for, and the builder of their experience.

    Each member plans its exploration for `steps` steps, and replays the last `capacity`.
    """

    def __init__(
        self,
        context: Context[DqnConfig],
        description: State,
        names: Sequence[str],
        steps: int,
        capacity: int,
    ) -> None:
        config, seeds, device = context.config, context.seeds, context.device
        algorithm, codecs = (
            algorithm_of(description),
            Codecs.from_description(description["spaces"]),
        )
        self.algorithm, self.schedule = algorithm, algorithm.schedule(config, codecs)
        self.networks = algorithm.networks(description, seeds, context.user_objects, device)
        self.policy = algorithm.policy(self.networks, codecs, training=True)
        self.builder = ExperienceBuilder(
            config,
            codecs,
            device,
            seeds,
            names,
            algorithm.exploration(config, self.policy, codecs, steps, in_source=False),
            algorithm.exploration(config, self.policy, codecs, steps, in_source=True),
            capacity,
            self.schedule.n_step,
        )

    def start_from(self, starts: Sequence[State]) -> None:
        """Overwrite each member's weights with its pretrained ones."""
        for member, weights in enumerate(starts):
            for views in self.algorithm.start_weights(self.networks, member):
                copy_into(views, weights)


def schedule_of(config: DqnConfig, codecs: Codecs) -> UpdateSchedule:
    return algorithm_named(config.algorithm).schedule(config, codecs)


def warn_if_too_short(config: DqnConfig, schedule: UpdateSchedule, steps: int) -> None:
    if not schedule.updates_by(steps):
        keys = f"{config.algorithm}.warmup and {config.algorithm}.train_every"
        logger.warning("the run ends before any update: see %s", keys)
