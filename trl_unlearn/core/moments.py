"""Saves and loads a torch optimiser's state, such as Adam's moments."""

from torch.optim import Optimizer

from trl_unlearn.core.state import State


def moments_of(optimiser: Optimizer) -> State:
    return {str(at): own for at, own in optimiser.state_dict()["state"].items()}


def load_moments(optimiser: Optimizer, saved: State) -> None:
    """Load a copy of `saved`: memory-mapped tensors would keep a replaced file on the disk."""
    moments = {
        int(at): {name: value.clone() for name, value in own.items()} for at, own in saved.items()
    }
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
