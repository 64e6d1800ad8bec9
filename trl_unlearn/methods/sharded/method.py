"""The methods that deal people among shards: `sharded` acts, and `logged` learns from a log."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trl_unlearn.agents.agent import Agent
from trl_unlearn.agents.named_agent import NamedAgent
from trl_unlearn.configs.common import RunConfig
from trl_unlearn.configs.sharded import LoggedConfig, ShardedConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.log import JOINS, NEVER_JOINS, Log
from trl_unlearn.core.people import NOBODY, Forgotten, Roster, all_but
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.state import State
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.log_schema import COLUMNS, LogSchema
from trl_unlearn.data.named_log import EPISODE, NamedLog
from trl_unlearn.data.observations import read_named_observations
from trl_unlearn.data.stored import load_log
from trl_unlearn.data.unseen_logs import unseen_transitions
from trl_unlearn.exporting.cards import ModelDescription
from trl_unlearn.exporting.facts import data_source
from trl_unlearn.exporting.writing import CPU, ExportTarget
from trl_unlearn.methods.base import (
    Addition,
    AuditOptions,
    Context,
    EvalOptions,
    Finding,
    Outputs,
    Revised,
    Revision,
    StoredRun,
    UserFile,
)
from trl_unlearn.methods.off_policy.algorithms import algorithm_of, load_networks
from trl_unlearn.methods.rl.card import IF_REPEATABLE, describe_agent
from trl_unlearn.methods.rl.estimating import estimate_agent
from trl_unlearn.methods.rl.method import AgentMethod, chosen_actions
from trl_unlearn.methods.rl.stored import joined_steps, stored_policy
from trl_unlearn.methods.rl.users import check_roster, logged_users, users_of_log
from trl_unlearn.methods.sharded import audit
from trl_unlearn.methods.sharded.batches import add_batch, without_emptied_batches
from trl_unlearn.methods.sharded.building import build_sharded, train_shards
from trl_unlearn.methods.sharded.dataset import find_log, stored_log
from trl_unlearn.methods.sharded.held_out import split_log
from trl_unlearn.methods.sharded.history import ShardHistory
from trl_unlearn.methods.sharded.named_export import describe_named, export_named, rare_values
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


class LoggedMethod(ShardedMethod):
    """`method: logged`: the same, on episodes that were logged."""

    title = "Sharded {} agent, trained on logged episodes"

    def build(self, context: Context[ShardedConfig]) -> Setup:
        return build_sharded(context)

    def add(
        self, run: StoredRun[LoggedConfig], batch: Addition, cleanup: ExitStack
    ) -> tuple[RunConfig, list[Revised]]:
        return add_batch(run, batch, cleanup)

    def load(self, run: StoredRun[LoggedConfig]) -> Agent:
        policy, codecs = stored_policy(self, model := run.model(), run.user_objects, run.device)
        if COLUMNS not in model:
            return Agent(policy, codecs)
        return NamedAgent(policy, codecs, LogSchema(**model[COLUMNS]))

    def predict(self, run: StoredRun[LoggedConfig], file: TableSource) -> Iterator[Outputs]:
        if COLUMNS not in read_model(run.folder, tensors=False):
            return super().predict(run, file)
        policy, codecs = stored_policy(self, model := run.model(), run.user_objects, run.device)
        schema, data = LogSchema(**model[COLUMNS]), run.config.data
        chunks = read_named_observations(file, schema, codecs, data.keys, data.user_column)
        if schema.entries:
            chosen = chosen_actions(policy, codecs, chunks)
            return (dict(zip(schema.entries, each.T.tolist(), strict=True)) for each in chosen)
        return (
            {"action": [schema.actions[at] for at in actions.tolist()]}
            for actions in chosen_actions(policy, codecs, chunks)
        )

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
        if COLUMNS not in model:
            return super().export(run, model, target)
        return export_named(run, model, *stored_policy(self, model, run.user_objects, CPU), target)

    def personal_parts(self, model: State) -> Iterable[PersonalPart]:
        return rare_values(model) if COLUMNS in model else ()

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

    def users(self, run: StoredRun[LoggedConfig], asked: frozenset[str]) -> Iterator[UserFile]:
        folder, config = run.folder, run.config
        if config.data.path or folder.log.exists():
            if folder.log.exists() or folder.model.exists():
                log = stored_log(config, folder)
            else:
                log = find_log(config, all_but(config.exclude_users, Forgotten()), None, folder)
            if log.is_named or JOINS not in log.steps:
                yield users_of_log("data.path", log, log.is_named)
            else:
                yield users_of_log("data.path", log.take(log.steps[JOINS] == 0), log.is_named)
                if (is_test := log.steps[JOINS] == NEVER_JOINS).any():
                    yield users_of_log("data.test_path", log.take(is_test), log.is_named)
                if (is_added := (log.steps[JOINS] > 0) & ~is_test).any():
                    yield users_of_log("data.added", log.take(is_added), True)
        yield from logged_users(run)

    def visitors(self, run: StoredRun[LoggedConfig], asked: frozenset[str]) -> Counter[str]:
        return Counter()

    def config_without(self, run: StoredRun[LoggedConfig], forgotten: Forgotten) -> LoggedConfig:
        log = run.seeds()[0].folder.log
        if not ((run.config.data.added or run.config.data.test_path) and log.exists()):
            return run.config
        return without_emptied_batches(run.config, load_log(log).only(all_but((), forgotten)))
