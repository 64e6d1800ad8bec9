"""What each method hands to the trainer."""

from collections.abc import Callable
from typing import NamedTuple

from trl_unlearn.configs.agents import ActingConfig
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.core.interfaces import Job
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.trainer import Schedule


class Setup(NamedTuple):
    """`furnish` is called with each seed's folder in turn, and writes what it needs just once.

    `libraries` get their versions noted. `notice` is shown before the progress bar, which would
    overwrite a question to a person.
    """

    job: Job
    schedule: Schedule
    label: str
    save_inputs: Callable[[RunFolder], None] = lambda _folder: None
    libraries: tuple[str, ...] = ()
    notice: str = ""
    has_bar: bool = True


def plain_schedule(config: ActingConfig | NoisyConfig, usual_log_every: int) -> Schedule:
    return Schedule(
        steps=config.steps,
        log_every=config.log.every or usual_log_every,
        eval_every=config.eval.every,
        checkpoint_every=config.checkpoint.period,
        checkpoint_share=config.checkpoint.share,
        checkpoint_seconds=config.checkpoint.seconds,
    )


def online_schedule(config: ActingConfig) -> Schedule:
    return plain_schedule(config, min(1000, max(1, config.steps // 100)))
