"""The form in which each kind of model is exported."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
import yaml

from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.loading import Config
from trl_unlearn.configs.reward import RewardConfig
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.state import State, save_state
from trl_unlearn.core.stored import verify_folder
from trl_unlearn.exporting import usage
from trl_unlearn.exporting.markdown import code
from trl_unlearn.exporting.programs import Program, save_pt2
from trl_unlearn.methods.rl.networks import personal_contents, policy_of
from trl_unlearn.methods.rl.programs import policy_program
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.origins import ORIGIN_KEY, Origin
from trl_unlearn.store.run_folder import RunFolder

CPU = torch.device("cpu")


def personal_data_in(model: State, config: Config) -> list[str]:
    """Describe what an export of this model would hold of people's rows, or of their files."""
    held = personal_contents(model)
    if isinstance(config, BayesConfig) and _needs_package(model, config):
        paths = (text for text in _texts(config.network.kwargs) if _is_path(text))
        held += ["the name of a file, in network.kwargs"] * any(paths)
    return held


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)


def _is_path(text: str) -> bool:
    return text.startswith(("/", "./", "../", "~")) or os.path.exists(text)  # noqa: PTH110


def _needs_package(model: State, config: BayesConfig) -> bool:
    """A tensor cannot hold free text."""
    columns = model["frame"]["encoder"]["columns"].values()
    return bool(config.reward.backbone) or any(each["kind"] == "words" for each in columns)


def write_model(
    run: RunFolder,
    config: Config,
    model: State,
    origin: Origin,
    user_objects: UserObjects,
    format: str,
    out: Path,
) -> str:
    """Write a whole model in the form that suits it, and return what the card says of its use."""
    if isinstance(config, BayesConfig):
        return _write_bayes(run, config, model, user_objects, format, out)
    if not isinstance(config, RewardConfig):
        return _write_program(policy_program(*policy_of(model, user_objects, CPU)), format, out)
    user_objects.require_named_in(config)
    if "tune" in model:
        return _write_text_model(run, model, origin, format, out)
    from trl_unlearn.exporting.predictors import reward_program
    from trl_unlearn.methods.reward.model import load_feature_scorer

    scorer = load_feature_scorer(model)
    return _write_program(reward_program(scorer, model["features"]), format, out)


def _write_program(program: Program, format: str, out: Path) -> str:
    path = out / f"{program.name}.{format}"
    if format == "onnx":
        from trl_unlearn.exporting.onnx_files import save_onnx

        save_onnx(program, path)
    else:
        save_pt2(program, path)
    return usage.program_usage(program, path.name)


def _refuse_onnx(format: str) -> None:
    if format == "onnx":
        raise UserError("a model that reads text has no ONNX form: leave out --format")


def _write_text_model(run: RunFolder, model: State, origin: Origin, format: str, out: Path) -> str:
    _refuse_onnx(format)
    if model["length_feature"]:
        # A stock classifier without the length's term would load, and give other scores.
        _write_loadable(run, model, {"method": "reward", "reward": {"backbone": "backbone"}}, out)
        return usage.package_usage(
            "it counts tokens (`reward.length_feature`), which a stock classifier cannot",
            'reward = model.score(["A response."], ["Its prompt."])  # Only differences count.',
        )
    write_classifier(run, model, origin, out)
    return usage.CLASSIFIER


def write_classifier(run: RunFolder, model: State, origin: Origin, out: Path) -> None:
    """Write a text reward model as a stock one-label classifier, with its adapters merged."""
    from trl_unlearn.methods.reward.model import load_text_scorer
    from trl_unlearn.rewards.text import merged

    backbone = merged(*load_text_scorer(run, model))
    backbone.tokenizer.model_max_length = model["max_length"]
    setattr(backbone.classifier.config, ORIGIN_KEY, origin.model_dump())
    backbone.save(out)


def _write_bayes(
    run: RunFolder,
    config: BayesConfig,
    model: State,
    user_objects: UserObjects,
    format: str,
    out: Path,
) -> str:
    from trl_unlearn.bayes.models import Model
    from trl_unlearn.exporting.predictors import bayes_program, describe_columns
    from trl_unlearn.methods.bayes.specs import network_maker

    fitted = Model.from_state(model, network_maker(config, user_objects, CPU), CPU)
    encoder, reads_texts = fitted.frame.encoder, config.reward.backbone is not None
    if not _needs_package(model, config):
        text = _write_program(bayes_program(fitted), format, out)
    else:
        _refuse_onnx(format)
        keys = {"method": True, "network": True, "data": {"categories"}, "model": {"task"}}
        settings = config.model_dump(mode="json", include=keys)  # type: ignore[arg-type]
        row = ["some words" if is_text else 0.0 for is_text in encoder.kinds.values()]
        call = f"mean, std = model.predict([{row!r}], return_std=True)  # Raw cells."
        if reads_texts:
            settings["reward"] = {"backbone": "backbone", "max_length": config.reward.max_length}
            call = 'mean, std = model.score(["A response."], ["Its prompt."], return_std=True)'
        _write_loadable(run, model, settings, out)
        text = usage.package_usage("it reads free text", call)
        if module := config.network.module:
            text += f"\n\nIt also imports {code(module)}, with the arguments in `config.yaml`."
    if fitted.frame.has_votes:
        return text
    columns = json.dumps(describe_columns(encoder), indent=2)
    (out / "columns.json").write_text(columns + "\n")
    listed = {"Columns": list(encoder.columns), "Classes from 0": encoder.classes}
    return "\n\n".join([text, *(usage.names(*each) for each in listed.items() if each[1])])


def _write_loadable(run: RunFolder, model: State, settings: State, out: Path) -> None:
    """The least that `load` needs. The run's own config names files and people."""
    shipped = RunFolder(out)
    save_state(shipped.model, model)
    shipped.config.write_text(yaml.safe_dump(settings), encoding="utf-8")
    if "reward" in settings:
        verify_folder(run.backbone)
        shutil.copytree(run.backbone, shipped.backbone)
