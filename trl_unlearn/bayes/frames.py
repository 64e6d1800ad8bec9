"""The frame: all of a model but its posterior, which is its encoder, features and likelihood."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trl_unlearn.bayes.bases import Basis, KernelBasis, LinearBasis
from trl_unlearn.bayes.design import Design
from trl_unlearn.bayes.likelihoods import Classes, Likelihood, Noise
from trl_unlearn.core.state import State, copy_into
from trl_unlearn.core.table import Table
from trl_unlearn.data.encoding import Encoder

# Makes the user's frozen network for so many inputs, if there is one.
MakeNetwork = Callable[[int], nn.Module | None]


@dataclass(frozen=True)
class Frame:
    """A model's encoder and its hyperparameters: the `values` of any kernel, noise and layers.

    `tuned` names those that came from rows. Frames with one `origin` were learned from the same
    rows. `has_personal_points` says that a learned inducing point singles out someone's row.
    """

    encoder: Encoder
    kernel: str | None
    values: dict[str, Tensor]
    network: nn.Module | None
    tuned: list[str]
    origin: str
    has_personal_points: bool = False

    @property
    def device(self) -> torch.device:
        return next(iter(self.values.values())).device

    @property
    def learned(self) -> list[str]:
        return self.encoder.learned + self.tuned

    @property
    def is_personal(self) -> bool:
        codes = *self.encoder.columns.values(), self.encoder.target
        return self.has_personal_points or any(code.get("is_personal") for code in codes)

    @property
    def is_conjugate(self) -> bool:
        return "noise" in self.values

    @property
    def has_votes(self) -> bool:
        return bool(self.encoder.target["kind"] == "vote")

    @property
    def has_a_weight_per_input(self) -> bool:
        return self.kernel is None and self.network is None and "weight_0" not in self.values

    @property
    def likelihood(self) -> Likelihood:
        if self.is_conjugate:
            return Noise(self.values["noise"])
        return Classes(2 if self.has_votes else len(self.encoder.target["values"]))

    @functools.cached_property
    def basis(self) -> Basis:
        values = self.values
        if self.kernel is not None:
            return KernelBasis(
                self.kernel, values["variance"], values["lengthscale"], values["points"]
            )
        outputs = self._body(values["prior_scale"].new_zeros(2, self.encoder.width)).shape[1]
        return LinearBasis(outputs, values["prior_scale"], not self.has_votes, self._body)

    def _body(self, inputs: Tensor) -> Tensor:
        if self.network is not None:
            inputs = self.network(inputs)
        for at in itertools.takewhile(lambda at: f"weight_{at}" in self.values, itertools.count()):
            weight, bias = self.values[f"weight_{at}"], self.values[f"bias_{at}"]
            inputs = functional.linear(inputs * inputs.shape[1] ** -0.5, weight, bias).tanh()
        return inputs

    def design(self, table: Table, *, targets: bool = True) -> Design:
        """Encode a table's rows for a fit or, without `targets`, all of them to be predicted."""
        if targets:
            table = self.encoder.usable(table)
        inputs, index = (
            torch.from_numpy(each).to(self.device)
            for each in (self.encoder.inputs(table), table.index)
        )
        known = self.encoder.targets(table) if targets else np.zeros(len(table))
        return Design(self.basis, self.likelihood, inputs, index, inputs.new_tensor(known))

    def state(self) -> State:
        weights = {} if self.network is None else self.network.state_dict()
        return {
            "encoder": asdict(self.encoder),
            "kernel": self.kernel,
            "values": self.values,
            "network": {name: each.clone() for name, each in weights.items()},
            "tuned": self.tuned,
            **({"has_personal_points": True} if self.has_personal_points else {}),
        }

    @classmethod
    def from_state(
        cls, state: State, make_network: MakeNetwork, device: torch.device, origin: str = ""
    ) -> "Frame":
        encoder = Encoder(**state["encoder"])
        if (network := make_network(encoder.width)) is not None:
            copy_into(network.state_dict(), state["network"])
        values = {name: each.to(device, copy=True) for name, each in state["values"].items()}
        is_personal = state.get("has_personal_points", False)
        return cls(encoder, state["kernel"], values, network, state["tuned"], origin, is_personal)
