"""Deep reinforcement learning for agents that learn from people.

The names in `__all__`, here and in the modules `envs`, `nn` and `extend`, are the public interface.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trl_unlearn import envs

# The function shares its name with the subpackage. Importing it loads the subpackage first, so
# the function is bound last and no later import replaces it.
from trl_unlearn.api.listing import configs
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.report import Report
from trl_unlearn.core.version import VERSION

if TYPE_CHECKING:
    from trl_unlearn.agents.agent import Agent
    from trl_unlearn.api.adding import add
    from trl_unlearn.api.auditing import audit
    from trl_unlearn.api.checking import check
    from trl_unlearn.api.comparing.command import compare
    from trl_unlearn.api.exporting import export
    from trl_unlearn.api.forgetting import forget
    from trl_unlearn.api.recipes import recipe
    from trl_unlearn.api.sweeping.command import sweep
    from trl_unlearn.api.training import resume, train
    from trl_unlearn.api.using import evaluate as eval
    from trl_unlearn.api.using import load, predict
    from trl_unlearn.methods.bayes.model import BayesModel
    from trl_unlearn.methods.reward.model import RewardModel

__version__ = VERSION
__all__ = [
    "Agent",
    "BayesModel",
    "Report",
    "RewardModel",
    "RunError",
    "UserError",
    "add",
    "audit",
    "check",
    "compare",
    "configs",
    "envs",
    "eval",
    "export",
    "forget",
    "load",
    "predict",
    "recipe",
    "resume",
    "sweep",
    "train",
]

# These import torch, which takes seconds, so they are loaded on first use.
_LAZY = {
    "Agent": ("agents.agent", "Agent"),
    "BayesModel": ("methods.bayes.model", "BayesModel"),
    "RewardModel": ("methods.reward.model", "RewardModel"),
    "add": ("api.adding", "add"),
    "audit": ("api.auditing", "audit"),
    "check": ("api.checking", "check"),
    "compare": ("api.comparing.command", "compare"),
    "eval": ("api.using", "evaluate"),
    "export": ("api.exporting", "export"),
    "forget": ("api.forgetting", "forget"),
    "load": ("api.using", "load"),
    "predict": ("api.using", "predict"),
    "recipe": ("api.recipes", "recipe"),
    "resume": ("api.training", "resume"),
    "sweep": ("api.sweeping.command", "sweep"),
    "train": ("api.training", "train"),
}


if not TYPE_CHECKING:  # A type checker would then accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, function = _LAZY[name]
        return getattr(importlib.import_module(f"trl_unlearn.{module}"), function)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
