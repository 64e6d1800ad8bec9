"""The keys that say how to read a log, which a run's data, a source and demonstrations share."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from trl_unlearn.configs.common import AnyCase, Section, TableKeys
from trl_unlearn.core.log_keys import LogKeys


def _as_text(value: object) -> object:
    """Take a name that YAML has read as a number or a flag, such as 2024 or yes, as text."""
    return str(value).lower() if isinstance(value, int | float) else value


Name = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
Names = Annotated[list[Name], Field(max_length=20_000)]
LastRowKey = Annotated[Literal["terminated", "truncated"], AnyCase] | None


class LogColumnsSection(Section):
    """A log's own names for its columns. Null looks for a column with the key's name."""

    observation: Names | None = None
    """The features, in order. Null is `obs_0`... if it has those, and else every other column."""
    action: Name | Annotated[Names, Field(min_length=1)] | None = None
    """The action that was taken: a word or a number. A list has a continuous action's entries."""
    actions: Annotated[list[Name], Field(min_length=1, max_length=10_000)] | None = None
    """Every action, in the order of any environment's. Null is those that were logged."""
    reward: Name | None = None
    """The reward that followed the row's action."""
    time: Name | None = None
    """A number or a date that orders a person's rows. Without one, they stand in order."""
    episode: Name | None = None
    """What tells one of a person's episodes from another."""
    terminated: Name | None = None
    """Whether the episode ended with this row. Null also finds `done` and `terminal`."""
    truncated: Name | None = None
    """Whether the episode was cut off after this row. Null also finds `timeout`."""
    propensity: Name | None = None
    """The probability with which the action was chosen. It is stored, and is never a feature."""


class LogTableKeys(TableKeys):
    """The keys of any section that names a log."""

    columns: LogColumnsSection = LogColumnsSection()

    def log_keys(self, section: str, **further: Any) -> LogKeys:
        """Return the `columns` for the reader, with any `further` fields of `LogKeys`."""
        named = self.columns.model_dump(exclude_none=True)
        observation, actions = named.pop("observation", None), named.pop("actions", None)
        entries = named.pop("action") if isinstance(named.get("action"), list) else []
        if len(entries) == 1:
            named["action"] = entries.pop()
        return LogKeys(section, named, observation, actions, entries=tuple(entries), **further)
