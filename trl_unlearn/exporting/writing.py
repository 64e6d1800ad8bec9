"""Writes a model into an export's folder: as a program, or in a form that needs this package."""

import shutil
from pathlib import Path
from typing import NamedTuple

import torch
import yaml

from trl_unlearn.core.errors import UserError
from trl_unlearn.core.state import State, save_state
from trl_unlearn.core.stored import verify_folder
from trl_unlearn.exporting import usage
from trl_unlearn.exporting.programs import Program, save_pt2
from trl_unlearn.store.origins import Origin
from trl_unlearn.store.run_folder import RunFolder

CPU = torch.device("cpu")


class ExportTarget(NamedTuple):
    """An export's new folder, its `format` (such as pt2), and the run that it comes from."""

    folder: Path
    format: str
    origin: Origin

    def write_program(self, program: Program) -> str:
        """Trace and save a module, and return the card's text on its use."""
        path = self.folder / f"{program.name}.{self.format}"
        if self.format == "onnx":
            from trl_unlearn.exporting.onnx_files import save_onnx

            save_onnx(program, path)
        else:
            save_pt2(program, path)
        return usage.program_usage(program, path.name)

    def refuse_onnx(self) -> None:
        if self.format == "onnx":
            raise UserError("a model that reads text has no ONNX form: leave out --format")

    def write_loadable(self, run: RunFolder, model: State, settings: State) -> None:
        """Save only what `load` needs, and not the run's config, which names files and people."""
        exported = RunFolder(self.folder)
        save_state(exported.model, model)
        exported.config.write_text(yaml.safe_dump(settings), encoding="utf-8")
        if "reward" in settings:
            verify_folder(run.backbone)
            shutil.copytree(run.backbone, exported.backbone)
