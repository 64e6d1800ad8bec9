"""Limits on a config's size and depth, checked before it is parsed."""

import yaml

MAX_BYTES = 5_000_000
MAX_VALUES = 200_000
MAX_OVERRIDE_VALUES = 10_000  # OmegaConf's own limit, which its reader of overrides cannot raise.
MAX_DEPTH = 32
TOO_LARGE = f"a config may have at most {MAX_BYTES:,} bytes"
TOO_DEEP = f"a config's nesting depth may be at most {MAX_DEPTH}"

# A loader that leaves every value as text. PyYAML may lack its C library.
TextLoader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def require_within_limits(text: str | bytes, most_values: int = MAX_VALUES) -> None:
    """Raise ValueError if the YAML is too large or deep, counting each alias as expanded."""
    if len(text) > MAX_BYTES:
        raise ValueError(TOO_LARGE)
    values = size = 0
    anchored: dict[str | None, tuple[int, int]] = {}
    unclosed: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(text, TextLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values, size))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, size_before = unclosed.pop()
            anchored[anchor] = values - values_before, size - size_before
        elif isinstance(event, yaml.ScalarEvent | yaml.AliasEvent):
            if isinstance(event, yaml.ScalarEvent):
                anchored[event.anchor] = 1, len(event.value)
            more_values, more_size = anchored.get(event.anchor, (0, 0))
            values, size = values + more_values, size + more_size
        if len(unclosed) > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        if values > most_values:
            raise ValueError(f"it has more than {most_values:,} values, with any aliases spelt out")
        if size > MAX_BYTES:
            raise ValueError(f"{TOO_LARGE}, with its aliases spelt out")
