"""All that a method in another package needs. docs/architecture.md shows how to write one."""

from trl_unlearn.configs.common import Count, Real, RunConfig, Section
from trl_unlearn.core.interfaces import Job, Metrics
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
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.runner import Setup, starting
from trl_unlearn.training.trainer import Schedule

__all__ = [
    "Context",
    "Count",
    "EvalOptions",
    "ExportTarget",
    "InputCopy",
    "Job",
    "Method",
    "Metrics",
    "ModelDescription",
    "NumericRows",
    "Port",
    "Program",
    "Real",
    "RunConfig",
    "RunFolder",
    "Schedule",
    "Section",
    "Setup",
    "StoredRun",
    "TableMethod",
    "TableSection",
    "UserFile",
    "starting",
    "with_means",
]
