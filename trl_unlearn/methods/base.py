"""What a method is: the protocol that the commands use, and the records that pass through it."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, runtime_checkable

import torch

from trl_unlearn.configs.common import RunConfig, SomeConfig
from trl_unlearn.configs.loading import Overrides
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.people import Forgotten, UserFilter, all_but
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.state import State
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.exporting.writing import ExportTarget
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.privacy.distributed import ProcessGroup
from trl_unlearn.store.lineage import Parent, located
from trl_unlearn.store.opening import (
    mean_metrics,
    read_whole_model,
    require_as_checkpointed,
    seed_folders,
)
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.training.devices import resolve_device, select_device
from trl_unlearn.training.runner import Setup

# In a `UserFile`, this stands for an id that the run knows only by its hash. No real id is empty.
UNREADABLE = ""

Outputs = dict[str, list[Any]]


@dataclass(frozen=True)
class Context(Generic[SomeConfig]):
    """What a method builds its job from.

    The job trains one member for each of `seeds`, on the people whom `user_filter` accepts.
    `folder` is one seed's, or None for a new run. What must be closed goes on `cleanup`. With
    `checks_ids`, the config's own ids are yet to be checked. `group` is set under torchrun.
    When a run is trained again from nothing, `replaced` is the folder that `folder` will replace.
    """

    config: SomeConfig
    seeds: Sequence[int]
    user_objects: UserObjects
    user_filter: UserFilter
    device: torch.device
    cleanup: ExitStack
    folder: RunFolder | None = None
    checks_ids: bool = False
    group: ProcessGroup | None = None
    replaced: RunFolder | None = None


@dataclass(frozen=True)
class StoredRun(Generic[SomeConfig]):
    """A run's folder with its config, and any objects that the user has passed again."""

    folder: RunFolder
    config: SomeConfig
    user_objects: UserObjects = field(default_factory=UserObjects)

    @property
    def device(self) -> torch.device:
        return resolve_device(self.config.device)

    @property
    def user_filter(self) -> UserFilter:
        """Accepts everyone but those whom the run excludes or has forgotten."""
        return all_but(self.config.exclude_users, self.folder.read_forgotten())

    def seeds(self) -> list["StoredRun[SomeConfig]"]:
        """Return each seed as a run of its own."""
        pairs = zip(
            seed_folders(self.folder, self.config), self.config.for_each_seed(), strict=True
        )
        return [StoredRun(*pair, self.user_objects) for pair in pairs]

    def contexts(self, cleanup: ExitStack, device: str | None = None) -> list[Context[SomeConfig]]:
        """Return what each seed would be built again from, if its checkpoint fits the config."""
        contexts, user_filter = [], self.user_filter
        for seed in self.seeds():
            require_as_checkpointed(seed.folder, seed.config)
            config = located(seed.config, seed.folder)
            given = self.user_objects, user_filter, select_device(config, cleanup, device)
            contexts.append(Context(config, [config.seed], *given, cleanup, seed.folder))
        return contexts

    def model(self) -> State:
        """Read one seed's model, with the parts that are under private/."""
        return read_whole_model(self.folder)


class EvalOptions(NamedTuple):
    """The arguments of `eval`. Only a method that `plays_episodes` gets the last three.

    `overrides` are of the keys under `env` or, with `data`, of those that say how to read it.
    """

    episodes: int = 100
    seed: int = 0
    data: TableSource | None = None
    gif: Path | None = None
    samples: bool = False
    overrides: Sequence[Overrides] = ()


class UserFile(NamedTuple):
    """Whose records a run holds from the file under a config's `key`, counted by id.

    `is_named` is False if the file had no ids, and None if that is not known. The `records` are
    then by the number of each `unit`, or empty where no request can reach the rows.
    """

    key: str
    records: Counter[str]
    is_named: bool | None = True
    unit: str = "row"


class InputCopy(NamedTuple):
    """The folder in which a seed is about to be retrained, and whose data may go there.

    `stale` has the parents that have forgotten someone, by key: nothing of theirs may be copied.
    """

    folder: RunFolder
    user_filter: UserFilter
    stale: Mapping[str, Parent]


class Method(Protocol[SomeConfig]):
    """All that is particular to one `method:`. Subclass it to get the defaults.

    `evaluate` gets a whole run, and the others one seed's. The protocols below are optional.
    `tags` says what each of its metrics means, for TensorBoard and the card.
    """

    plays_episodes: ClassVar[bool] = False
    tags: ClassVar[Mapping[str, str]] = {}
    formats: ClassVar[tuple[str, ...]] = ("pt2", "onnx")

    @abstractmethod
    def build(self, context: Context[SomeConfig]) -> Setup:
        """Check the set-up and the data, and make the job. Write nothing."""

    @abstractmethod
    def load(self, run: StoredRun[SomeConfig]) -> Any:
        """Return the object that `trl_unlearn.load` gives."""

    @abstractmethod
    def evaluate(self, run: StoredRun[SomeConfig], options: EvalOptions) -> dict[str, Any]:
        """Return the figures of `eval`, with each seed's own under `runs`."""

    @abstractmethod
    def export(self, run: StoredRun[SomeConfig], model: State, target: ExportTarget) -> str:
        """Write the model into the export's folder, and return the card's text on its use."""

    @abstractmethod
    def describe(self, config: SomeConfig, model: State) -> ModelDescription:
        """Return what an export's card says of the model."""

    @abstractmethod
    def personal_parts(self, model: State) -> Iterable[PersonalPart]:
        """List the model's values that are people's rows, each as `(description, keys)`."""

    @abstractmethod
    def users(self, run: StoredRun[SomeConfig], asked: frozenset[str]) -> Iterable[UserFile]:
        """List whose records the run holds. Hashed or generated ids need only match `asked`."""

    @abstractmethod
    def copy_inputs(self, run: StoredRun[SomeConfig], to: InputCopy) -> None:
        """Copy the run's data, less the people to forget, to where `build` will find it."""

    def predict(self, run: StoredRun[SomeConfig], file: TableSource) -> Outputs | Iterator[Outputs]:
        """Return the model's outputs for each row of a table, or yield them some rows at a time."""
        raise UserError(f"a {run.config.method} run does not predict from a file")

    def visitors(self, run: StoredRun[SomeConfig], asked: frozenset[str]) -> Counter[str]:
        """Count each person's episodes in the environment. Those who are yet to come have 0."""
        return Counter()

    def config_without(self, run: StoredRun[SomeConfig], forgotten: Forgotten) -> SomeConfig:
        """Return a whole run's config, less anything that could name these people indirectly."""
        return run.config

    def evaluation_report(self, result: Mapping[str, Any]) -> Iterator[str]:
        """Yield the lines that the command line prints for the result of `evaluate`."""
        for each in result["runs"]:
            figures = (f"{name} {value:.4g}" for name, value in each.items() if name != "seed")
            yield f"seed {each['seed']}: {', '.join(figures)}"


def with_means(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return each seed's figures under `runs`, after their means, as `evaluate` gives them."""
    means = mean_metrics(runs)
    del means["seed"]
    return means | {"runs": runs}


class Revised(NamedTuple):
    """One seed after a change to its data. `setup` writes it again from step 0 to `step`.

    `kept` are the old files that still hold. `cost` and `told` go to the operator alone, and are
    summed over seeds, but for a `replay_probability`. `claim` goes into the receipt, and has a
    `reason` if the deletion is not exact. Unless it `counts_earlier_deletions` itself, one that
    was approximate makes this one so too.
    """

    setup: Setup
    step: int
    kept: Collection[Path]
    cost: State
    told: State
    claim: Mapping[str, Any] = {}
    counts_earlier_deletions: bool = False


class Revision(Protocol):
    """One seed of a stored run, opened to forget people. It does not change the run.

    `relative_to` ends the receipt's sentence "It is now the model of ...".
    """

    relative_to: str

    def knows(self, users: frozenset[str]) -> set[str]:
        """Return those of `users` who have come to the run, or are yet to."""

    def without(self, users: frozenset[str]) -> Revised: ...


@runtime_checkable
class Unlearns(Protocol):
    """A method that forgets for less than the cost of retraining."""

    def revision(self, context: Context[Any]) -> Revision: ...


@runtime_checkable
class KeepsItsModel(Protocol):
    """A method whose run, if it is private for each person, can erase them with no new fit."""

    def erase_rows(self, run: StoredRun[Any], to: InputCopy, job: State) -> State:
        """Write one seed's inputs without those people, and return its `job` state without them."""


class Erasure(NamedTuple):
    """The options of `forget` for a method that `ErasesRows`."""

    rows: TableSource | None = None
    method: str = "auto"
    threshold: float | None = None


@runtime_checkable
class ErasesRows(Protocol):
    """A method that unlearns in a choice of ways, and can find people from a file of their rows."""

    def read_request(
        self, run: StoredRun[Any], asked: frozenset[str], erasure: Erasure, device: torch.device
    ) -> tuple[frozenset[str], Unlearns]:
        """Return the people of the request, and what forgets them."""


class AuditOptions(NamedTuple):
    """The arguments of `audit`, and the public commands, for an attack on the files they write."""

    trials: int | None
    data: TableSource | None
    train: Callable[..., Path]
    export: Callable[..., Path]

    def require_no_data(self) -> None:
        if self.data is not None:
            raise UserError("only a Bayesian run is audited on a file")


class Finding(NamedTuple):
    """An audit's verdict, in a receipt's words. `passed` is None where it shows nothing."""

    passed: bool | None
    text: str


@runtime_checkable
class Auditable(Protocol):
    """A method whose claim can be tested on one run."""

    def audit(self, run: StoredRun[Any], options: AuditOptions) -> tuple[State, Finding]:
        """Return the figures, among them `refuted`, and the verdict."""

    def audit_report(self, result: Mapping[str, Any]) -> Iterator[str]:
        """Yield the lines that the command line prints for those figures."""


class Addition(NamedTuple):
    """The arguments of `add`."""

    path: TableSource
    steps: int | None
    allow_repeats: bool
    device: str | None
    lost_rewards: Sequence[float] | None = None


@runtime_checkable
class Grows(Protocol):
    """A method whose finished run can take more data."""

    def add(
        self, run: StoredRun[Any], batch: Addition, cleanup: ExitStack
    ) -> tuple[RunConfig, Sequence[Revised]]:
        """Return the longer config, and each seed as it stands with the new data."""


@runtime_checkable
class Spreads(Protocol):
    """A method whose run a sweep can share among its workers."""

    def train_part(self, run: StoredRun[Any], part: int | None, parts: int) -> None:
        """Do one part of the work, which `resume` then skips. None is what all parts need first."""


@runtime_checkable
class Distributes(Protocol):
    """A method whose steps the processes of a torchrun launch can share."""

    def run_distributed(
        self,
        config: Any,
        forgotten: Forgotten,
        resumed: RunFolder | None,
        lead: Callable[[ProcessGroup], Path],
    ) -> Path:
        """Call `lead` in one process, and work for it in the others. Return the run's folder."""
