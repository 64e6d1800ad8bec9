"""What each method hands to the trainer."""

from collections.abc import Callable
from typing import NamedTuple

from trl_unlearn.core.interfaces import Job
from trl_unlearn.training.run_folder import RunFolder
from trl_unlearn.training.trainer import Schedule


class Setup(NamedTuple):
    """`furnish` writes what a folder needs just once. `libraries` get their versions noted."""

    job: Job
    schedule: Schedule
    label: str
    furnish: Callable[[RunFolder], None] = lambda _folder: None
    libraries: tuple[str, ...] = ()
