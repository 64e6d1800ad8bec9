"""Saves a program as an ONNX file."""

from pathlib import Path

import torch

from trl_unlearn.core.errors import UserError
from trl_unlearn.exporting.programs import Program, first_line, quietly, tensors_in, traced

try:
    import onnxruntime
    from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass
except ImportError as missing:
    raise UserError("ONNX needs the extra `onnx`: pip install 'trl_unlearn[onnx]'") from missing


def save_onnx(program: Program, path: Path) -> None:
    exported, names = traced(program), [port.name for port in program.inputs]
    try:
        with quietly("torch.onnx", "onnxscript", "onnx_ir"):
            converted = torch.onnx.export(
                exported,
                input_names=names,
                output_names=[port.name for port in program.outputs],
                verbose=False,
            )
            assert converted is not None
            ClearMetadataAndDocStringPass()(converted.model)
            contents = converted.model_proto.SerializeToString()
        # Run it once: the converter can emit operators that no runtime has for their dtype.
        arrays = (tensor.numpy() for tensor in tensors_in(program.example))
        session = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
        session.run(None, dict(zip(names, arrays, strict=True)))
    except Exception as error:
        raise UserError(
            f"this model has no ONNX form ({first_line(error.__cause__ or error)}): "
            "leave out --format"
        ) from error
    path.write_bytes(contents)
