"""Reads a stored agent's policy, and the steps that it learned from with each person's id."""

import logging
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
import torch

from trl_unlearn.agents.masking import masked
from trl_unlearn.agents.mentor.gate import Gate, GatedPolicy
from trl_unlearn.configs.agents import AgentConfig
from trl_unlearn.core.codecs import Codecs
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import Array, Policy
from trl_unlearn.core.log import Log
from trl_unlearn.core.people import Roster
from trl_unlearn.core.state import State, as_arrays
from trl_unlearn.data.log_schema import COLUMNS, LogSchema
from trl_unlearn.data.logs import unbroken
from trl_unlearn.data.saved_replay import records_of_copy
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.methods.lookup import method_of
from trl_unlearn.methods.rl.users import first_visitors
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.checkpoints import load_checkpoint
from trl_unlearn.store.opening import only_seed, open_run, read_model

logger = logging.getLogger(__name__)


@runtime_checkable
class Acts(Protocol):
    """A method whose model is a policy. Unless it `is_stationary`, that depends on the step."""

    is_stationary: ClassVar[bool]

    def policy(self, model: State, user_objects: UserObjects, device: torch.device) -> Policy:
        """Return the policy in a model, without any gate."""


@runtime_checkable
class LendsSteps(Protocol):
    """A method whose run can be another's source."""

    def steps(self, run: StoredRun[Any]) -> Log:
        """Return the target's steps that one seed still holds, with each person's id."""


def stored_policy(
    method: Acts, model: State, user_objects: UserObjects, device: torch.device
) -> tuple[Policy, Codecs]:
    """Return a model's policy, under any mask and gate, so that it may ask."""
    if "diverged" in model:
        logger.warning("this agent is not to be trusted: %s", model["diverged"])
    policy = method.policy(model, user_objects, device)
    if "gate" in model:
        policy = GatedPolicy(policy, [Gate(**as_arrays(model["gate"]))], model["substitutes"])
    codecs = Codecs.from_description(model["spaces"])
    return masked(policy, codecs.observations), codecs


def require_playable(model: State, run: object) -> None:
    """Refuse to put a named log's agent in an environment, unless its columns map onto one."""
    if COLUMNS in model and not LogSchema(**model[COLUMNS]).suits_an_environment:
        raise UserError(
            f"{run} learned from a log's own columns, and can play in an environment only if its "
            "features are numbers without gaps, and data.columns.actions lists the actions in order"
        )


def steps_of_run(run: str) -> tuple[Log, Codecs]:
    """Return a run's steps in its target, as far as it still holds them, and its codecs."""
    folder, config = open_run(run)
    if not isinstance(method := method_of(config), LendsSteps):
        raise UserError(f"{folder.path} is a {config.method} run, which has no steps to lend")
    folder = only_seed(folder, config)
    model = read_model(folder, tensors=False)
    if not folder.read_summary().get("step", model["step"]):
        raise UserError(f"{folder.path} has taken no step yet: `resume` trains it")
    if not folder.checkpoint.exists():
        raise UserError(f"{folder.path} has no private/ folder, which held its steps")
    steps = method.steps(StoredRun(folder, config.for_each_seed()[0]))
    return steps, Codecs.from_description(model["spaces"])


def steps_in_replay(run: StoredRun[AgentConfig]) -> Log:
    """Return the steps in the checkpoint of an agent that learned online."""
    copies = records_of_copy(load_checkpoint(run.folder)["job"]["target_replay"])
    for at, own in enumerate(copies):  # The copies take turns in the queue.
        own["episode"] = own["episode"] * len(copies) + at
    return joined_steps([(Roster(run.config.roster, run.user_filter), own) for own in copies])


def joined_steps(parts: list[tuple[Roster, dict[str, Array]]]) -> Log:
    """Join records into one log. A record's `user` is a place in its own part's roster."""
    users: dict[str, int] = {}
    for roster, records in parts:
        queue = first_visitors(roster, records["user"].max() + 1)
        owners = [users.setdefault(queue[place], len(users)) for place in records["user"].tolist()]
        records["user"] = np.array(owners)
    steps = {name: np.concatenate([own[name][:] for _, own in parts]) for name in parts[0][1]}
    # Two shards' episodes may have the same number, but never the same owner.
    changes = np.diff(steps["episode"], prepend=0) | np.diff(steps["user"], prepend=0)
    return Log(list(users), steps | {"episode": unbroken((changes != 0).cumsum(), steps)})
