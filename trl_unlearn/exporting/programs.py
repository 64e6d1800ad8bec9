"""Traces a module with `torch.export`, and saves it with no pickle and no local path."""

import io
import json
import logging
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trl_unlearn.core.errors import UserError

# `torch.export` would treat a batch size of 0 or 1 as a constant.
EXAMPLE_ROWS = 2


@dataclass(frozen=True)
class Port:
    """One input or output tensor of a program. `shape` leaves out the batch axis."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    meaning: str


@dataclass(frozen=True)
class Program:
    """A module to export, with `example` arguments and the Python `call` that its card shows.

    `inputs` and `outputs` list the tensors in `example` and in the result, depth first.
    """

    name: str
    module: nn.Module
    example: tuple[Any, ...]
    inputs: list[Port]
    outputs: list[Port]
    call: str


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    parts = nest.values() if isinstance(nest, dict) else nest
    return [tensor for part in parts for tensor in tensors_in(part)]


@contextmanager
def quietly(*loggers: str) -> Iterator[None]:
    """Silence warnings and these loggers, through which the exporters print pages of detail."""
    levels = {each: each.level for each in map(logging.getLogger, loggers)}
    try:
        for each in levels:
            each.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for each, level in levels.items():
            each.setLevel(level)


def first_line(error: BaseException) -> str:
    line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {line:.200}"


def traced(program: Program) -> torch.export.ExportedProgram:
    shapes: Any = torch.export.ShapesCollection()
    rows = torch.export.Dim("n")
    for tensor in tensors_in(program.example):
        shapes[tensor] = {0: rows}
    module = program.module.eval().requires_grad_(False)
    try:
        with quietly("torch.export", "torch._export", "torch.fx"), torch.no_grad():
            exported = torch.export.export(
                module,
                program.example,
                dynamic_shapes=shapes,
                # Otherwise torch 2.11 refuses a reshape, unable to prove that min(n, 2n) is n.
                prefer_deferred_runtime_asserts_over_guards=True,
            )
            # What is deferred would fail only in use, and ONNX would drop it.
            for count in (1, 3):
                exported.module()(*_with_rows(program.example, count))
    except Exception as error:
        raise UserError(
            f"torch.export cannot trace the network ({first_line(error)}); its forward must not "
            "branch on a tensor's values or on the number of rows"
        ) from error
    exported.example_inputs = None  # They would be pickled.
    for module in exported.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            _tidy(module)
    return exported


def _with_rows(example: Any, count: int) -> Any:
    return tree_map_only(torch.Tensor, lambda each: torch.cat([each[:1]] * count), example)


def _tidy(module: torch.fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        node.meta.pop("stack_trace", None)  # It has local paths, and the user's source.
        # Each cast would otherwise refuse any dtype but the example's.
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            module.graph.erase_node(node)
    module.recompile()


def save_pt2(program: Program, path: Path) -> None:
    exported, buffer = traced(program), io.BytesIO()
    with quietly():
        torch.export.save(exported, buffer)
    path.write_bytes(buffer.getbuffer())  # Torch's own writer gives no OSError on a full disk.
    if pickled_members(path):
        raise UserError(
            "the network holds an object that torch.export can only pickle, such as a subclass "
            "of Tensor; use plain tensors"
        )


def pickled_members(path: Path) -> list[str]:
    """List the archive's members that `torch.export.load` would unpickle."""
    found = []
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith("_config.json"):
                payloads = json.loads(archive.read(member))["config"].values()
                found += [each["path_name"] for each in payloads if each["use_pickle"]]
            elif member.filename.endswith((".pt", ".pkl")) and member.file_size:
                found.append(member.filename)
    return found
