"""What a user has said of a log's columns, in the form that its readers take."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

LastRow = Literal["terminated", "truncated"]
# An action as a log writes it.
ActionName = str | int | float


@dataclass(frozen=True)
class LogKeys:
    """The config keys of one log. `section` holds them, so that a message can name the one to set.

    `named` maps a role, such as `reward`, to the column that was given for it. A source tries the
    names of its `target` for the roles that it leaves out. `entries` has the columns of a
    continuous action, if it has several. With `is_continuous`, one column holds such an action.
    With False, the actions must be discrete. A return `is_estimated` from these users' rows.
    """

    section: str = "data"
    named: Mapping[str, str] = field(default_factory=dict)
    observation: Sequence[str] | None = None
    actions: Sequence[ActionName] | None = None
    ignore: Sequence[str] = ()
    categories: Sequence[str] = ()
    last_row: LastRow | None = None
    history: int = 1
    target: "LogKeys | None" = None
    entries: Sequence[str] = ()
    is_continuous: bool | None = None
    is_estimated: Callable[[str], bool] | None = None

    @property
    def action_names(self) -> Sequence[str]:
        """The one column or the several that were given for the action, if any were."""
        return [self.named["action"]] if "action" in self.named else self.entries

    @property
    def names_columns(self) -> bool:
        """Whether any key asks for more than a log of `obs_0`... and `next_obs_0`... needs."""
        listed = self.named or self.entries or self.actions or self.ignore or self.categories
        return bool(listed or self.last_row) or self.observation is not None
