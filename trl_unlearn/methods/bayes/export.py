"""Exports a Bayesian model, and says what its files then hold."""

import json
import os
from collections.abc import Iterator

from trl_unlearn.bayes.models import Model
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.core.personal import CROWD, PersonalPart, value_at
from trl_unlearn.core.state import State
from trl_unlearn.exporting import usage
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.exporting.facts import UNSEEN, data_source, token_limit
from trl_unlearn.exporting.markdown import code
from trl_unlearn.exporting.writing import CPU, ExportTarget
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.methods.bayes.program import bayes_program, describe_columns
from trl_unlearn.methods.bayes.specs import network_maker
from trl_unlearn.store.mentions import config_texts

POINTS = "inducing points that lie near single people's rows"
POSTERIOR = "a posterior off which a row can be read, where an input sets few people apart"


def export_bayes(run: StoredRun[BayesConfig], model: State, target: ExportTarget) -> str:
    config = run.config
    fitted = Model.from_state(model, network_maker(config, run.user_objects, CPU), CPU)
    encoder, reads_texts = fitted.frame.encoder, config.reward.backbone is not None
    if not _needs_package(model, config):
        text = target.write_program(bayes_program(fitted))
    else:
        target.refuse_onnx()
        keys = {
            "method": True,
            "network": True,
            "data": {"categories", "scaling", "decimal", "day_first", "columns", "tool_calls"},
            "model": {"task"},
        }
        settings = config.model_dump(mode="json", include=keys)  # type: ignore[arg-type]
        row = ["some words" if is_text else 0.0 for is_text in encoder.kinds.values()]
        call = f"mean, std = model.predict([{row!r}], return_std=True)  # Raw cells."
        if reads_texts:
            settings["reward"] = {"backbone": "backbone", "max_length": config.reward.max_length}
            call = 'mean, std = model.score(["A response."], ["Its prompt."], return_std=True)'
        target.write_loadable(run.folder, model, settings)
        text = usage.package_usage("it reads free text", call)
        if module := config.network.module:
            text += f"\n\nIt also imports {code(module)}, with the arguments in `config.yaml`."
    if fitted.frame.has_votes:
        return text
    columns = json.dumps(describe_columns(encoder), indent=2)
    (target.folder / "columns.json").write_text(columns + "\n")
    listed = {"Columns": list(encoder.columns), "Classes from 0": encoder.classes}
    return "\n\n".join([text, *(usage.names(*each) for each in listed.items() if each[1])])


def describe_bayes(config: BayesConfig, model: State) -> ModelDescription:
    kind, columns = "the rows of a table", model["frame"]["encoder"]["columns"].values()
    limits = [f"A row has exactly {len(columns):,} columns, in the units of the training data."]
    if any("values" in each for each in columns):
        limits.append("A category that it does not list counts as none of those that it does.")
    if any("reach" in each for each in columns):
        limits.append("A number far outside its column's usual range is read as missing.")
    if config.reward.backbone:
        kind, limits = "votes between two texts", [token_limit(config.reward.max_length)]
    elif config.has_votes:
        kind = "votes between two responses"
    arguments = (section[name] for _, section, name in config_texts(config.network.kwargs))
    names_a_file = _needs_package(model, config) and any(map(_is_path, arguments))
    return ModelDescription(
        "Bayesian model",
        [data_source(kind, config.data.path)],
        [*limits, UNSEEN],
        summaries=list(_summaries(model["frame"])),
        personal=["the name of a file, in network.kwargs"] if names_a_file else [],
        forgets="by taking their rows out of the posterior, exactly where the model allows it",
    )


def _summaries(frame: State) -> Iterator[str]:
    columns, target = frame["encoder"]["columns"], frame["encoder"]["target"]
    if listed := [name for name, each in columns.items() if "values" in each]:
        yield f"the categories of the columns {', '.join(map(code, listed))}"
    if "values" in target:
        yield "the names of the classes"
    if any(each.get("is_scaled") for each in (*columns.values(), target)):
        yield "each column's mean and spread"
    if "the inducing points" in frame["tuned"]:
        yield "the inducing points, which were fitted to the training rows"


def _is_path(text: str) -> bool:
    return text.startswith(("/", "./", "../", "~")) or os.path.exists(text)  # noqa: PTH110


def _needs_package(model: State, config: BayesConfig) -> bool:
    """Whether the model reads free text, which an exported program's tensors cannot hold."""
    columns = model["frame"]["encoder"]["columns"].values()
    return bool(config.reward.backbone) or any(each["kind"] == "words" for each in columns)


def personal_parts(model: State) -> Iterator[PersonalPart]:
    frame, encoder = model["frame"], model["frame"]["encoder"]
    codes = {f"the column {name!r}": ("columns", name) for name in encoder["columns"]}
    for label, keys in (codes | {"the target": ("target",)}).items():
        if (code := value_at(encoder, keys)).get("is_personal"):
            description = (
                f"the mean and spread of {label}, which may come from fewer than {CROWD} people"
                if code["kind"] == "number"
                else f"values of {label} that may be those of fewer than {CROWD} people"
            )
            for name in sorted(code.keys() & {"values", "names", "centre", "factor"}):
                yield description, ("frame", "encoder", *keys, name)
    if frame.get("has_personal_points"):
        yield POINTS, ("frame", "values", "points")
    if model.get("has_personal_posterior"):
        yield POSTERIOR, ("posterior",)
