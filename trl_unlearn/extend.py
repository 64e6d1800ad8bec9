"""All that a method in another package needs. docs/architecture.md shows how to write one."""

from trl_unlearn.configs.common import (
    CheckpointSection,
    Count,
    LogSection,
    Places,
    Real,
    RunConfig,
    Section,
)
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Job, Metrics
from trl_unlearn.core.people import UserFilter
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.state import State
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.exporting.programs import Port, Program
from trl_unlearn.exporting.writing import ExportTarget
from trl_unlearn.methods.base import (
    Context,
    EvalOptions,
    InputCopy,
    Method,
    StoredRun,
    UserFile,
    with_means,
)
from trl_unlearn.methods.tables import NumericRows, TableMethod, TableSection
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.runner import Setup, starting
from trl_unlearn.training.trainer import Schedule

__all__ = [
    "CheckpointSection",
    "Context",
    "Count",
    "EvalOptions",
    "ExportTarget",
    "InputCopy",
    "Job",
    "LogSection",
    "Method",
    "Metrics",
    "ModelDescription",
    "NumericRows",
    "PersonalPart",
    "Places",
    "Port",
    "Program",
    "Real",
    "RunConfig",
    "RunFolder",
    "Schedule",
    "Section",
    "Setup",
    "State",
    "StoredRun",
    "TableMethod",
    "TableSection",
    "UserError",
    "UserFile",
    "UserFilter",
    "UserObjects",
    "starting",
    "with_means",
]
