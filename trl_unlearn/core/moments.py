"""What a torch optimiser remembers, as state that can be saved."""

from torch.optim import Optimizer

from trl_unlearn.core.state import State


def moments_of(optimiser: Optimizer) -> State:
    return {str(at): own for at, own in optimiser.state_dict()["state"].items()}


def load_moments(optimiser: Optimizer, saved: State) -> None:
    """Copies, since loaded tensors keep their file on the disk after it is replaced."""
    moments = {
        int(at): {name: value.clone() for name, value in own.items()} for at, own in saved.items()
    }
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
