"""The keys under `transfer`, which say what an agent learns from besides its own task."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from trl_unlearn.configs.common import (
    AnyCase,
    Count,
    DataPath,
    Fraction,
    Kwargs,
    Positive,
    Real,
    Section,
    Whole,
    Widths,
    Wrappers,
)
from trl_unlearn.configs.logs import LastRowKey, LogTableKeys

MAX_SOURCES = 32
# The keys whose defaults depend on the mode.
BY_MODE = ("ratio", "exploration", "pretrain", "adapt")

LostRewards = Annotated[list[Annotated[float, Field(allow_inf_nan=False)]], Field(max_length=100)]


class SourceSection(LogTableKeys):
    """One source: an environment, a log or an earlier run."""

    id: str | None = None
    """As `env.id`. Null is the target's environment, with the kwargs below laid over its own."""
    kwargs: Kwargs = {}
    """Passed to the source."""
    wrappers: Wrappers | None = None
    """As `env.wrappers`. Null is the target's wrappers if `id` is null, and otherwise none."""
    path: DataPath | None = None
    """A file of logged episodes, in place of an environment."""
    user_column: str | None = "user_id"
    """That file's column of user ids. Null says that it has no ids."""
    lost_rewards: LostRewards | None = None
    """As `data.lost_rewards` of a logged run, for that file."""
    last_row: LastRowKey = None
    """As `data.last_row` of a logged run, for that file."""
    run: str | None = None
    """An earlier run, whose own steps stand in place of an environment."""

    @property
    def is_logged(self) -> bool:
        return self.path is not None or self.run is not None

    @property
    def is_given(self) -> bool:
        return self.is_logged or self.id is not None or bool(self.kwargs or self.wrappers)

    @model_validator(mode="after")
    def _one_log(self) -> Self:
        if self.path is not None and self.run is not None:
            raise ValueError("path and run are two sources: list them in transfer.sources")
        if self.lost_rewards is not None and self.path is None:
            raise ValueError("lost_rewards is for the file in path")
        if self.path is None and (self.last_row or self.log_keys("").names_columns):
            raise ValueError("columns and last_row are for the file in path")
        return self


class DensityRatioSection(Section):
    """The ratio that reweights a source's steps for its different dynamics."""

    method: Annotated[Literal["one", "known", "counts", "kernel", "classifier"], AnyCase] = "one"
    """Its estimator: `one` for equal dynamics, or `known`, `counts`, `kernel` or `classifier`."""
    clip: Annotated[Positive, Field(ge=1)] = 10.0
    """The largest ratio. DARC also takes its inverse as the least."""
    prior: Positive = 1.0
    """How hard an estimate is pulled towards 1, in target steps."""
    updates: Annotated[Positive, Field(le=100)] = 0.5
    """The classifiers' gradient steps for each target step."""


class SourcesSection(Section):
    """The transfer keys that every kind of agent has."""

    mode: Annotated[Literal["rwt", "pool", "none"], AnyCase] = "none"
    """`rwt`, `pool` or `none` (target only). Null or left out, it is `rwt` if a source is given."""
    source: SourceSection = SourceSection()
    sources: Annotated[list[SourceSection], Field(max_length=MAX_SOURCES)] = []
    """Several sources in place of `source`, each with its keys."""
    ratio: Annotated[Count, Field(le=1024)] = 8
    """Steps in each source environment for each target step. Its replay is as much larger."""
    exploration: Fraction = 0.2
    """The least chance of a random action in a source."""
    density_ratio: DensityRatioSection = DensityRatioSection()
    guard: bool = False
    """Weigh each source, and a learner without any, by how well they predict new target steps."""

    @property
    def given(self) -> dict[str, SourceSection]:
        """The configured sources, by their config key."""
        if self.sources:
            return {f"transfer.sources[{at}]": each for at, each in enumerate(self.sources)}
        return {"transfer.source": self.source} if self.source.is_given else {}

    @property
    def used(self) -> dict[str, SourceSection]:
        return self.given if self._needs_sources else {}

    @property
    def _needs_sources(self) -> bool:
        return self.mode != "none"

    @property
    def is_guarded(self) -> bool:
        return self.guard and self.mode == "rwt"

    @property
    def ratio_method(self) -> str:
        return self.density_ratio.method if self.mode == "rwt" else "one"

    def unused(self) -> Iterator[str]:
        """Yield a warning for each ignored key: not an error, as overrides cannot remove keys."""
        if self.mode == "none":
            if self.given:
                yield "transfer.mode is none, so the source is not used"
            return
        if self.sources and self.source.is_given:
            yield "transfer.sources is set, so transfer.source is not used"
        for key, source in self.used.items():
            if source.is_logged and (source.id or source.kwargs):
                yield f"{key} is a log, so its id and kwargs are not used"
            if source.is_logged and source.wrappers:
                yield f"{key} is a log, so its wrappers are not used"
        if self.ratio_method == "one" != self.density_ratio.method:
            yield f"transfer.mode is {self.mode}, so transfer.density_ratio is not used"

    @model_validator(mode="before")
    @classmethod
    def _use_a_given_source(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {key: value for key, value in values.items() if (key, value) != ("mode", None)}
        source, naming = values.get("source"), ("id", "kwargs", "wrappers", "path", "run")
        if (isinstance(source, dict) and any(map(source.get, naming))) or values.get("sources"):
            return {"mode": cls._usual_mode(values)} | values
        return {"mode": "finetune"} | values if values.get("start") else values

    @classmethod
    def _usual_mode(cls, _values: dict[str, Any]) -> str:
        return "rwt"

    @model_validator(mode="after")
    def _needs_a_source(self) -> Self:
        if self._needs_sources and not self.given:
            raise ValueError(
                f"mode {self.mode} needs transfer.source.id, kwargs, path or run, or "
                "transfer.sources"
            )
        for key, source in self.given.items():
            if not source.is_given:
                raise ValueError(f"{key} needs an id, kwargs, a path or a run")
            if source.is_logged and self.ratio_method == "known":
                raise ValueError(
                    f"{key} is a log, whose dynamics are not known: estimate the ratio"
                )
        return self


class CorrectionSection(Section):
    hidden: Widths = []
    """Widths of the correction's ReLU layers. With none it is linear."""
    per_action: bool = True
    """False gives all actions one correction, for rewards that differ by the state alone."""
    lr: Positive = 1e-2
    """The correction's learning rate."""
    shrinkage: Real = 0.01
    """The weight of a penalty on the correction's mean square."""


Mode = Annotated[Literal["align", "rwt", "pool", "darc", "finetune", "none"], AnyCase]


class TransferSection(SourcesSection):
    """`transfer`, with a network's further modes, correction and pretraining."""

    mode: Mode = "none"  # type: ignore[assignment]
    """`align`, `rwt`, `pool`, `darc`, `finetune` or `none`. Null or left out, a source makes it
    `align`, or `rwt` if `guard` or a density ratio is set."""
    ratio: Annotated[Count, Field(le=1024)] = 8
    """Copies of each source environment, stepped once for each step of training. Null is 8, or 2
    under `align`."""
    exploration: Fraction = 0.2
    """The least chance of a random action in a source. Null is 0.2, or 0.05 under `align`."""
    correction: CorrectionSection = CorrectionSection()
    curved_features: Annotated[Whole, Field(le=512)] = 96
    """Under `align`, the random sines that the gap may use beside its linear features."""
    pretrain: Whole = 0
    """Steps on the first source alone, trained once. Every seed and shard starts from there. Null
    is 0 or, under `align` from an environment, ten times `steps`: from 2,000 to 100,000, or to
    20,000 for SAC, and at least twice the warm-up."""
    adapt: Whole = 0
    """Further steps of training, with their updates and source steps. Each doubling of the target's
    steps gets an equal share. Null is 0 or, under `align` without shards, as for `pretrain`."""
    start: str | None = None
    """A pretrained run, or one without a correction, to take the starting weights from instead."""
    darc_penalty: Real = 1.0
    """DARC adds the log of the ratio, times this, to a source's reward."""

    @classmethod
    def _usual_mode(cls, values: dict[str, Any]) -> str:
        """Return `align`, unless a key asks for a part that only RWT has."""
        ratio = values.get("density_ratio")
        method = ratio.get("method", "one") if isinstance(ratio, dict) else "one"
        return "rwt" if values.get("guard") or str(method).lower() != "one" else "align"

    @classmethod
    def with_usual(cls, values: dict[str, Any], under_align: dict[str, Any]) -> dict[str, Any]:
        """Fill in the keys that are null or left out, and whose defaults depend on the mode."""
        given = {
            key: each for key, each in values.items() if each is not None or key not in BY_MODE
        }
        if str(cls._use_a_given_source(given).get("mode")).lower() != "align":  # type: ignore[operator]
            return given
        listed = given.get("sources")
        first = listed[0] if isinstance(listed, list) and listed else given.get("source")
        is_logged = isinstance(first, dict) and (first.get("path") is not None or first.get("run"))
        usual = {"ratio": 2, "exploration": 0.05} | under_align
        return usual | ({"pretrain": 0} if is_logged or given.get("start") else {}) | given

    @property
    def ratio_method(self) -> str:
        if self.mode == "darc":
            asked = self.density_ratio.method
            return "classifier" if asked == "one" else asked
        return super().ratio_method

    @property
    def used(self) -> dict[str, SourceSection]:
        """The sources that are read. Fine-tuning reads only the one that it is pretrained on."""
        return dict(list(super().used.items())[: 1 if self.mode == "finetune" else None])

    @property
    def _needs_sources(self) -> bool:
        return self.mode != "none" and not (self.mode == "finetune" and self.start)

    @property
    def has_start(self) -> bool:
        return self.mode != "none" and bool(self.pretrain or self.start)

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if self.mode == "none" and (self.pretrain or self.start):
            yield "transfer.mode is none, so there is no start: set it to finetune"
        elif self.pretrain and self.start:
            yield "transfer.start is set, so transfer.pretrain is not used"
