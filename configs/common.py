"""The value types and the keys that every method's config shares."""

import re
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trl_unlearn.core.people import parse_user
from trl_unlearn.core.table_source import TableFormat, TableSource

MAX_SEEDS = 1024
MAX_NAMED_PEOPLE = 50_000
EVALUATIONS = 20
# The `context` of a `model_dump` that will be validated again, and not saved.
KEEP_TABLES = "keep tables"


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _as_data_path(given: Any, info: ValidationInfo) -> str | TableSource:
    source = TableSource.of(given, str(info.field_name))
    return source.paths[0] if len(source.paths) == 1 else source


def _saved_data_path(path: str | TableSource, info: SerializationInfo) -> Any:
    return path if isinstance(path, str) or info.context == KEEP_TABLES else path.saved


AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Whole = Annotated[int, Field(ge=0, le=10**12), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(ge=1, le=10**12), BeforeValidator(_not_boolean)]
Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(_not_boolean)]
Real = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_boolean)]
Widths = Annotated[list[Annotated[Count, Field(le=16_384)]], Field(max_length=32)]
Kwargs = dict[str, JsonValue]
StepFeatures = Annotated[Literal["next_observation", "observation_action"], AnyCase]
UserId = Annotated[str, BeforeValidator(parse_user)]
Places = Annotated[list[UserId | None], Field(min_length=1, max_length=MAX_NAMED_PEOPLE)] | None
DataPath = Annotated[
    str | TableSource,
    PlainValidator(_as_data_path, json_schema_input_type=str | list[str]),
    PlainSerializer(_saved_data_path),
]


class Section(BaseModel):
    """A group of config keys. It is immutable, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


DecimalMark = Annotated[Literal["point", "comma"], AnyCase]


class TableKeys(Section):
    """The keys that say how a section's tables were saved. Each is a field of `TableFormat`."""

    column_names: Annotated[list[str], Field(min_length=1)] | None = None
    """The names of the columns, in order, for files that have no header."""
    decimal: DecimalMark | dict[str, DecimalMark] | None = None
    """The decimal mark where a column leaves `12.000` ambiguous. A mapping gives it by column."""
    day_first: bool | dict[str, bool] | None = None
    """Whether `01/02/2024` is in February, where a column does not show it. Also by column."""

    def table(self, given: Any, section: str = "data") -> TableSource:
        """Return a path, a list of paths or a table in memory, to be read as these keys say."""
        keys = {name: getattr(self, name) for name in TableKeys.model_fields}
        return replace(TableSource.of(given), format=TableFormat(section, **keys))


def usual_eval_every(steps: int) -> int:
    """Return the period that gives a run `EVALUATIONS` evaluations, or one at every step."""
    return max(1, round(steps / EVALUATIONS))


def given_keys(section: Any) -> Any:
    """Return the keys that were set in a `Section`. Anything else is returned as it is."""
    return section.model_dump(exclude_unset=True) if isinstance(section, Section) else section


class WrapperSection(Section):
    """One wrapper of an environment. It may be written `id`, or `{id: kwargs}`."""

    id: str
    kwargs: Kwargs = {}

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {"id": given}
        if isinstance(given, dict) and "id" in given:
            return given
        if isinstance(given, dict) and len(given) == 1:
            ((path, kwargs),) = given.items()
            return {"id": path, "kwargs": {} if kwargs is None else kwargs}
        raise ValueError("should be module:Class, or {module:Class: {argument: value}}")

    @field_validator("id")
    @classmethod
    def _names_a_class(cls, path: str) -> str:
        if not re.fullmatch(r"\w[\w.]*:\w+", path):
            raise ValueError(
                f"should be module:Class, as gymnasium.wrappers:TimeLimit is, not {path!r:.80}"
            )
        return path


Wrappers = Annotated[list[WrapperSection], Field(max_length=32)]


class LogSection(Section):
    every: Count | None = None
    """Steps between two points of a curve. Null is `steps` / 100: at most 1,000, unless `noisy`."""


class CheckpointSection(Section):
    every: Whole | None = None
    """Steps between two checkpoints. Null is 10,000, or more to keep to 2.5% of the time."""
    seconds: Positive = 300.0
    """The longest wait for a checkpoint. With `every: 0`, only this, a stop or the end saves."""

    @property
    def for_schedule(self) -> dict[str, Any]:
        """These keys, as arguments of the trainer's `Schedule`."""
        every, share = (10_000, 0.025) if self.every is None else (self.every, None)
        return {
            "checkpoint_every": every,
            "checkpoint_share": share,
            "checkpoint_seconds": self.seconds,
        }


class RunConfig(Section):
    """The keys that every method has. A method's own config adds to them.

    `step_unit` says what `steps` counts. With `stops_early`, a run may converge before its last.
    `derived_keys` are those whose value follows from other keys, if they are null or left out.
    `later_keys` are those that a stored run may lack, each with the value that such a run had in
    effect, so that it goes on as it began. If a model `may_outlast_a_deletion`, an exact one can
    leave it as it is, and the runs that took only that model then stay up to date.
    """

    step_unit: ClassVar[str] = "updates"
    stops_early: ClassVar[bool] = False
    may_outlast_a_deletion: ClassVar[bool] = False
    derived_keys: ClassVar[tuple[str, ...]] = ()
    later_keys: ClassVar[dict[str, Any]] = {}

    method: str
    seed: Seed = 0
    """Seeds every random choice of the run, except the secret noise that privacy needs."""
    seeds: Annotated[list[Seed], Field(min_length=1, max_length=MAX_SEEDS)] | None = None
    """Train a run for each of these seeds, together, in `RUN/seed_N`."""
    device: Annotated[str, AnyCase] = "auto"
    """`cpu`, `cuda`, `cuda:N`, `mps` or `auto`: CUDA, but the CPU for shards and small agents."""
    exclude_users: Annotated[list[UserId], Field(max_length=MAX_NAMED_PEOPLE)] = []
    """User ids to leave out, as if they were not in the data or the roster."""
    threads: Annotated[Count, Field(le=1024)] | None = None
    """CPU threads for torch. Null leaves them as they are."""
    steps: Count | None = None
    """The length of the run."""

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", device):
            raise ValueError(f"should be auto, cpu, cuda, cuda:N or mps, not {device!r}")
        return device

    @model_validator(mode="after")
    def _one_way_to_seed(self) -> Self:
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds lists a seed twice")
        if self.seeds and self.seed:
            raise ValueError("seed and seeds are both set; seeds=null trains the one seed")
        return self

    @property
    def repeats_itself(self) -> bool:
        """Whether an audit compares it bit for bit with the same run, trained again."""
        return False

    @property
    def training_device(self) -> str:
        """For such a run `auto` is the CPU, where any number of shards trains in one batch."""
        return "cpu" if self.device == "auto" and self.repeats_itself else self.device

    @property
    def new_run_defaults(self) -> dict[str, Any]:
        """Values that a new run takes for these keys if they are null. A stored run keeps null."""
        return {}

    def value_of(self, key: str) -> Any:
        """Return a dotted key's value, or None if this method has no such key.

        A key means the same in every method that has it, so commands can read `data.path`,
        `data.user_column`, `roster` or `privacy.epsilon` without knowing the method.
        """
        value: Any = self
        for name in key.split("."):
            value = getattr(value, name, None)
        return value

    def table(self, given: Any, argument: str = "data") -> TableSource:
        """Return a table that a command was given, to be read as the run's own data is."""
        source, keys = TableSource.of(given, argument), self.value_of("data")
        return keys.table(source) if isinstance(keys, TableKeys) else source

    def parent_runs(self) -> dict[str, str]:
        """Return the path of each run that this one reads, by its dotted key."""
        named = {key: self.value_of(key) for key in ("mentor.run", "reward.run")}
        return {key: path for key, path in named.items() if path is not None}

    def lengthening(self, steps: int) -> dict[str, Any] | None:
        """Return overrides that extend the run without changing its steps so far, if any can."""
        return None

    def for_each_seed(self) -> list[Self]:
        return [
            self.model_copy(update={"seed": seed, "seeds": None})
            for seed in self.seeds or [self.seed]
        ]


SomeConfig = TypeVar("SomeConfig", bound=RunConfig)
