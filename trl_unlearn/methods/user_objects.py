"""The environments and network that a user passes in Python, or names in a config."""

import copy
import functools
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from trl_unlearn.agents.nn.networks import NetworkFactory
from trl_unlearn.configs.agents import ActingConfig, AgentConfig
from trl_unlearn.configs.bayes import BayesNetworkSection
from trl_unlearn.configs.common import RunConfig, WrapperSection
from trl_unlearn.configs.loading import schema_keys
from trl_unlearn.configs.noisy import NoisyConfig, OwnEncoderSection
from trl_unlearn.configs.off_policy import LayersSection
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.importing import import_attribute, import_path
from trl_unlearn.core.table_source import FROM_PYTHON
from trl_unlearn.envs.making import EnvMaker, Wrapping, env_maker, is_named_factory


@dataclass(frozen=True)
class UserObjects:
    """The arguments of a command that stand in for what a config would name."""

    env: Any = None
    source: Any = None
    network: Any = None
    mentor: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.source, Mapping):
            object.__setattr__(self, "source", [self.source])

    @property
    def _has_several(self) -> bool:
        return isinstance(self.source, list | tuple)

    def as_overrides(self, factories: bool = True) -> dict[str, Any]:
        """Return the keys that name these in a saved config, which must not name anything else.

        With `factories`, a function that a config may name as an environment is named too.
        """

        def name(passed: Any) -> str:
            return _name(passed, functions=factories and is_named_factory(passed))

        named = {"env.id": self.env, "network.module": self.network}
        if not self._has_several:
            named["transfer.source.id"] = self.source
        overrides: dict[str, Any] = {
            key: name(value) for key, value in named.items() if value is not None
        }
        if self._has_several:
            overrides["transfer.sources"] = [
                dict(each) if isinstance(each, Mapping) else {"id": name(each)}
                for each in self.source
            ]
        if isinstance(self.mentor, os.PathLike):
            overrides["mentor.run"] = os.fspath(self.mentor)
        elif self.mentor is not None:
            overrides |= {"mentor.id": _name(self.mentor, functions=True), "mentor.run": None}
        return overrides

    def require_named_in(self, config: RunConfig) -> None:
        """Refuse objects other than those that the run began with."""
        unnamed = self.as_overrides(factories=False)  # As earlier releases recorded a function.
        for key, name in self.as_overrides().items():
            if key not in schema_keys(type(config)):
                raise UserError(f"a {config.method} run has no {key}")
            recorded, names = operator.attrgetter(key)(config), [name, unnamed[key]]
            if key == "transfer.sources":
                names = [[each.get("id") for each in sources] for sources in names]
                recorded = [each.id for each in recorded]
            if recorded not in names:
                raise UserError(f"this run's {key} is {recorded}, and cannot be replaced")

    def require_a_place_for_the_source(self, config: AgentConfig) -> None:
        transfer = config.transfer
        is_single = self.source is not None and not self._has_several
        if is_single and (transfer.sources or transfer.source.is_logged):
            raise UserError("the config has other sources: pass them all, as `source=[...]`")

    def target_maker(self, config: ActingConfig | NoisyConfig) -> EnvMaker:
        target = _choose(self.env, config.env.id, "env")
        return env_maker(target, config.env.kwargs, "env", _wrappings(config.env.wrappers))

    def source_maker(self, config: AgentConfig, number: int) -> EnvMaker:
        key, source = list(config.transfer.given.items())[number]
        if source.id is None:
            target = _choose(self.env, config.env.id, "env")
            wrappers = config.env.wrappers if source.wrappers is None else source.wrappers
            return env_maker(target, config.env.kwargs | source.kwargs, key, _wrappings(wrappers))
        passed = self.source[number] if self._has_several else self.source
        given = _choose(None if isinstance(passed, Mapping) else passed, source.id, "source")
        return env_maker(given, source.kwargs, key, _wrappings(source.wrappers or ()))

    def mentor_for(self, configured: str) -> Any:
        return _choose(self.mentor, configured, "mentor")

    def network_factory(
        self, network: LayersSection | OwnEncoderSection | BayesNetworkSection
    ) -> NetworkFactory | None:
        if network.module is None:
            if self.network is not None:
                raise UserError("this run has the built-in network: leave out `network=`")
            return None
        given = _choose(self.network, network.module, "network")
        if isinstance(given, nn.Module):
            return lambda _shape, _outputs: copy.deepcopy(given)
        if isinstance(given, str):
            # A config may build modules only: calling any function that it names would be `eval`.
            found = import_attribute(given)
            if not (isinstance(found, type) and issubclass(found, nn.Module)):
                raise UserError(
                    f"network.module: {given!r} does not name an nn.Module as module:Class"
                )
            return functools.partial(found, **network.kwargs)
        return lambda shape, outputs: given(shape, outputs, **network.kwargs)


def _wrappings(wrappers: Sequence[WrapperSection]) -> list[Wrapping]:
    return [(each.id, each.kwargs) for each in wrappers]


def _name(passed: Any, functions: bool = False) -> str:
    return passed if isinstance(passed, str) else import_path(passed, functions) or FROM_PYTHON


def _choose(passed: Any, configured: str, argument: str) -> Any:
    if passed is not None:
        return passed
    if configured == FROM_PYTHON:
        raise UserError(
            f"this run's {argument} was passed in Python and cannot be imported: "
            f"call this from Python, with `{argument}=` again"
        )
    return configured
