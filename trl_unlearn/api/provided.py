"""The environments and network that a user passes in Python, or names in a config."""

import copy
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from torch import nn

from trl_unlearn.agents.networks import NetworkFactory
from trl_unlearn.configs.bayes import Network as FrozenNetwork
from trl_unlearn.configs.dqn import FROM_PYTHON, DqnConfig, Network
from trl_unlearn.configs.loading import Config, schema_keys
from trl_unlearn.configs.noisy import NoisyConfig, OwnEncoder
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.importing import import_attribute, import_path
from trl_unlearn.envs.making import env_factory

EnvFactory = Callable[[], gym.Env[Any, Any]]


@dataclass(frozen=True)
class Provided:
    env: Any = None
    source: Any = None
    network: Any = None

    def as_overrides(self) -> dict[str, str]:
        """How the saved config names these, so that it never claims something else was used."""
        named = {
            "env.id": self.env,
            "transfer.source.id": self.source,
            "network.module": self.network,
        }
        return {
            key: value if isinstance(value, str) else import_path(value) or FROM_PYTHON
            for key, value in named.items()
            if value is not None
        }

    def require_named_in(self, config: Config) -> None:
        """A run goes on with what it began with."""
        for key, name in self.as_overrides().items():
            if key not in schema_keys(type(config)):
                raise UserError(f"a {config.method} run has no {key}")
            if name != (recorded := operator.attrgetter(key)(config)):
                raise UserError(f"this run's {key} is {recorded}, and cannot be replaced")

    def target_factory(self, config: DqnConfig | NoisyConfig) -> EnvFactory:
        return env_factory(_choose(self.env, config.env.id, "env"), config.env.kwargs, "env")

    def source_factory(self, config: DqnConfig) -> EnvFactory:
        source = config.transfer.source
        if source.id is None:
            given, kwargs = (
                _choose(self.env, config.env.id, "env"),
                config.env.kwargs | source.kwargs,
            )
        else:
            given, kwargs = _choose(self.source, source.id, "source"), source.kwargs
        return env_factory(given, kwargs, "transfer.source")

    def network_factory(
        self, network: Network | OwnEncoder | FrozenNetwork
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


def _choose(passed: Any, configured: str, argument: str) -> Any:
    if passed is not None:
        return passed
    if configured == FROM_PYTHON:
        raise UserError(
            f"this run's {argument} was passed in Python and cannot be imported: "
            f"call this from Python, with `{argument}=` again"
        )
    return configured
