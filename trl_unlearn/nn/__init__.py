"""The algorithms as plain torch parts, for your own networks, optimiser and training loop.

Each name is loaded on first use, so that using DQN imports neither Opacus nor Pyro.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trl_unlearn.nn.accountant import PrivacyAccountant
    from trl_unlearn.nn.dp_sgd import PrivateGradients
    from trl_unlearn.nn.dqn import DQNLoss, QNetwork
    from trl_unlearn.nn.rwt import RWTLoss, RWTQNetwork
    from trl_unlearn.nn.sac import Actor, Critic, RWTCritic, RWTSACLoss, SACLoss
    from trl_unlearn.nn.sparse import SparseEstimator
    from trl_unlearn.nn.unlearning import EUBOLoss, ReverseKLLoss

__all__ = [
    "Actor",
    "Critic",
    "DQNLoss",
    "EUBOLoss",
    "PrivacyAccountant",
    "PrivateGradients",
    "QNetwork",
    "RWTCritic",
    "RWTLoss",
    "RWTQNetwork",
    "RWTSACLoss",
    "ReverseKLLoss",
    "SACLoss",
    "SparseEstimator",
]

_MODULES = {
    **dict.fromkeys(["Actor", "Critic", "RWTCritic", "RWTSACLoss", "SACLoss"], "sac"),
    "DQNLoss": "dqn",
    "EUBOLoss": "unlearning",
    "PrivacyAccountant": "accountant",
    "PrivateGradients": "dp_sgd",
    "QNetwork": "dqn",
    "RWTLoss": "rwt",
    "RWTQNetwork": "rwt",
    "ReverseKLLoss": "unlearning",
    "SparseEstimator": "sparse",
}


if not TYPE_CHECKING:  # A type checker would then accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
