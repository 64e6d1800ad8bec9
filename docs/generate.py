"""Writes the tables of config keys and of TensorBoard's tags from the code: `make docs`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

import trl_unlearn
from trl_unlearn.configs.common import RunConfig, Section
from trl_unlearn.configs.loading import ALGORITHMS, METHODS, load_config
from trl_unlearn.store.tags import TAGS

REFERENCE = Path(__file__).with_name("reference")
MARK = "<!-- `make docs` writes the rest of this page from the code. -->\n"
# Larger bounds only stop overflow, and would clutter the table.
LARGEST_SHOWN = 10**9
NOUNS = {
    "boolean": "true or false",
    "integer": "whole number",
    "number": "number",
    "object": "mapping",
    "string": "text",
}
# The schemas that several methods share, by what those have in common.
FAMILIES = {
    "RunConfig": "every method",
    "ActingConfig": "agents",
    "AgentConfig": "agents that learn from rewards",
    "OffPolicyConfig": "deep agents",
    "PlannerConfig": "planners",
    "ImitationConfig": "agents that imitate a mentor",
    "FromLogConfig": "agents that learn from a log",
}


def pages() -> dict[Path, str]:
    """Return each page as it should be. The text above the mark is kept."""
    tags = ((f"`{tag}`", meaning) for tag, meaning in TAGS.items())
    parts = {
        REFERENCE / "configuration.md": [bundled_configs(), *map(keys_of, schemas())],
        REFERENCE / "curves.md": [table(("tag", "meaning"), tags)],
    }
    return {
        page: "\n".join([page.read_text(encoding="utf-8").partition(MARK)[0] + MARK, *tables])
        for page, tables in parts.items()
    }


def bundled_configs() -> str:
    rows = (
        (f"`{name}`", f"[`{method}`](#keys-of-method-{method})", about)
        for name, about in trl_unlearn.configs().items()
        for method in [load_config(name).method]
    )
    return "## Bundled configs\n\n" + table(("name", "method", "what it trains"), rows)


def schemas() -> list[type[RunConfig]]:
    """Each method's schema, after those that it builds on."""
    lineages = (reversed(schema.__mro__) for schema in METHODS.values())
    found = (each for lineage in lineages for each in lineage if issubclass(each, RunConfig))
    return list(dict.fromkeys([*found, *ALGORITHMS.values()]))


def title(schema: type[RunConfig]) -> str:
    if schema not in METHODS.values() and schema in ALGORITHMS.values():
        return f"`algorithm: {schema.model_fields['algorithm'].default}`"
    own = [name for name, each in METHODS.items() if each is schema]
    return f"`method: {own[0]}`" if own else FAMILIES[schema.__name__]


def keys_of(schema: type[RunConfig]) -> str:
    """A section with the keys that `schema` adds to its parent's, or changes."""
    parent = next(each for each in schema.__mro__[1:] if each in (*schemas(), Section))
    inherited, lead = set(), ""
    if parent and issubclass(parent, RunConfig):
        inherited = set(key_rows(parent, parent.derived_keys))
        link = f"[those of {title(parent)}](#{anchor(f'Keys of {title(parent)}')})"
        lead = f"Besides or in place of {link}:\n\n"
        if schema.__name__ in FAMILIES:
            heirs = (name for name, each in METHODS.items() if issubclass(each, schema))
            lead = f"These are for {choices(heirs)}. {lead}"
    rows = [row for row in key_rows(schema, schema.derived_keys) if row not in inherited]
    body = lead + table(("key", "default", "values", "meaning"), rows)
    return f"## Keys of {title(schema)}\n\n" + (body if rows else f"Only {link}.\n")


def key_rows(
    schema: type[Section], derived: tuple[str, ...], defaults: Any = None, prefix: str = ""
) -> Iterator[tuple]:
    for name, field in schema.model_fields.items():
        key = prefix + name
        default = field.default if defaults is None else getattr(defaults, name)
        if isinstance(default, Section):
            yield from key_rows(type(default), derived, default, f"{key}.")
        elif key == "method":
            meaning = "What is trained. `transfer.mode` says how `dqn` and `sac` use a source."
            yield "`method`", f"`{load_config({}).method}`", choices(METHODS), meaning
        elif not field.description:
            raise ValueError(f"{key} of {schema.__name__} needs a docstring")
        else:
            default = None if key in derived else default
            shown = default if isinstance(default, str) else json.dumps(default)
            yield f"`{key}`", f"`{shown}`", values(field), " ".join(field.description.split())


def values(field: FieldInfo) -> str:
    kind: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    return describe(TypeAdapter(kind).json_schema())


def describe(kind: dict[str, Any]) -> str:
    """A JSON schema in a few words. Whether null is allowed is left to the key's meaning."""
    if "anyOf" in kind:
        return ", or ".join(describe(each) for each in kind["anyOf"] if each != {"type": "null"})
    if "const" in kind:
        return choices([kind["const"]])
    if "enum" in kind:
        return choices(kind["enum"])
    if kind["type"] == "array":
        most = kind.get("maxItems")
        size = f" of {'' if most == kind.get('minItems') else 'up to '}{most:,}" if most else ""
        each = bounds(kind["items"])
        return f"list{size}" + (f", each{each}" if each else "")
    return NOUNS[kind["type"]] + bounds(kind)


def bounds(kind: dict[str, Any]) -> str:
    def tightest(pick: Any, *names: str) -> Any:
        found = [kind[name] for name in names if abs(kind.get(name, LARGEST_SHOWN)) < LARGEST_SHOWN]
        return pick(found, default=None)

    least, above = tightest(max, "minimum", "ge"), tightest(max, "exclusiveMinimum", "gt")
    most, below = tightest(min, "maximum", "le"), tightest(min, "exclusiveMaximum", "lt")
    signs = {"≥": least, ">": above if least is None else None, "≤": most, "<": below}
    shown = [f"{sign} {bound:,.9g}" for sign, bound in signs.items() if bound is not None]
    return " " + ", ".join(shown) if shown else ""


def choices(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def anchor(heading: str) -> str:
    """As GitHub makes it."""
    kept = (each for each in heading.lower() if each.isalnum() or each in " -_")
    return "".join(kept).replace(" ", "-")


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
