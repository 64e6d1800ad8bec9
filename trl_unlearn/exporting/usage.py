"""The part of a card that says what goes in, what comes out, and how to load the model."""

from collections.abc import Sequence

from trl_unlearn.core.version import VERSION
from trl_unlearn.exporting.markdown import code
from trl_unlearn.exporting.programs import Port, Program, tensors_in

MOST_NAMES = 30
ONLY_DIFFERENCES = "Only differences between rewards mean anything"


def package_usage(reason: str, call: str) -> str:
    return (
        f"**This model needs `trl_unlearn`** {VERSION} or later, since {reason}.\n\n"
        f'```python\nimport trl_unlearn\n\nmodel = trl_unlearn.load(".")\n{call}\n```'
    )


def program_usage(program: Program, file: str) -> str:
    loading = _onnx(program, file) if file.endswith(".onnx") else _pt2(program, file)
    return "\n\n".join(
        [
            "Inputs, for any number `n` of rows. Their values are not checked:",
            _listed(program.inputs),
            "Outputs:",
            _listed(program.outputs),
            "```python\n" + "\n".join(loading) + "\n```",
        ]
    )


def names(what: str, given: Sequence[str]) -> str:
    rest = f" and {len(given) - MOST_NAMES:,} more" if len(given) > MOST_NAMES else ""
    return f"{what}, in order: {', '.join(map(code, given[:MOST_NAMES]))}{rest}."


def _dtype(port: Port) -> str:
    return str(port.dtype).removeprefix("torch.")


def _listed(ports: Sequence[Port]) -> str:
    return "\n".join(
        f"- `{port.name}`, {_dtype(port)} `[{', '.join(map(str, ['n', *port.shape]))}]`: "
        f"{port.meaning}."
        for port in ports
    )


def _example_inputs(program: Program, library: str) -> list[str]:
    """Return a line of code for each input, which together make a valid batch of one."""
    lines = []
    for port, example in zip(program.inputs, tensors_in(program.example), strict=True):
        made = f"zeros({[1, *port.shape]}"
        if example.any():
            made = f"asarray({example[:1].tolist()}"
        lines.append(f"{port.name} = {library}.{made}, dtype={library}.{_dtype(port)})")
    return lines


def _pt2(program: Program, file: str) -> list[str]:
    ports = iter(program.inputs)

    def written(nest: object) -> str:
        if isinstance(nest, dict):
            return "{" + ", ".join(f"{key!r}: {written(part)}" for key, part in nest.items()) + "}"
        if isinstance(nest, tuple):
            return "(" + " ".join(f"{written(part)}," for part in nest) + ")"
        return next(ports).name

    first = program.example[0]
    order = "  # Keep this order."  # Torch checks a dict's shapes by position.
    return [
        "import torch\n",
        f'{program.name} = torch.export.load("{file}").module()',
        *_example_inputs(program, "torch"),
        *([f"observation = {written(first)}{order}"] if isinstance(first, dict | tuple) else []),
        program.call,
    ]


def _onnx(program: Program, file: str) -> list[str]:
    inputs = ", ".join(f'"{port.name}": {port.name}' for port in program.inputs)
    return [
        "import numpy\nimport onnxruntime\n",
        f'session = onnxruntime.InferenceSession("{file}")',
        *_example_inputs(program, "numpy"),
        f"[{', '.join(port.name for port in program.outputs)}] = session.run(None, {{{inputs}}})",
    ]
