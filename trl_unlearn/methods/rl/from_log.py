"""The part of the `Method` protocol that is the same for every agent that learns from a log."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from trl_unlearn.agents.agent import Agent
from trl_unlearn.agents.named_agent import NamedAgent
from trl_unlearn.configs.from_log import FromLogConfig
from trl_unlearn.core.log import JOINS, NEVER_JOINS
from trl_unlearn.core.people import Forgotten, all_but
from trl_unlearn.core.personal import PersonalPart
from trl_unlearn.core.state import State
from trl_unlearn.core.table_source import TableSource
from trl_unlearn.data.log_schema import COLUMNS, LogSchema
from trl_unlearn.data.observations import read_named_observations
from trl_unlearn.data.stored import load_log
from trl_unlearn.exporting.writing import CPU, ExportTarget
from trl_unlearn.methods.base import (
    Outputs,
    StoredRun,
    UserFile,
)
from trl_unlearn.methods.rl.batches import without_emptied_batches
from trl_unlearn.methods.rl.dataset import find_log, stored_log
from trl_unlearn.methods.rl.method import AgentMethod, chosen_actions
from trl_unlearn.methods.rl.named_export import export_named, rare_values
from trl_unlearn.methods.rl.stored import stored_policy
from trl_unlearn.methods.rl.users import logged_users, users_of_log
from trl_unlearn.store.opening import read_model


class FromLogMethod(AgentMethod[Any]):
    """An agent whose people are those of a log, and which takes that log's own columns."""

    def load(self, run: StoredRun[Any]) -> Agent:
        policy, codecs = stored_policy(self, model := run.model(), run.user_objects, run.device)
        if COLUMNS not in model:
            return Agent(policy, codecs)
        return NamedAgent(policy, codecs, LogSchema(**model[COLUMNS]))

    def predict(self, run: StoredRun[Any], file: TableSource) -> Iterator[Outputs]:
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

    def export(self, run: StoredRun[Any], model: State, target: ExportTarget) -> str:
        if COLUMNS not in model:
            return super().export(run, model, target)
        return export_named(run, model, *stored_policy(self, model, run.user_objects, CPU), target)

    def personal_parts(self, model: State) -> Iterable[PersonalPart]:
        return rare_values(model) if COLUMNS in model else ()

    def users(self, run: StoredRun[Any], asked: frozenset[str]) -> Iterator[UserFile]:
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

    def visitors(self, run: StoredRun[Any], asked: frozenset[str]) -> Counter[str]:
        return Counter()

    def config_without(self, run: StoredRun[FromLogConfig], forgotten: Forgotten) -> FromLogConfig:
        log = run.seeds()[0].folder.log
        if not ((run.config.data.added or run.config.data.test_path) and log.exists()):
            return run.config
        return without_emptied_batches(run.config, load_log(log).only(all_but((), forgotten)))
