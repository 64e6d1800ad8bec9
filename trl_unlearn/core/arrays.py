"""An array backend, so that the same arithmetic runs in NumPy or on a torch device."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trl_unlearn.core.interfaces import Array


@dataclass(frozen=True)
class Backend:
    """Torch on `device`, or NumPy without one: on tiny arrays NumPy is three times as fast."""

    device: torch.device | None = None

    @property
    def xp(self) -> Any:
        return np if self.device is None else torch

    def put(self, array: Array) -> Any:
        return array if self.device is None else torch.tensor(array).to(self.device)

    def view(self, tensor: torch.Tensor) -> Any:
        """Return a tensor that is on the backend's device as its array, in the same memory."""
        return tensor.numpy() if self.device is None else tensor

    def get(self, values: Any) -> Array:
        array: Array = values if self.device is None else values.cpu().numpy()
        return array

    def cast(self, values: Any, dtype: str) -> Any:
        return values.astype(dtype) if self.device is None else values.to(getattr(torch, dtype))

    def stack(self, rows: Any) -> Any:
        return np.array(rows) if self.device is None else torch.stack(rows)
