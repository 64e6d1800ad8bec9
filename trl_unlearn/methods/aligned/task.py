"""Opens an aligned run's simulator, its log and any real environment."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from trl_unlearn.alignment.scales import TOO_WIDE, Encoding, can_align
from trl_unlearn.alignment.simulator import Simulator
from trl_unlearn.configs.aligned import AlignedConfig
from trl_unlearn.core.codecs import BoxCodec, Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.log import Log
from trl_unlearn.core.state import State
from trl_unlearn.data.log_schema import COLUMNS, LogSchema, learn_schema, transitions
from trl_unlearn.data.named_log import NamedLog
from trl_unlearn.methods.base import Context
from trl_unlearn.methods.off_policy.algorithms import describe_model
from trl_unlearn.methods.rl.dataset import find_log
from trl_unlearn.methods.rl.environments import EnvFactory, open_target
from trl_unlearn.methods.rl.sources import OpenSource, source_environments


@dataclass(frozen=True)
class AlignedTask:
    """What an aligned run learns from. `kept_log` is as its folder keeps it.

    The context's config names the algorithm. `real` is only ever evaluated in.
    """

    context: Context[AlignedConfig]
    source: EnvFactory
    real: EnvFactory | None
    kept_log: Log

    @classmethod
    def open(cls, context: Context[Any]) -> "AlignedTask":
        real = None if context.config.env.id is None else open_target(context)
        (source,) = source_environments(context, real).values()
        if not can_align(codecs := source.codecs):
            raise UserError(f"{source.role} shows too much: {TOO_WIDE}")
        config = context.config.for_actions(codecs.actions.is_discrete)
        describe_model(config, codecs)  # It refuses the spaces before any log is read.
        log = find_log(config, context.user_filter, real or source, context.folder)
        return cls(replace(context, config=config), source, real, log)

    @property
    def config(self) -> AlignedConfig:
        return self.context.config

    @property
    def codecs(self) -> Codecs:
        return self.source.codecs

    @property
    def opened_source(self) -> OpenSource:
        return OpenSource(0, self.source.role, self.source, None)

    @functools.cached_property
    def encoding(self) -> Encoding:
        return Encoding(self.codecs)

    @functools.cached_property
    def simulator(self) -> Simulator:
        return Simulator(self.source.make(), self.codecs, self.source.role, self.config.gamma)

    @functools.cached_property
    def schema(self) -> LogSchema | None:
        if not isinstance(self.kept_log, NamedLog):
            return None
        return learn_schema([self.kept_log], self.config.data.history)

    @functools.cached_property
    def steps(self) -> Log:
        """The log's steps, in the simulator's spaces."""
        if self.schema and isinstance(self.kept_log, NamedLog):
            return transitions("the log", self.kept_log, self.schema, self.codecs)
        return self.kept_log

    @functools.cached_property
    def log(self) -> Log:
        """Those steps whose action the simulator can take."""
        if not isinstance(actions := self.codecs.actions, BoxCodec):
            return self.steps
        if not (is_within := actions.are_within(self.steps.steps["action"])).any():
            raise UserError(f"every action in the log is beyond the bounds of {self.source.role}")
        return self.steps if is_within.all() else self.steps.take(is_within)

    @property
    def description(self) -> State:
        """All that the model holds beside its weights. How people wrote their cells stays out."""
        model = describe_model(self.config, self.codecs)
        if self.schema is None:
            return model
        return model | {COLUMNS: replace(self.schema, styles={}, conventions={}).state}

    def without(self, users: frozenset[str]) -> "AlignedTask":
        if not len(rest := self.kept_log.only(lambda user: user not in users)):
            raise UserError("no one would be left in the log: delete the run's folder instead")
        return replace(self, kept_log=rest)
