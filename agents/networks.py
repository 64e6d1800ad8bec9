"""The Q-network: a base, plus RWT's correction where there is one."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from trl_unlearn.agents.features import Features, Standardised
from trl_unlearn.agents.members import MemberCopies, MemberMlp, MemberNetwork
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.modules import initialising
from trl_unlearn.core.spaces import Codecs, ObservationCodec
from trl_unlearn.ops.bellman import dueling_q

NetworkFactory = Callable[[tuple[int, ...], int], nn.Module]
Built = TypeVar("Built")

CONV_CHANNELS = 32
CONV_FINAL_SIDE = 8


class CorrectionShape(NamedTuple):
    """Without `per_action` it has one output, which is added to every action's value."""

    hidden: Sequence[int]
    per_action: bool


class QNetwork(nn.Module):
    """`forward` and `base_q` take what `features` returns, so a burst expands its rows once."""

    def __init__(
        self,
        features: Features | Standardised,
        base: MemberNetwork,
        correction: MemberMlp | None,
        dueling: bool,
    ) -> None:
        super().__init__()
        self.features, self.dueling = features, dueling
        self.base, self.correction = base, correction

    def base_q(self, features: Tensor) -> Tensor:
        heads: Tensor = self.base(features)
        return dueling_q(heads) if self.dueling else heads

    def forward(self, features: Tensor) -> Tensor:
        q_values = self.base_q(features)
        return q_values if self.correction is None else q_values + self.correction(features)

    def member_weights(self, member: int) -> dict[str, Tensor]:
        scaling = self.features if isinstance(self.features, Standardised) else None
        stages = {"base": self.base, "correction": self.correction, "features": scaling}
        return {
            f"{stage}.{name}": view
            for stage, network in stages.items()
            if network is not None
            for name, view in network.member_weights(member).items()
        }


class ImageNetwork(nn.Module):
    """A small CNN for each image, then a perceptron on their outputs and the other features."""

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], hidden: Sequence[int], outputs: int
    ) -> None:
        super().__init__()
        self._shapes = shapes
        self._sizes = [math.prod(shape) for shape in shapes]
        self.encoders = nn.ModuleList(
            _convolutions(*shape) if len(shape) == 3 else nn.Identity() for shape in shapes
        )
        width = self._encode(torch.zeros(1, sum(self._sizes))).shape[-1]
        *inner, last = _linear_layers([width, *hidden, outputs])
        self.head = nn.Sequential(*(part for layer in inner for part in (layer, nn.ReLU())), last)

    def _encode(self, features: Tensor) -> Tensor:
        parts = zip(self.encoders, features.split(self._sizes, -1), self._shapes, strict=True)
        return torch.cat([encode(part.unflatten(-1, shape)) for encode, part, shape in parts], -1)

    def forward(self, features: Tensor) -> Tensor:
        q_values: Tensor = self.head(self._encode(features))
        return q_values


def _convolutions(channels: int, height: int, width: int) -> nn.Sequential:
    """3x3 convolutions that halve the image until it is small; one that keeps it, if it is so."""
    halvings = math.ceil(math.log2(max(height, width) / CONV_FINAL_SIDE))
    layers = nn.Sequential()
    for depth, stride in enumerate([2] * halvings or [1]):
        produced = CONV_CHANNELS if depth else CONV_CHANNELS // 2
        layers.extend([nn.Conv2d(channels, produced, 3, stride, padding=1), nn.ReLU()])
        channels = produced
    return layers.append(nn.Flatten())


def _linear_layers(widths: Sequence[int]) -> list[nn.Linear]:
    return [nn.Linear(*sizes) for sizes in itertools.pairwise(widths)]


def _for_each_seed(seeds: Sequence[int], purpose: str, build: Callable[[], Built]) -> list[Built]:
    built = []
    for seed in seeds:
        with initialising(seed, purpose):
            built.append(build())
    return built


def users_base(
    factory: NetworkFactory, codec: ObservationCodec, outputs: int, seeds: Sequence[int]
) -> MemberCopies:
    shape = codec.leaves[0].feature_shape if len(codec.leaves) == 1 else (codec.feature_count,)

    def build() -> nn.Module:
        try:
            module = factory(shape, outputs).cpu().eval()
            with torch.no_grad():  # This also gives lazy layers their weights.
                produced = tuple(module(torch.zeros(2, *shape)).shape)
        except Exception as error:
            raise UserError(
                f"the network, built from (input_shape={shape}, outputs={outputs}), does not "
                f"run: {type(error).__name__}: {error}"
            ) from error
        if produced != (2, outputs):
            raise UserError(f"the network turns 2 observations into {produced}, not {(2, outputs)}")
        dtypes = {weight.dtype for weight in module.parameters() if weight.requires_grad}
        if dtypes != {torch.float32}:
            raise UserError("the network needs trainable parameters, and all of them in float32")
        return module

    return MemberCopies(_for_each_seed(seeds, "base", build), shape)


def build_q_network(
    codecs: Codecs,
    seeds: Sequence[int],
    *,
    hidden: Sequence[int],
    dueling: bool,
    correction: CorrectionShape | None = None,
    factory: NetworkFactory | None = None,
    standardised: bool = False,
) -> QNetwork:
    """One member for each seed, on the CPU, so that a seed starts alike on every device."""
    codec, actions = codecs.observations, codecs.actions.count
    outputs = actions + 1 if dueling else actions
    shapes = [leaf.feature_shape for leaf in codec.leaves]

    base: MemberNetwork
    if factory is not None:
        base = users_base(factory, codec, outputs, seeds)
    elif any(len(shape) == 3 for shape in shapes):
        members = _for_each_seed(seeds, "base", lambda: ImageNetwork(shapes, hidden, outputs))
        base = MemberCopies(members, (codec.feature_count,))
    else:
        widths = [codec.feature_count, *hidden, outputs]
        base = MemberMlp(_for_each_seed(seeds, "base", lambda: _linear_layers(widths)))

    second_stage = None
    if correction is not None:
        small = [codec.feature_count, *correction.hidden, actions if correction.per_action else 1]
        second_stage = MemberMlp(
            _for_each_seed(seeds, "correction", lambda: _starting_at_zero(small))
        )
    features = Standardised(codec, len(seeds)) if standardised else Features(codec)
    return QNetwork(features, base, second_stage, dueling)


def _starting_at_zero(widths: Sequence[int]) -> list[nn.Linear]:
    """Until the target says otherwise, the source is taken to be right."""
    layers = _linear_layers(widths)
    for parameter in layers[-1].parameters():
        nn.init.zeros_(parameter)
    return layers
