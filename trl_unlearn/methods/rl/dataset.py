"""Gets a logged run's steps: from its own copy, the user's file, or random play."""

import logging
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from trl_unlearn.configs.from_log import AddedSection, FromLogConfig
from trl_unlearn.core.codecs import MAX_ACTIONS, Codecs
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.format_1.ids import settled_by_file
from trl_unlearn.core.log import IS_FIRST, JOINS, NEVER_JOINS, Log
from trl_unlearn.core.masks import MASK
from trl_unlearn.core.people import Queue, Roster, UserFilter
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.table import spell
from trl_unlearn.data.action_columns import unbounded, with_action_vectors
from trl_unlearn.data.id_columns import USUAL_COLUMN
from trl_unlearn.data.ids import check_exclusions, require_none_passed_over, settle_ids
from trl_unlearn.data.log_schema import require_plain_actions
from trl_unlearn.data.logs import read_log
from trl_unlearn.data.named_log import EPISODE, NEXT, STYLE, NamedLog
from trl_unlearn.data.placeholders import PlaceholderCheck
from trl_unlearn.data.stored import load_log
from trl_unlearn.methods.rl.environments import EnvFactory
from trl_unlearn.rollout.env_runner import EnvRunner, Step
from trl_unlearn.store.run_folder import RunFolder

logger = logging.getLogger(__name__)

OBSERVED = "observation", "next_observation"


def find_log(
    config: FromLogConfig,
    user_filter: UserFilter,
    spaces: EnvFactory | None,
    folder: RunFolder | None,
) -> Log:
    """Return the run's log. Once it has its copy, the user's file is never read again.

    Placeholders are named only for a new run, which has no `folder` yet.
    """
    if folder and folder.log.exists():
        return stored_log(config, folder)
    if folder and folder.model.exists():
        raise UserError(f"{folder.log} is missing")
    data, met = config.data, set[str]()
    batches = [added for added in data.added if added.path is not None]
    has_more = bool(batches or data.test_path)

    def notes(user: str) -> bool:
        met.add(user)
        # The first batch may be left with no one, as long as a later one is not.
        return has_more or user_filter(user)

    check = None if folder else PlaceholderCheck("data.lost_rewards={}", user_filter)
    log = _first_batch(config, notes, spaces, check)
    is_named = isinstance(log, NamedLog)
    if config.device == "mps" and spaces is None and not is_named:  # It has no float64.
        rows = {name: log.steps[name].astype(np.float32) for name in OBSERVED}
        log = replace(log, steps=log.steps | rows)
    codecs = spaces.codecs if spaces else None
    if has_more and not (spaces or is_named):
        codecs = spaces_of(log, data.actions or MAX_ACTIONS)
    if data.test_path is not None:
        log = _with_test_file(config, log, codecs, check and replace(check, earlier=log))
    for added in batches:
        batch = read_batch(config, added, log, codecs, check and replace(check, earlier=log))
        log = with_batch(log, batch, config, added)
    source = data.path or "the generated log"
    met.update(log.users)
    check_exclusions(source, met, user_filter, bool(log.is_named), data.user_column)
    require_none_passed_over(source, met, user_filter)
    if has_more and not len(log := log.only(user_filter)):
        raise UserError("exclude_users leaves no one in the log")
    return log


def stored_log(config: FromLogConfig, folder: RunFolder) -> Log:
    """Load the run's copy. If it does not say whether its ids are real, the config or file may."""
    log, data = load_log(folder.log), config.data
    if log.is_named is not None:
        return log
    if data.path is None or data.user_column not in (USUAL_COLUMN, None):
        return replace(log, is_named=True)
    path = data.table(data.path)

    def read(column: str | None) -> Log:
        needed = column is not None
        return read_log(path, user_column=column, needs_users=needed, user_filter=bool, codecs=None)

    return settled_by_file(log, data.user_column, read)


def _first_batch(
    config: FromLogConfig,
    user_filter: UserFilter,
    spaces: EnvFactory | None,
    check: PlaceholderCheck | None,
) -> Log:
    data = config.data
    if data.path is not None:
        return read_log(
            data.table(data.path),
            user_column=data.user_column,
            user_filter=user_filter,
            codecs=spaces.codecs if spaces else None,
            actions=data.actions,
            keys=data.keys,
            lost_rewards=data.lost_rewards,
            check=check,
        )
    assert spaces is not None
    logger.warning("data.path is not set, so the log is of random play in %s", config.env.id)
    with spaces.first_use("in random play"):
        log = _random_play(spaces, data.generated_episodes, config.eval.max_steps).only(user_filter)
    if not len(log):
        raise UserError("exclude_users leaves no one in the log")
    return log


def read_batch(
    config: FromLogConfig,
    added: AddedSection,
    like: Log,
    codecs: Codecs | None,
    check: PlaceholderCheck | None,
    user_filter: UserFilter = lambda _user: True,
    known: Collection[str] = (),
) -> Log:
    """Read everyone's rows, and refuse another spelling of someone whom `user_filter` keeps out.

    Ids that the run has `known` all along pass. A batch needs ids, since episodes counted from 0
    would name the earlier people.
    """
    assert added.path is not None
    if config.data.user_column is None:
        raise _cannot_grow(added)
    lost = config.data.lost_rewards
    if added.lost_rewards is not None:
        lost = [*(lost or ()), *added.lost_rewards]
    batch = read_log(
        config.table(added.path),
        user_column=config.data.user_column,
        needs_users=True,
        user_filter=lambda _user: True,
        codecs=codecs,
        keys=config.data.keys,
        like=like,
        lost_rewards=lost,
        check=check,
    )
    require_none_passed_over(added.path, set(batch.users).difference(known), user_filter)
    return batch


def with_batch(log: Log, batch: Log, config: FromLogConfig, added: AddedSection) -> Log:
    if log.is_named is False:
        raise _cannot_grow(added)
    settle_ids({str(added.path): batch.users, "the earlier episodes": log.users})
    both = _joined(log, batch, added.path, config.round_at(added.step))
    if isinstance(both, NamedLog):
        require_plain_actions(f"the log with {added.path}", both)
    return both


def _with_test_file(
    config: FromLogConfig, log: Log, codecs: Codecs | None, check: PlaceholderCheck | None
) -> Log:
    """Merge in the rows of `data.test_path`, so that a deletion reaches them too."""
    data = config.data
    test = read_log(
        config.table(data.test_path).with_split("test"),
        user_column=data.user_column,
        needs_users=bool(log.is_named),
        user_filter=lambda _user: True,
        codecs=codecs,
        keys=replace(data.keys, is_estimated=bool),
        like=log,
        lost_rewards=data.lost_rewards,
        check=check,
    )
    if test.is_named and not log.is_named:
        raise UserError(f"{data.test_path} has a column of ids, and {data.path} has none")
    if not test.is_named:  # Its episodes' numbers would be those of the training file's.
        test = replace(test, users=[f"test-{each}" for each in test.users])
    settle_ids({str(data.test_path): test.users, str(data.path): log.users})
    if both := len(set(test.users).intersection(log.users)):
        raise UserError(
            f"{both:,} of the people in {data.test_path} are in {data.path} too, and so are not "
            "held out: split the log by person, or set data.test_share and no data.test_path"
        )
    return _joined(log, test, data.test_path, NEVER_JOINS)


def _joined(log: Log, batch: Log, path: object, joins: int) -> Log:
    if not isinstance(log, NamedLog):
        return log.followed_by(batch, joins)
    unshared = sorted((log.steps.keys() - {JOINS}) ^ batch.steps.keys())
    unshared = [key for key in unshared if key != "propensity"]
    if other := [key for key in unshared if not key.startswith(STYLE)]:
        name = other[0].replace(NEXT, "next_").replace(EPISODE, "episode")
        raise UserError(f"of {path} and the run's log, only one has a column for {name!r}")
    if log.steps["action"].shape[1:] != batch.steps["action"].shape[1:]:
        raise UserError(f"{path} needs the {len(log.entries)} action columns of the run's log")
    both = log.followed_by(batch, joins)
    if (tie := both.first_tie()) is not None:
        user, time = both.users[both.steps["user"][tie]], spell(both.steps["time"][tie])
        raise UserError(
            f"{path} has a row of {user!r:.60} at a time for which the run already has one "
            f"({time}, with a date as days since 1970): leave out the rows that it has"
        )
    return both


def _cannot_grow(added: AddedSection) -> UserError:
    return UserError(
        f"{added.path} cannot join a log without ids, in which a deletion would miss its people: "
        "train on files that all have a column of ids"
    )


def _random_play(env_factory: EnvFactory, episodes: int, max_steps: int) -> Log:
    """Log uniformly random play. Like a file, it does not depend on the run's seed."""
    rng, queue = generator(0, "generated log"), Queue(Roster(None, lambda _user: True), 0)
    codecs = env_factory.codecs
    runner, played = EnvRunner(env_factory.make(), codecs, queue, "env"), []
    for _ in range(episodes):
        for _ in range(max_steps):
            if (mask := codecs.observations.mask) is None:
                action = codecs.actions.sample(rng)
            else:
                action = int(rng.choice(np.flatnonzero(runner.observe()[mask])))
            record, finished = runner.step(action)
            played.append(record)
            if finished:
                break
        else:
            raise RunError("an episode does not end within eval.max_steps")
    steps = dict(zip(Step._fields, map(np.array, zip(*played, strict=True)), strict=True))
    steps["reward"] = steps["reward"].astype(np.float32)
    steps[IS_FIRST] = np.diff(steps["episode"], prepend=-1) != 0
    mask_size = codecs.observations.width - codecs.observations.size
    return Log([str(user) for user in range(episodes)], steps, mask_size=mask_size)


def spaces_of(log: Log | None, actions: int | None) -> Codecs:
    """Infer a log's spaces. They get no bounds, which would be some person's own values."""
    assert log is not None
    rows, taken = log.steps["observation"], with_action_vectors(log).steps["action"]
    width = rows.shape[1] - log.mask_size
    observations = log.observations or {"type": "Box", "shape": [width], "bytes": False, "scale": 1}
    inside = log.observations and log.observations.get(MASK)
    if taken.ndim > 1:
        space = unbounded(taken.shape[1])
    else:
        count = (inside["size"] if inside else log.mask_size) or actions or int(taken.max()) + 1
        space = {"type": "Discrete", "n": count, "start": 0}
    codecs = Codecs.from_description({"observations": observations, "actions": space})
    return codecs.with_dtype(rows.dtype).with_mask({"size": count} if log.mask_size else inside)
