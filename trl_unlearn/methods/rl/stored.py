"""What other runs may take from a stored agent: its policy, and the steps that it learned from."""

from typing import Any, ClassVar, Protocol, runtime_checkable

import torch

from trl_unlearn.agents.mentor.gate import Gate, GatedPolicy
from trl_unlearn.core.interfaces import Policy
from trl_unlearn.core.log import Log
from trl_unlearn.core.spaces import Codecs
from trl_unlearn.core.state import State, as_arrays
from trl_unlearn.methods.base import StoredRun
from trl_unlearn.methods.user_objects import UserObjects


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
    """Return a model's policy, under any gate that it has, so that its action may be `ASK`."""
    policy = method.policy(model, user_objects, device)
    if "gate" in model:
        policy = GatedPolicy(policy, [Gate(**as_arrays(model["gate"]))], model["substitutes"])
    return policy, Codecs.from_description(model["spaces"])
