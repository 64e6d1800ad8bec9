"""Records and follows the links from a run to the parent runs that it was built from.

Both ends of a link hold the same random token and the path to the other. By its path alone, an
unrelated run in the same place would be mistaken for one that has gone.
"""

import functools
import hashlib
import logging
import operator
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from trl_unlearn.configs.common import KEEP_TABLES, RunConfig, SomeConfig
from trl_unlearn.configs.loading import to_yaml
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.files import replacing, write_text
from trl_unlearn.core.format_1 import lineage as format_1
from trl_unlearn.core.format_1.privacy import public_model
from trl_unlearn.core.guarantees import Guarantee, guarantee_of
from trl_unlearn.core.state import State, load_state
from trl_unlearn.core.stored import damaged, file_hash, read_json, write_json
from trl_unlearn.store import origins
from trl_unlearn.store.opening import only_seed, open_run, parent_run, seed_folders
from trl_unlearn.store.origins import BACKBONE
from trl_unlearn.store.receipts import privacy_total, receipt_files, since_last_fit
from trl_unlearn.store.run_folder import RunFolder

logger = logging.getLogger(__name__)


class Way(BaseModel):
    """The path to another run: `relative` survives moving both, `absolute` moving only this one."""

    relative: str
    absolute: str

    @classmethod
    def between(cls, here: RunFolder, there: RunFolder) -> "Way":
        absolute = relative = str(there.path.resolve())
        with suppress(ValueError):  # Another drive.
            relative = Path(os.path.relpath(absolute, here.path.resolve())).as_posix()
        return cls(relative=relative, absolute=absolute)

    def ends(self, here: RunFolder) -> list[RunFolder]:
        paths = here.path.resolve() / self.relative, Path(self.absolute)
        return [RunFolder(path.resolve()) for path in paths]


class Link(BaseModel):
    """A child's record of a parent. `given` is the config's `key`, which may name one `seed`.

    `revision` identifies whom the parent had forgotten by then, and is None if nothing learned from
    people was taken. `privacy` is a backbone's, as in its `Origin`. `model` is a digest of the
    parent's model, if that is all that was taken, and a deletion may leave it as it is.
    """

    key: str = Field(pattern=r"^\w+(\.\w+)+$")
    given: str
    way: Way
    seed: int | None
    token: str = Field(pattern=r"^[0-9a-f]+$")
    revision: str | None
    privacy: list[Guarantee | None] = []
    model: str | None = None

    def inside(self, parent: RunFolder) -> RunFolder:
        return parent if self.seed is None else parent.of_seed(self.seed)


LINKS = TypeAdapter(list[Link])


class Parent(NamedTuple):
    """A link with the run that it leads to. `folder` is None if that cannot be found."""

    link: Link
    folder: RunFolder | None

    @property
    def seed_folder(self) -> RunFolder:
        """The folder that the link names, in a parent that was found."""
        assert self.folder is not None
        return self.link.inside(self.folder)


def built_from(folder: RunFolder) -> list[Link]:
    if not folder.built_from.exists():
        return []
    try:
        return LINKS.validate_python(read_json(folder.built_from, format_1.links_record)["links"])
    except ValidationError as error:
        raise damaged(folder.built_from, error.errors()[0]["msg"]) from None


def read_notes(parent: RunFolder) -> list[tuple[str, Way]]:
    """Return the token of each child's link, and the path to it. A copied child shares a token."""
    return [
        (path.stem.partition("-")[0], Way(**read_json(path, relative=str, absolute=str)))
        for path in sorted(parent.used_by.glob("*.json"))
    ]


def find_parents(folder: RunFolder, known: Sequence[RunFolder] = ()) -> list[Parent]:
    """Locate a run's parents. A moved one is sought among `known`, then near its old path."""

    def places(link: Link) -> Iterator[RunFolder]:
        yield from (ends := link.way.ends(folder))
        yield from known
        for end in ends:
            yield from (RunFolder(path.resolve()) for path in sorted(end.path.parent.glob("*/")))

    def find(link: Link) -> RunFolder | None:
        return next((at for at in places(link) if any(at.used_by.glob(f"{link.token}-*"))), None)

    return [Parent(link, find(link)) for link in built_from(folder)]


def revision_of(parent: RunFolder) -> str:
    """Identify the deletions that have changed a run's model.

    A count alone could repeat after a backup is restored. A certified deletion covers all that was
    made from the model too, so it outdates nothing.
    """
    kept = since_last_fit(parent)
    hashes = sorted(parent.read_forgotten().hashes.difference(*(each["users"] for each in kept)))
    return f"{len(receipt_files(parent)) - len(kept)}-{_digest(''.join(hashes))}"


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def lasting_model(key: str, named: RunFolder) -> str | None:
    """Return a digest of the model that a run takes under `key`, if it may outlast a deletion."""
    _, config = open_run(named.path)
    model = seed_folders(named, config)[0].model
    is_all_taken = config.may_outlast_a_deletion and key in ("transfer.start", "mentor.run")
    return _digest(file_hash(model)) if is_all_taken and model.exists() else None


def _is_as_taken(link: Link, parent: RunFolder) -> bool:
    if revision_of(parent) == link.revision:
        return True
    return bool(link.model) and link.model == lasting_model(link.key, link.inside(parent))


def outdated_by(folder: RunFolder, known: Sequence[RunFolder] = ()) -> list[Link]:
    """Return the links to parents that have since forgotten someone, or are out of date."""
    return [
        link
        for link, parent in find_parents(folder, known)
        if parent and link.revision
        if not _is_as_taken(link, parent) or outdated_by(parent, known)
    ]


def trace(config: RunConfig) -> list[Parent]:
    """Make a new run's links to its parents. Refuse a backbone that holds a forgotten user."""
    if not (backbone := _trace_backbone(config)):
        return trace_runs(config)
    link, run = backbone
    if run and not is_current(backbone):
        first = "export that again" if not outdated_by(run) else "rebuild that, and export it again"
        raise UserError(
            f"{BACKBONE} {link.given} came from {run.path}, and still reflects someone who has "
            f"been forgotten since: {first}"
        )
    return [backbone]


def is_current(parent: Parent) -> bool:
    """Return whether the parent is found, and neither it nor an ancestor has forgotten since."""
    link, run = parent
    return run is not None and revision_of(run) == link.revision and not outdated_by(run)


def backbone_of(folder: RunFolder, config: RunConfig) -> Parent | None:
    """Find a stored run's backbone if we exported it, by its link or else by its config."""
    linked = (each for each in find_parents(folder) if each.link.key == BACKBONE)
    return next(linked, None) or _trace_backbone(config)


def _trace_backbone(config: RunConfig) -> Parent | None:
    if not (given := config.value_of(BACKBONE)) or not (export := origins.backbone_folder(given)):
        return None
    if origin := origins.read_origin(export):
        run = origins.find_run(origin, export)
        seed, revision, privacy = origin.seed, origin.revision, origin.privacy
    elif format_1.is_classifier(export):
        stated, run, seed, revision = format_1.exported_privacy(export), None, None, "unknown"
        privacy = [guarantee_of(stated, stated.get("refits"))]
        if place := format_1.exported_from(export):
            own, settings = open_run(place)
            run = parent_run(own) or own
            seed = None if run == own else settings.seed
            if format_1.deletions_before(export) == len(receipt_files(run)):
                revision = revision_of(run)
    else:
        return None
    link = Link(
        key=BACKBONE,
        given=given,
        way=Way.between(RunFolder(export), run or RunFolder(export)),
        seed=seed,
        token=secrets.token_hex(16),
        revision=revision,
        privacy=privacy,
    )
    return Parent(link, run)


def privacy_of(own: RunFolder, config: RunConfig, model: State) -> list[Guarantee | None]:
    """List the guarantee of a seed's model, then that of its backbone, and so on."""
    whole, stated = parent_run(own) or own, public_model(model).get("privacy")
    return [guarantee_of(stated, privacy_total(whole)), *privacy_behind(own, config)]


def privacy_behind(own: RunFolder | None, config: RunConfig) -> list[Guarantee | None]:
    """List the guarantees of a run's chain of backbones. `own` is None for a new run."""
    backbone = backbone_of(own, config) if own else _trace_backbone(config)
    return backbone.link.privacy if backbone else []


def trace_runs(config: RunConfig) -> list[Parent]:
    """Link to each run that a config names. An unreadable one fails later, where it is used."""
    parents = []
    for key, given in config.parent_runs().items():
        with suppress(UserError):
            named, settings = open_run(given)
            root = parent_run(named) or named
            link = Link(
                key=key,
                given=given,
                way=Way.between(root, root),
                seed=None if root == named else settings.seed,
                token=secrets.token_hex(16),
                revision=revision_of(root) if _passes_on_user_data(key, named, settings) else None,
                model=lasting_model(key, named),
            )
            parents.append(Parent(link, root))
    return parents


def _passes_on_user_data(key: str, parent: RunFolder, config: RunConfig) -> bool:
    """Return True unless the child takes only weights pretrained without any user's data."""
    own = seed_folders(parent, config)[0]
    if key != "transfer.start" or not own.start.exists() or start_has_people(own):
        return True
    behind = (link for link in built_from(parent) if link.revision)
    return any(link.key == "transfer.start" or link.key.endswith(".kwargs.run") for link in behind)


def start_has_people(folder: RunFolder) -> bool:
    return bool(load_state(folder.start, tensors=False)["has_people"])


def begin(parents: Sequence[Parent], folder: RunFolder, seeds: Sequence[RunFolder]) -> None:
    """Link a new run to its parents. The top folder's record goes last, vouching for the rest."""
    register(parents, folder)
    for link in (link for link, run in parents if run is None):
        logger.warning(
            "the run that exported %s is not found, so `forget` there will not name this run",
            link.given,
        )
    for own in seeds:
        copy_rewards({link.key: link.inside(run).path for link, run in parents if run}, own)
    for own in dict.fromkeys([*seeds, folder]):
        record(parents, own)


def register(parents: Sequence[Parent], child: RunFolder) -> None:
    """Record in each parent that `child` was built from it."""
    for link, parent in parents:
        if parent is None:
            continue
        way = Way.between(parent, child)
        name = f"{link.token}-{_digest(way.model_dump_json())}.json"
        try:
            parent.make_private()
            parent.used_by.mkdir(exist_ok=True)
            write_json(parent.used_by / name, way.model_dump())
        except OSError as error:
            logger.warning(
                "%s cannot be written (%s), so `forget` there will not name this run",
                parent.path,
                error.strerror,
            )


def record(parents: Sequence[Parent], folder: RunFolder, staged: RunFolder | None = None) -> None:
    """Write a run's links into `folder`, or into the `staged` folder that will replace it."""
    links = [
        link.model_copy(update={"way": Way.between(folder, parent)}) if parent else link
        for link, parent in parents
    ]
    if links or folder.built_from.exists():
        write_json((staged or folder).built_from, {"links": LINKS.dump_python(links)})


def pays_rewards(key: str) -> bool:
    return key == "reward.run" or key.endswith(".kwargs.run")


def copy_rewards(sources: Mapping[str, Path], folder: RunFolder) -> None:
    """Copy a run's reward models into it, so that it resumes with the rewards it began with."""
    for key, path in sources.items():
        if pays_rewards(key):
            parent, config = open_run(path)
            own, config = only_seed(parent, config), config.for_each_seed()[0]
            load_state(own.model)  # Damage is named here, and not in the copy.
            folder.make_private()
            folder.parent_copies.mkdir(exist_ok=True)
            shutil.rmtree(folder.parent_copies / key, ignore_errors=True)
            with replacing(folder.parent_copies / key) as staged:
                (copy := RunFolder(staged)).path.mkdir()
                shutil.copyfile(own.model, copy.model)
                write_text(copy.config, to_yaml(_without_names(config)))


def _without_names(config: RunConfig) -> State:
    """Return a config without ids or file names, which a copy that only predicts does not need."""
    values: State = config.model_dump() | {"exclude_users": []}
    data = values.get("data", {})
    data |= {key: f"the parent's {key}" for key in ("path", "test_path") if data.get(key)}
    return values


def located(config: SomeConfig, folder: RunFolder | None) -> SomeConfig:
    """Point a stored run's config at its parents: its own copies, or wherever they are now.

    A key that was edited since, as `mentor.run` may be, is left as it is.
    """
    if folder is None or not (named := config.parent_runs()):
        return config
    paths = {}
    for link, parent in find_parents(folder):
        if named.get(link.key) == link.given:
            if (copy := folder.parent_copies / link.key).is_dir():
                paths[link.key] = copy
            elif parent:
                paths[link.key] = link.inside(parent).path
    return with_paths(config, paths)


def with_paths(config: SomeConfig, paths: Mapping[str, Path]) -> SomeConfig:
    """Return the config with each of these dotted keys set to its path."""
    if not paths:
        return config
    values = config.model_dump(context=KEEP_TABLES)
    for key, path in paths.items():
        *sections, name = (int(part) if part.isdecimal() else part for part in key.split("."))
        functools.reduce(operator.getitem, sections, values)[name] = str(path)  # type: ignore[arg-type,index]
    return config.model_validate(values)
