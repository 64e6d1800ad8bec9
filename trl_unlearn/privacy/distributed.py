"""Shares each step of DP-SGD among the processes of one torchrun launch.

The leader draws the batch and the noise, and is the only one to write. Each process clips the
gradients of some whole units, and their sums are added in float64 before the noise is.
"""

import atexit
import datetime
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, distributed

from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Array

# The others wait while the leader reads, evaluates and saves.
TIMEOUT = datetime.timedelta(hours=6)
STOP = -1


@contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(f"another process of this launch has stopped ({error})") from error


@dataclass
class ProcessGroup:
    """One process's link to the rest. While it `is_mid_step`, they can receive no message.

    If any two share a GPU, which NCCL refuses, tensors go `by_host`.
    """

    rank: int
    size: int
    by_host: bool = False
    is_mid_step: bool = False

    @classmethod
    def join(cls, device: torch.device) -> "ProcessGroup":
        if not distributed.is_torchelastic_launched():
            raise UserError("distributed=True needs a script that torchrun has started")
        if device.type == "cuda":
            if device.index is not None:
                raise UserError("under torchrun each process has its own GPU: set device=cuda")
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        has_nccl = device.type == "cuda" and distributed.is_nccl_available()
        if not distributed.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
            distributed.init_process_group(backend, timeout=TIMEOUT)
            atexit.register(distributed.destroy_process_group)
        has_own = has_nccl and int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
        with _communicating():
            distributed.all_reduce(sharing := torch.tensor([int(not has_own)]))
        return cls(distributed.get_rank(), distributed.get_world_size(), bool(sharing))

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def share(self, rows: Array, owners: Array) -> Array:
        """Return this process's rows. Units stay whole: one clipped in two would count twice."""
        own: Array = rows[np.unique(owners[rows], return_inverse=True)[1] % self.size == self.rank]
        return own

    @_communicating()
    def send(self, numbers: Sequence[int] | Array) -> None:
        distributed.broadcast(torch.tensor([len(numbers)]), 0)
        distributed.broadcast(torch.tensor(numbers, dtype=torch.int64), 0)

    @_communicating()
    def receive(self) -> Array:
        distributed.broadcast(count := torch.tensor([0]), 0)
        distributed.broadcast(numbers := torch.empty(int(count), dtype=torch.int64), 0)
        return numbers.numpy()

    def send_floats(self, numbers: Array) -> None:
        self.send(np.r_[0, numbers.view(np.int64)])

    def receive_floats(self) -> Array:
        if (message := self.receive())[0] == STOP:
            raise RunError("the leading process has stopped, and says why")
        return message[1:].view(np.float64)

    @_communicating()
    def broadcast_weights(self, weights: Sequence[Tensor]) -> None:
        self.is_mid_step = True
        for weight in weights:
            with self._sent(weight.detach()) as values:
                distributed.broadcast(values, 0)

    @_communicating()
    def all_reduce(self, total: Tensor) -> None:
        """Replace this process's sum with the sum over all the processes."""
        with self._sent(total) as values:
            distributed.all_reduce(values)
        self.is_mid_step = False

    @contextmanager
    def _sent(self, values: Tensor) -> Iterator[Tensor]:
        """Yield the tensor to communicate, whose result ends in `values`."""
        yield (sent := values.cpu() if self.by_host else values)
        if sent is not values:
            values.copy_(sent)
