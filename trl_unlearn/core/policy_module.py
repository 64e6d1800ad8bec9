"""A trained policy as a torch module, on which `agent.module` and exports are built."""

from typing import Any

from torch import Tensor, nn

from trl_unlearn.core.errors import UserError


class PolicyModule(nn.Module):
    """Maps encoded observations `[n, size]`, and their steps in the episode, to encoded actions.

    Define `q_values` to act greedily, or else `forward`. Neither may branch on a tensor's values,
    which `torch.export` cannot trace. A policy that acts in NumPy keeps its precision here.
    """

    # How many steps the policy tells apart, if it depends on the step at all.
    horizon: int | None = None
    # Whether `forward` returns `(action, ask)`.
    can_ask = False

    def q_values(self, rows: Tensor, step: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no action values")

    def forward(self, rows: Tensor, step: Tensor) -> Any:
        return self.q_values(rows, step).argmax(1)


def module_of(policy: object) -> PolicyModule:
    """Return `policy.module()`, which a policy defines if it can be exported."""
    if not hasattr(policy, "module"):
        raise UserError(f"{type(policy).__name__} has no torch module: it lacks a `module` method")
    module: PolicyModule = policy.module()
    return module
