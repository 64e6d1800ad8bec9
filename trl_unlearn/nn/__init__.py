"""The algorithms as plain torch parts, for your own networks, optimiser and training loop.

Each name is loaded on first use, so that using DQN imports neither Opacus nor Pyro.
"""

import importlib
from typing import Any

__all__ = [
    "DQNLoss",
    "QNetwork",
    "RWTLoss",
    "RWTQNetwork",
]

_MODULES = {
    "DQNLoss": "dqn",
    "QNetwork": "dqn",
    "RWTLoss": "rwt",
    "RWTQNetwork": "rwt",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
