"""Exports the agent of a log with named columns, and says what of people its files then hold."""

import json
import keyword
from collections.abc import Iterator
from dataclasses import replace

import torch

from trl_unlearn.agents.action_module import ActionModule
from trl_unlearn.agents.named_agent import TensorColumns
from trl_unlearn.configs.from_log import FromLogConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.masks import MASK
from trl_unlearn.core.personal import CROWD, PersonalPart
from trl_unlearn.core.state import State
from trl_unlearn.data.encoding import Code
from trl_unlearn.data.log_schema import COLUMNS, LogSchema
from trl_unlearn.exporting import usage
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.exporting.facts import UNSEEN
from trl_unlearn.exporting.markdown import code
from trl_unlearn.exporting.programs import EXAMPLE_ROWS, Port, Program
from trl_unlearn.exporting.writing import ExportTarget
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.methods.rl.programs import policy_program

# The card's example has variables of these names.
TAKEN = {"action", MASK, "numpy", "observation", "onnxruntime", "policy", "session", "torch"}
# What an export that needs this package reads of `data`, to predict from a file.
READING_KEYS = {"columns", "day_first", "decimal", "ignore", "user_column"}
FOLDING = (
    "Categories are listed in lower case (Unicode NFC, Python's `casefold`, single spaces), with "
    "yes and true as 1, and no and false as 0. The empty one is a missing cell. Unless its "
    "column is in `data.categories`, a number is in its shortest form, and an ISO date is its days "
    "since 1970."
)


def export_named(
    run: StoredRun[FromLogConfig],
    model: State,
    policy: Policy,
    codecs: Codecs,
    target: ExportTarget,
) -> str:
    """Write the model and its `columns.json`, and return the card's text on their use."""
    schema = LogSchema(**model[COLUMNS])
    kinds = {each["kind"] for each in schema.features.values()}
    if not codecs.observations.has_gaps:
        parts = [target.write_program(policy_program(policy, codecs))]
    elif kinds and "words" not in kinds:
        parts = [target.write_program(_program(policy, codecs, schema))]
        parts += [FOLDING] * ("category" in kinds)
    else:
        target.refuse_onnx()
        data = run.config.data.model_dump(mode="json", include=READING_KEYS)
        settings = {"method": model["method"], "data": data | {"path": "not exported"}}
        target.write_loadable(run.folder, model, settings)
        row = {name: "some words" if text else 0.0 for name, text in schema.encoder.kinds.items()}
        reason = "it reads free text" if kinds else "it has no input to trace"
        mask = f", action_mask={[1] * len(schema.actions)}" * codecs.observations.appends_mask
        parts = [usage.package_usage(reason, f"action = model.act({row!r}{mask})")]
    columns = [
        {"name": name} | ({"categories": each["values"]} if "values" in each else {})
        for name, each in schema.features.items()
    ]
    listed = {"columns": columns, "actions": schema.actions, "history": schema.history}
    listed |= {"action_columns": schema.entries} if schema.entries else {}
    (target.folder / "columns.json").write_text(json.dumps(listed, indent=2) + "\n")
    parts += [usage.names("Columns", list(schema.features))] * bool(kinds)
    title = "The action's entries" if schema.entries else "Actions"
    return "\n\n".join([*parts, usage.names(title, [*map(str, schema.entries or schema.actions)])])


def _program(policy: Policy, codecs: Codecs, schema: LogSchema) -> Program:
    module = TensorColumns(ActionModule(policy, codecs), schema)
    shape = (schema.history,) * (schema.history > 1)
    inputs = [_port(at, *feature, shape) for at, feature in enumerate(schema.features.items())]
    cells = (torch.zeros(EXAMPLE_ROWS, *shape, dtype=port.dtype) for port in inputs)
    example, call = [dict(zip(schema.features, cells, strict=True))], "action = policy(observation"
    masks = []
    if size := codecs.observations.mask_size:
        inputs.append(Port(MASK, torch.bool, (size,), "True for each legal action"))
        masks, call = [torch.ones(EXAMPLE_ROWS, size, dtype=torch.bool)], f"{call}, {MASK}"
    meaning, call = "The action, as the log has it", f"{call})"
    if any(isinstance(each, str) for each in schema.actions):
        meaning = "The action's place, from 0, among the actions below and in `columns.json`"
        call += f"\nwords = [{schema.actions!r}[at] for at in action]"
    dtype = module.answers.dtype
    output = Port("action", dtype, (len(schema.entries),) * (len(schema.entries) > 1), meaning)
    return Program("policy", module, (*example, *masks), inputs, [output], call)


def _port(at: int, name: str, own: Code, shape: tuple[int, ...]) -> Port:
    is_usable = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    is_free = is_usable and name not in TAKEN and not name.startswith("column_")
    meaning = f"The column {code(name)}" + ", oldest row first" * bool(shape)
    dtype = torch.float64
    if own["kind"] == "category":
        listed = usage.names("The categories", own["values"]).removesuffix(".")
        dtype = torch.int64
        meaning += f", as its category's place from 0, or -1 for another. {listed}"
    else:
        meaning += ". NaN is a missing cell, and a date is its days since 1970"
    return Port(name if is_free else f"column_{at}", dtype, shape, meaning)


def describe_named(about: ModelDescription, model: State) -> ModelDescription:
    """Add to an agent's card what follows from its columns."""
    schema, limits = LogSchema(**model[COLUMNS]), list(about.limits)
    listed = [name for name, each in schema.features.items() if "values" in each]
    if Codecs.from_description(model["spaces"]).observations.has_gaps:
        limits = ["A row has the columns under Use, in the units of the log.", UNSEEN, *limits[3:]]
    if listed:
        limits.append("A category that it does not list counts as none of those that it does.")
    if schema.history > 1:
        limits.append(
            f"It reads the last {schema.history} rows. If there are fewer, repeat the first."
        )
    summaries = [*about.summaries, *["the names of the actions"] * bool(schema.actions)]
    summaries += [f"the categories of the columns {', '.join(map(code, listed))}"] * bool(listed)
    return replace(about, limits=limits, summaries=summaries)


def rare_values(model: State) -> Iterator[PersonalPart]:
    """Yield each list of categories or actions that has one which few people share."""
    few = f"that may be those of fewer than {CROWD} people"
    for name, own in model[COLUMNS]["features"].items():
        if own.get("is_personal"):
            yield f"values of the column {name!r} {few}", (COLUMNS, "features", name, "values")
    if model[COLUMNS]["has_rare_actions"]:
        yield f"actions {few}", (COLUMNS, "actions")
