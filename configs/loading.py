"""Reads a config and its overrides, and says in one line what is wrong with them."""

import functools
import io
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError, create_model

from trl_unlearn.configs import limits
from trl_unlearn.configs.aligned import AlignedConfig
from trl_unlearn.configs.bayes import BayesConfig
from trl_unlearn.configs.common import RunConfig, Section
from trl_unlearn.configs.dqn import DqnConfig
from trl_unlearn.configs.from_log import FromLogConfig
from trl_unlearn.configs.mentored import HedgeConfig, MentoredConfig
from trl_unlearn.configs.noisy import NoisyConfig
from trl_unlearn.configs.off_policy import OffPolicyConfig
from trl_unlearn.configs.offline import BcConfig, IqlConfig
from trl_unlearn.configs.planners import KernelConfig, TabularConfig
from trl_unlearn.configs.private_keys import drop_private_keys, restore_private_keys
from trl_unlearn.configs.reward import DpoConfig, RewardConfig
from trl_unlearn.configs.sac import SacConfig
from trl_unlearn.configs.sharded import LoggedConfig, ShardedConfig
from trl_unlearn.core.errors import UserError, suggestion
from trl_unlearn.core.importing import installed_methods, load_method_class
from trl_unlearn.core.table_source import TableSource, is_in_memory

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = str | Mapping[str, Any] | Sequence[str]

# What can be the `algorithm` of a method's shards. One that acts is also a method of its own.
ALGORITHMS: dict[str, type[OffPolicyConfig]] = {
    "dqn": DqnConfig,
    "sac": SacConfig,
    "bc": BcConfig,
    "iql": IqlConfig,
}
METHODS: dict[str, type[RunConfig]] = {
    "dqn": DqnConfig,
    "sac": SacConfig,
    "tabular": TabularConfig,
    "kernel": KernelConfig,
    "mentored": MentoredConfig,
    "hedge": HedgeConfig,
    "sharded": ShardedConfig,
    "logged": LoggedConfig,
    "aligned": AlignedConfig,
    "noisy": NoisyConfig,
    "reward": RewardConfig,
    "dpo": DpoConfig,
    "bayes": BayesConfig,
}
# YAML would read the id 007 as the number 7, and the id `no` as false.
LISTS_OF_PEOPLE = ("exclude_users", "roster")


class UnknownMethodError(UserError):
    """The config's method is neither built in nor from an installed package."""


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def load_config(
    source: ConfigSource, *overrides: Overrides, private: bool = True, stored: bool = False
) -> RunConfig:
    """Read a bundled name, a YAML path or a mapping, and apply the overrides. Later ones win.

    Without `private`, the keys that a run keeps in its private/ folder get their defaults. If
    the config is that of a `stored` run, a key that it lacks means what the run began with.
    """
    values: dict[str, Any] = {}
    path = None if isinstance(source, Mapping) else find_config(source)
    layers = _read(path) if path else cast(Mapping[str, Any], source), *overrides
    given = [pair for layer in layers for pair in _pairs(layer)]
    schema = _schema(given)
    began_with = list(schema.later_keys.items()) if stored else []
    for key, value in _assignments(began_with + given, _sections(schema)):
        _assign(values, key, value)
    if not private:
        drop_private_keys(values)
    restore_private_keys(values, path)
    try:
        config = schema.model_validate(values)
        for key, value in () if stored else config.new_run_defaults.items():
            if config.value_of(key) is None:
                _assign(values, key, value)
        return schema.model_validate(values) if config.new_run_defaults else config
    except ValidationError as error:
        first = error.errors()[0]
        cause = _of_another_algorithm(first, schema) or _explain(first, schema_keys(schema))
        raise UserError(cause) from None


def with_every_key(source: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a config with its defaults filled in, to be loaded in place of `source`.

    A key that follows from others stays null, so that it follows any override of those too.
    """
    config = load_config(source)
    values, keys = config.model_dump(), schema_keys(type(config))
    given = dict(_assignments(_read(find_config(source)).items(), _sections(type(config))))
    for key, value in (dict.fromkeys(config.derived_keys) | given).items():
        if value is None and keys.get(key) is False:
            _assign(values, key, None)
    return values


def to_yaml(config: RunConfig | dict[str, Any]) -> str:
    with _parsing("the config"):
        text = OmegaConf.to_yaml(config if isinstance(config, dict) else config.model_dump())
        limits.require_within_limits(text.encode())  # Or the run could not be opened again.
    return text


def schema_keys(section: type[Section], prefix: str = "") -> dict[str, bool]:
    """Map every dotted key to whether it is a section that holds more keys."""
    keys = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = isinstance(field.default, Section)
        if keys[prefix + name]:
            keys |= schema_keys(type(field.default), f"{prefix}{name}.")
    return keys


def _schema(pairs: Sequence[tuple[Any, Any]]) -> type[RunConfig]:
    """Return the config class of a built-in method, or of one from another package."""
    given, methods = dict(pairs), (str(value).lower() for key, value in pairs if key == "method")
    # `method=sharded` over a config whose method is an algorithm puts that one in the shards.
    *_, overridden = "dqn", *filter(ALGORITHMS.__contains__, methods)
    algorithm = str(given.get("algorithm") or overridden).lower()
    usual = algorithm if algorithm in METHODS else "logged"
    method = given.get("method", usual if algorithm in ALGORITHMS else "dqn")
    if str(method).lower() in ALGORITHMS.keys() - METHODS.keys():
        raise UserError(f"{method} is no method: train `exact_logged` with algorithm={method}")
    if (name := str(method).lower()) in METHODS:
        is_sharded = issubclass(METHODS[name], ShardedConfig)
        return _with_algorithm(METHODS[name], algorithm) if is_sharded else METHODS[name]
    if name not in installed_methods():
        known = ", ".join([*METHODS, *installed_methods()])
        raise UnknownMethodError(
            f"method: should be one of {known}, or from a package that is installed here; got "
            f"{reprlib.repr(method)}"
        )
    schema = getattr(load_method_class(name), "config", None)
    if not (isinstance(schema, type) and issubclass(schema, RunConfig)):
        raise UserError(f"method {name} needs a subclass of RunConfig as its `config`")
    return schema


@functools.cache
def _with_algorithm(method: type[ShardedConfig], algorithm: str) -> type[RunConfig]:
    """Return the config class with the keys of both. Where they differ, the method's win."""
    if algorithm not in ALGORITHMS:
        raise UserError(
            f"algorithm: should be one of {', '.join(ALGORITHMS)}; got {algorithm!r:.80}"
        )
    own = ALGORITHMS[algorithm].model_fields
    # Pydantic would take these from the first base, which has them from the one that both share.
    fields: dict[str, Any] = {
        name: (field.annotation, field)
        for name, field in own.items()
        if name not in method.__annotations__ | ShardedConfig.__annotations__
        if name not in FromLogConfig.__annotations__ or not issubclass(method, FromLogConfig)
    }
    return create_model(method.__name__, __base__=(method, ALGORITHMS[algorithm]), **fields)


@functools.cache
def _sections(schema: type[RunConfig]) -> frozenset[str]:
    """Return the keys that hold more keys, in this method or any built-in one."""
    schemas = map(schema_keys, {schema, *METHODS.values(), *ALGORITHMS.values()})
    return frozenset(key for keys in schemas for key, holds in keys.items() if holds)


def find_config(source: str | os.PathLike[str]) -> Path:
    names = bundled()
    if isinstance(source, str) and source in names:
        return names[source]
    path = Path(source).expanduser()
    if path.is_dir():
        raise UserError(f"{path} is a folder, not a config; a run's config is its config.yaml")
    if not path.exists():
        hint = suggestion(str(source), names) or f"; those are {', '.join(names)}"
        raise UserError(f"{str(source)!r} is neither a file nor a bundled config{hint}")
    return path


@contextmanager
def _parsing(what: object, text: bytes = b"") -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        if not (mark := error.problem_mark):
            raise UserError(f"cannot read {what}: {error.problem}") from error
        # The line is shown, since an editor hides a tab or a no-break space.
        line = b"".join(text.splitlines()[mark.line : mark.line + 1]).decode(errors="replace")
        shown = f", in {line[:60]!r}" if line else ""
        raise UserError(
            f"cannot read {what}, line {mark.line + 1}: {error.problem}{shown}"
        ) from error
    except yaml.reader.ReaderError as error:
        raise UserError(f"cannot read {what}: it is not UTF-8 text ({error.reason})") from error
    except RecursionError:
        raise UserError(f"cannot read {what}: it is nested too deeply") from None
    except (AttributeError, KeyError) as error:  # PyYAML's answer to `!!bool maybe`.
        raise UserError(f"cannot read {what}: a value does not suit its !! tag") from error
    except (OmegaConfBaseException, OSError, ValueError) as error:
        raise UserError(f"cannot read {what}: {str(error).splitlines()[0]}") from error


def _read(path: Path) -> Mapping[Any, Any]:
    with _parsing(path), path.open("rb") as file:
        content = file.read(limits.MAX_BYTES + 1)
    return _parse(path, content)


@functools.lru_cache(maxsize=16)
def _parse(path: Path, content: bytes) -> Mapping[Any, Any]:
    """Parse a config's YAML. The result is cached, so callers must copy what they take."""
    with _parsing(path, content):
        limits.require_within_limits(content)
        # Not resolved: `${...}` stays text, and cannot read the environment's variables.
        loaded = OmegaConf.load(io.BytesIO(content), max_yaml_expanded_nodes=limits.MAX_VALUES)
        values = OmegaConf.to_container(loaded, resolve=False)
    if not isinstance(values, dict) or not values:
        raise UserError(f"{path} should hold `key: value` lines")
    for key in LISTS_OF_PEOPLE:
        if values.get(key):
            values[key] = _as_typed(values[key], yaml.load(content, limits.TextLoader).get(key))
    return values


def _as_typed(parsed: Any, typed: Any) -> Any:
    """Replace a parsed list's items, except nulls, with the text that was typed for them."""
    if not (isinstance(parsed, list) and isinstance(typed, list)):
        return parsed
    return [
        None if item is None else _as_typed(item, text) if isinstance(item, list) else text
        for item, text in zip(parsed, typed, strict=True)
    ]


def _pairs(layer: Overrides) -> Iterable[tuple[Any, Any]]:
    if isinstance(layer, Mapping):
        return layer.items()
    return map(parse_override, [layer] if isinstance(layer, str) else layer)


def _assignments(
    pairs: Iterable[tuple[Any, Any]], sections: frozenset[str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Flatten sections to dotted keys. Any other value, `kwargs` included, replaces the old."""
    for name, value in pairs:
        if (key := f"{prefix}{name}") in sections and isinstance(value, Mapping):
            yield from _assignments(value.items(), sections, key + ".")
        else:
            yield key, _plain(value, key, key.count(".") + 1)


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise UserError(f"an override is written key=value, not {override!r:.80}")
    with _parsing(f"the value of {key:.80}"):
        limits.require_within_limits(text, limits.MAX_OVERRIDE_VALUES)
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        if key.strip() in LISTS_OF_PEOPLE:
            parsed["value"] = _as_typed(parsed["value"], yaml.load(text, limits.TextLoader))
    return key.strip(), parsed["value"]


def _plain(value: Any, key: str, depth: int) -> Any:
    """Copy a value into YAML's own types: Python callers also pass tuples, paths and arrays."""
    if depth > limits.MAX_DEPTH:
        raise UserError(f"{key:.80}: {limits.TOO_DEEP}")
    if isinstance(value, TableSource) or is_in_memory(value):
        return value
    if isinstance(value, Mapping):
        return {name: _plain(inner, key, depth + 1) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner, key, depth + 1) for inner in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        if values.get(parent) is None:
            values[parent] = {}
        values = values[parent]
        if not isinstance(values, dict):
            raise UserError(f"cannot set {key}: {parent} is a value, and has no keys")
    values[name] = value


def _of_another_algorithm(error: Mapping[str, Any], schema: type[RunConfig]) -> str | None:
    if error["type"] == "extra_forbidden" and issubclass(schema, OffPolicyConfig):
        key, own = ".".join(map(str, error["loc"])), schema.model_fields["algorithm"].default
        for name, other in ALGORITHMS.items():
            if key in schema_keys(other):
                return f"unknown key {key!r}: it is a key of {name}, and the algorithm is {own}"
    return None


def _explain(error: Mapping[str, Any], known: Mapping[str, bool]) -> str:
    key = ".".join(map(str, error["loc"]))
    if listed := re.match(r"transfer\.sources\.\d+", key):  # Each has the keys of a single one.
        known = {
            re.sub(r"^transfer\.source\b", listed[0], name): is_ for name, is_ in known.items()
        }
    if error["type"] == "extra_forbidden":
        name = error["loc"][-1].lower()
        namesakes = [other for other in known if other.rpartition(".")[2] == name]
        return f"unknown key {key!r}{suggestion(key, namesakes, 0) or suggestion(key, known)}"
    given = reprlib.repr(error["input"])
    if error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
    elif error["type"] == "string_type" and isinstance(error["input"], int | float):
        cause = f"should be a valid string; YAML read it as {given}, so put it in quotation marks"
    elif error["type"] == "model_type":
        inner = ", ".join(other for other in known if other.rpartition(".")[0] == key)
        cause = f"should hold keys ({inner}), not {given}"
    else:
        cause = f"{error['msg'].removeprefix('Input ')}; got {given}"
    return f"{key}: {cause}" if key else cause
