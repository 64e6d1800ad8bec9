"""Checks a sharded run against retraining, and tests whether its people can be told from others."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trl_unlearn.configs.sharded import ShardedConfig
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.records import Batch, Steps
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.state import State
from trl_unlearn.data.replay import single_steps
from trl_unlearn.methods.base import AuditOptions, Finding, StoredRun
from trl_unlearn.methods.off_policy.algorithms import algorithm_of, load_networks
from trl_unlearn.methods.rl.retraining_audit import audit_each_seed, largest_difference, verdict
from trl_unlearn.methods.sharded.building import build_ensembles
from trl_unlearn.methods.sharded.job import ShardedJob, ShardEnsemble
from trl_unlearn.methods.sharded.partition import Sharding, shard_of
from trl_unlearn.methods.sharded.unlearn import ShardedRevision
from trl_unlearn.ops.auditing import own_rank, rank_margin
from trl_unlearn.store.opening import read_model
from trl_unlearn.store.run_folder import RunFolder
from trl_unlearn.store.snapshots import Snapshots

# Few enough of the people that the shards are much the same without them.
TESTED_PEOPLE, TESTED_SHARE = 200, 0.25
ROWS_PER_PERSON = 256


def audit_sharded(run: StoredRun[ShardedConfig], options: AuditOptions) -> tuple[State, Finding]:
    """Train each seed again from nothing, and return the figures and the verdict."""
    options.require_no_data()
    run.user_objects.require_named_in(run.config)
    trials = options.trials or TESTED_PEOPLE
    return audit_each_seed(
        run, lambda context, own: _audit_seed(ShardedRevision(context), own, trials)
    )


def _audit_seed(revision: ShardedRevision, folder: RunFolder, trials: int) -> dict[str, Any]:
    def train(sharding: Sharding, kept: Iterable[Path] = ()) -> State:
        # Named and placed so that a later deletion reaches what a killed audit leaves.
        with tempfile.TemporaryDirectory(".partial", ".audit", folder.private) as scratch:
            ensembles = build_ensembles(sharding, [revision.seed])
            job = ShardedJob(sharding, ensembles, [Snapshots(Path(scratch), kept)])
            job.train_to(revision.step)
            return job.model(0)

    saved = read_model(folder)
    gap = largest_difference(saved["shards"], train(revision.sharding)["shards"])
    result: State = {"equals_retraining": gap == 0, "largest_difference": gap, "membership": None}
    # Where rounding may differ, a gap proves nothing. The model must still be its snapshots'.
    result["refuted"] = gap != 0 and (
        revision.is_repeatable
        or largest_difference(saved["shards"], _model_of(revision)["shards"]) != 0
    )
    if len(saved["shards"]) > 1 and (people := _some_people(revision, trials)):
        rest, kept, _ = revision.rewind(frozenset(people))
        if rest.is_encoded_like(revision.sharding) and len(rest.shards(revision.seed)) > 1:
            result["membership"] = _membership(revision, people, saved, train(rest, kept))
    return result


def _model_of(revision: ShardedRevision) -> State:
    """Return the model that the run's last snapshots make."""
    ensemble = ShardEnsemble(revision.sharding, revision.seed)
    ensemble.load(revision.store, revision.step)
    return ensemble.model()


def _some_people(revision: ShardedRevision, trials: int) -> dict[str, Steps]:
    """Choose some of the people at random, and return each one's first steps."""
    sharding, history, tables = revision.sharding, revision.history, []
    if sharding.log is not None:
        tables.append((sharding.log.users, sharding.log.steps))
    else:
        shards = sharding.shards(revision.seed)
        tables += [(history.people_of(at), history.records(at, "target")) for at in shards]
    owners = [(names, table, user) for names, table in tables for user in np.unique(table["user"])]
    count = min(trials, int(TESTED_SHARE * len(owners)))
    people = {}
    for pick in generator(revision.seed, "audit").choice(len(owners), count, replace=False):
        names, table, user = owners[pick]
        rows = np.flatnonzero(table["user"] == user)[:ROWS_PER_PERSON]
        columns = {name: column[rows] for name, column in table.items()}
        people[names[user]] = single_steps(columns, sharding.config.gamma)
    return people


def _membership(
    revision: ShardedRevision, people: dict[str, Steps], before: State, after: State
) -> dict[str, Any] | None:
    """Measure how often a person's shard fits their steps better than one that never saw them."""
    sharding, found = revision.sharding, {}
    homes = {user: str(shard_of(sharding.config, revision.seed, user)) for user in people}
    if not (tested := [user for user in people if homes[user] in after["shards"]]):
        return None
    for name, model in (("before", before), ("after", after)):
        shards, user_objects = list(model["shards"].values()), sharding.context.user_objects
        networks = load_networks(model, shards, user_objects, torch.device("cpu"))
        errors = np.stack([_errors(model, networks, people[user]) for user in tested])
        own = np.array([list(model["shards"]).index(homes[user]) for user in tested])
        found[name] = own_rank(errors, own)
    return found | {"people": len(tested), "margin": rank_margin(len(tested), len(after["shards"]))}


def _errors(model: State, networks: Any, steps: Steps) -> Array:
    """Return each shard's mean squared TD error on the same steps."""
    rows = Batch.of_members([steps] * len(model["shards"]))
    return algorithm_of(model).td_errors(networks, rows).square().mean(1).numpy()


def report(result: Mapping[str, Any]) -> Iterator[str]:
    for each in result["runs"]:
        yield verdict(each)
        if test := each["membership"]:
            yield (
                f"  Membership test on {test['people']:,} people (chance is 0.50 ± "
                f"{test['margin']:.2f}): {test['before']:.2f} now, {test['after']:.2f} in a copy "
                "that forgot them."
            )
        else:
            yield "  There are too few people or shards for a membership test."
