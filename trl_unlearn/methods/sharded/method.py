"""The methods that deal people among shards: `sharded` acts, and `logged` learns from a log."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.sharded import LoggedConfig, ShardedConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.log import JOINS, Log
from trl_unlearn.core.people import NOBODY, Roster
from trl_unlearn.core.state import State
from trl_unlearn.data.log_schema import COLUMNS, LogSchema
from trl_unlearn.data.named_log import EPISODE, NamedLog
from trl_unlearn.data.unseen_logs import unseen_transitions
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.exporting.facts import data_source
from trl_unlearn.exporting.writing import ExportTarget
from trl_unlearn.methods.base import (
    Addition,
    AuditOptions,
    Context,
    EvalOptions,
    Finding,
    Revised,
    Revision,
    StoredRun,
)
from trl_unlearn.methods.off_policy.algorithms import algorithm_of, load_networks
from trl_unlearn.methods.rl.card import IF_REPEATABLE, describe_agent
from trl_unlearn.methods.rl.dataset import stored_log
from trl_unlearn.methods.rl.estimating import estimate_agent
from trl_unlearn.methods.rl.from_log import FromLogMethod
from trl_unlearn.methods.rl.method import AgentMethod
from trl_unlearn.methods.rl.named_export import describe_named
from trl_unlearn.methods.rl.stored import joined_steps
from trl_unlearn.methods.rl.users import check_roster
from trl_unlearn.methods.sharded import audit
from trl_unlearn.methods.sharded.adding import add_batch
from trl_unlearn.methods.sharded.building import build_sharded, train_shards
from trl_unlearn.methods.sharded.held_out import split_log
from trl_unlearn.methods.sharded.history import ShardHistory
from trl_unlearn.methods.sharded.unlearn import ShardedRevision
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.opening import read_model, require_file
from trl_unlearn.store.snapshots import stops
from trl_unlearn.training.runner import Setup

BY_SHARD = "exactly, by training their shard again without them"


class ShardedMethod(AgentMethod[Any]):
    """`method: sharded`: each shard of people trains an off-policy agent of its own."""

    title = "Sharded {} agent"

    def build(self, context: Context[ShardedConfig]) -> Setup:
        check_roster(context)
        return build_sharded(context)

    def train_part(self, run: StoredRun[ShardedConfig], part: int | None, parts: int) -> None:
        train_shards(run, part, parts)

    def revision(self, context: Context[ShardedConfig]) -> Revision:
        return ShardedRevision(context)

    def audit(self, run: StoredRun[ShardedConfig], options: AuditOptions) -> tuple[State, Finding]:
        return audit.audit_sharded(run, options)

    def audit_report(self, result: Mapping[str, Any]) -> Iterator[str]:
        return audit.report(result)

    def policy(self, model: State, user_objects: UserObjects, device: torch.device) -> Policy:
        shards, codecs = list(model["shards"].values()), Codecs.from_description(model["spaces"])
        networks = load_networks(model, shards, user_objects, device)
        return algorithm_of(model).ensemble_policy(networks, codecs, len(shards))

    def describe(self, config: ShardedConfig, model: State) -> ModelDescription:
        about = describe_agent(self.title.format(algorithm_of(model).title), config, model)
        return replace(about, forgets=BY_SHARD + IF_REPEATABLE)

    def steps(self, run: StoredRun[Any]) -> Log:
        config, model = run.config, read_model(run.folder, tensors=False)
        roster = Roster(config.roster, run.user_filter)
        history = ShardHistory(config, roster, config.seed, run.folder)
        steps, shards = stops(model["step"], config.snapshot_every), map(int, model["shards"])
        return joined_steps(
            [(history.roster_of(at), history.store.records(at, steps, "target")) for at in shards]
        )

    def episodes_begun(
        self, run: StoredRun[ShardedConfig], roster: Roster, saved: State
    ) -> Counter[str]:
        return ShardHistory(run.config, roster, run.config.seed, run.folder).visitors()


class LoggedMethod(FromLogMethod, ShardedMethod):
    """`method: logged`: the same, on episodes that were logged."""

    title = "Sharded {} agent, trained on logged episodes"

    def build(self, context: Context[ShardedConfig]) -> Setup:
        return build_sharded(context)

    def add(
        self, run: StoredRun[LoggedConfig], batch: Addition, cleanup: ExitStack
    ) -> tuple[RunConfig, list[Revised]]:
        return add_batch(run, batch, cleanup)

    def evaluate(self, run: StoredRun[LoggedConfig], options: EvalOptions) -> State:
        config, is_given = run.config, options.data or options.overrides or run.user_objects.env
        if is_given or options.gif or config.env.id or not config.holds_out:
            return super().evaluate(run, options)

        def held_out(model: State) -> Log:
            if (log := split_log(stored_log(config, run.seeds()[0].folder), config)[1]) is None:
                raise UserError("no one is held out: give other people's episodes with --data")
            if not isinstance(log, NamedLog):
                return log
            codecs = Codecs.from_description(model["spaces"])
            return unseen_transitions("the held-out log", log, LogSchema(**model[COLUMNS]), codecs)

        require_file(run.seeds()[0].folder.log)
        return estimate_agent(self, run, held_out, options.samples)

    def learned_from(self, run: StoredRun[LoggedConfig]) -> Collection[str]:
        if not (folder := run.seeds()[0].folder).log.exists():
            return ()
        log = stored_log(run.config, folder)
        return split_log(log, run.config)[0].users if log.is_named else ()

    def export(self, run: StoredRun[LoggedConfig], model: State, target: ExportTarget) -> str:
        if "diverged" in model:
            raise UserError(
                f"{run.folder.path} is not exported, since {model['diverged']}. Train "
                "`exact_logged` instead, or lower gamma or lr"
            )
        return super().export(run, model, target)

    def describe(self, config: ShardedConfig, model: State) -> ModelDescription:
        about = super().describe(config, model)
        about = describe_named(about, model) if COLUMNS in model else about
        own = data_source("logged episodes", config.value_of("data.path"))
        return replace(about, sources=[own, *about.sources[1:]], forgets=BY_SHARD)

    def steps(self, run: StoredRun[LoggedConfig]) -> Log:
        log = split_log(stored_log(run.config, run.folder), run.config)[0]
        steps = {name: column for name, column in log.steps.items() if name != JOINS}
        if log.is_named is False:  # Its episodes' numbers would name the new run's people.
            if isinstance(log, NamedLog):
                steps[EPISODE] = np.array(log.users, object)[steps["user"]]
            return replace(log, users=[], steps=steps | {"user": np.full(len(log), NOBODY)})
        return replace(log, steps=steps)
