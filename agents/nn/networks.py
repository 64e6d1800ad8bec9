"""The trainer's Q-network: a weighted mix of experts, each a base plus any correction."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from trl_unlearn.agents.nn import cnn
from trl_unlearn.agents.nn.ensemble import MemberCopies, MemberMlp, MemberNetwork
from trl_unlearn.agents.nn.features import Features, Standardised
from trl_unlearn.agents.nn.manual_backward import Backward, Vjp, make_vjp
from trl_unlearn.agents.nn.units import ScaledNetworks, Units
from trl_unlearn.core.codecs import Codecs, ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.modules import initialising
from trl_unlearn.ops.bellman import dueling_backward, dueling_q

NetworkFactory = Callable[[tuple[int, ...], int], nn.Module]
Base = MemberNetwork | cnn.MemberCnn
Built = TypeVar("Built")

CONV_CHANNELS = 32
CONV_FINAL_SIDE = 8


class CorrectionShape(NamedTuple):
    """The layers of RWT's correction. Without `per_action`, one output shifts all actions.

    With `behind_cnn`, it reads what the base's CNN makes of an observation.
    """

    hidden: Sequence[int]
    per_action: bool
    behind_cnn: bool = False


class Expert(nn.Module):
    """One estimate of Q, from features. With a correction, its base learns from one source."""

    def __init__(
        self,
        base: Base,
        correction: MemberMlp | None,
        dueling: bool,
        behind_cnn: bool = False,
    ) -> None:
        super().__init__()
        self.base, self.correction, self.dueling = base, correction, dueling
        self.behind_cnn = behind_cnn

    def base_q(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the base's Q, and the correction's inputs."""
        if self.behind_cnn:
            assert not isinstance(self.base, MemberMlp)
            heads, found = self.base.with_features(features)
            # At a norm of 1, a step moves Q alike however many there are and however they grow.
            features = nn.functional.normalize(found, dim=-1)
        else:
            heads = self.base.forward(features)
        return dueling_q(heads) if self.dueling else heads, features

    def base_vjp(self) -> Vjp:
        vjp = make_vjp(self.base)

        def through_heads(features: Tensor) -> tuple[Tensor, Backward]:
            heads, backward = vjp(features)
            return dueling_q(heads), lambda gradient: backward(dueling_backward(gradient))

        return through_heads if self.dueling else vjp

    @property
    def perceptron(self) -> MemberMlp | None:
        """The base, if the expert is nothing but one perceptron."""
        return self.base if self.correction is None and isinstance(self.base, MemberMlp) else None

    def forward(self, features: Tensor) -> Tensor:
        (q_values, inputs), correction = self.base_q(features), self.correction
        return q_values if correction is None else q_values + correction.forward(inputs)


class MemberQNetwork(ScaledNetworks):
    """Every member's Q-network, as a weighted sum of experts.

    `forward` takes what `features` returns, so that an update phase expands its rows once, and
    gives values of `scaled_rewards`. `q_values` goes from encoded rows to the user's units.
    `trust` is each member's weight for each expert. It starts even over those with a source.
    """

    trust: Tensor

    def __init__(
        self, features: Features | Standardised | Units, experts: Sequence[Expert], members: int
    ) -> None:
        super().__init__(features)
        self.experts, self.registered = experts, nn.ModuleList(experts)
        has_source = torch.tensor([float(each.correction is not None) for each in experts])
        self.register_buffer("trust", (has_source / has_source.sum()).repeat(members, 1))

    def forward(self, features: Tensor) -> Tensor:
        first, *others = (expert.forward(features) for expert in self.experts)
        if not others:
            return first
        weights = self.trust.T[..., None, None]
        return sum((w * q for w, q in zip(weights[1:], others, strict=True)), weights[0] * first)

    def q_values(self, rows: Tensor) -> Tensor:
        return self.in_users_units(self.forward(self.features.forward(rows)))

    def member_weights(self, member: int) -> dict[str, Tensor]:
        scaling = None if isinstance(self.features, Features) else self.features
        stages: dict[str, Base | Standardised | Units | None] = {"features": scaling}
        for at, expert in enumerate(self.experts):
            stages[of_expert("base", at)] = expert.base
            stages[of_expert("correction", at)] = expert.correction
        weights = {
            f"{stage}.{name}": view
            for stage, network in stages.items()
            if network is not None
            for name, view in network.member_weights(member).items()
        }
        return weights | ({"trust": self.trust[member]} if len(self.experts) > 1 else {})


def of_expert(name: str, at: int) -> str:
    """Return the key under which a part of expert number `at` is saved."""
    return f"{name}_{at}" if at else name


class ImageNetwork(nn.Module):
    """A small CNN for each image, then a perceptron on their outputs and the other features."""

    def __init__(
        self,
        shapes: Sequence[tuple[int, ...]],
        hidden: Sequence[int],
        outputs: int,
        layer_norm: bool,
    ) -> None:
        super().__init__()
        self._shapes = shapes
        self._sizes = [math.prod(shape) for shape in shapes]
        self.encoders = nn.ModuleList(
            _convolutions(*shape) if len(shape) == 3 else nn.Identity() for shape in shapes
        )
        width = self._encode(torch.zeros(1, sum(self._sizes))).shape[-1]
        *inner, last = _linear_layers([width, *hidden, outputs])
        self.head = nn.Sequential()
        for layer in inner:
            norm = nn.LayerNorm(layer.out_features, elementwise_affine=False)
            self.head.extend([layer, *[norm] * layer_norm, nn.ReLU()])
        self.head.append(last)

    def _encode(self, features: Tensor) -> Tensor:
        parts = zip(self.encoders, features.split(self._sizes, -1), self._shapes, strict=True)
        return torch.cat([encode(part.unflatten(-1, shape)) for encode, part, shape in parts], -1)

    def forward(self, features: Tensor) -> Tensor:
        q_values: Tensor = self.head(self._encode(features))
        return q_values


def _convolutions(channels: int, height: int, width: int) -> nn.Sequential:
    """Return 3x3 convolutions that halve an image until it is small, and at least one of them."""
    halvings = math.ceil(math.log2(max(height, width) / CONV_FINAL_SIDE))
    layers = nn.Sequential()
    for depth, stride in enumerate([2] * halvings or [1]):
        produced = CONV_CHANNELS if depth else CONV_CHANNELS // 2
        layers.extend([nn.Conv2d(channels, produced, 3, stride, padding=1), nn.ReLU()])
        channels = produced
    return layers.append(nn.Flatten())


def _linear_layers(widths: Sequence[int]) -> list[nn.Linear]:
    return [nn.Linear(*sizes) for sizes in itertools.pairwise(widths)]


def for_each_seed(seeds: Sequence[int], purpose: str, build: Callable[[], Built]) -> list[Built]:
    built = []
    for seed in seeds:
        with initialising(seed, purpose):
            built.append(build())
    return built


def input_shape(codec: ObservationCodec) -> tuple[int, ...]:
    """Return the shape in which a user's network gets an observation's features."""
    return codec.leaves[0].feature_shape if len(codec.leaves) == 1 else (codec.feature_count,)


def users_module(
    factory: NetworkFactory, shape: tuple[int, ...], outputs: int
) -> tuple[nn.Module, tuple[int, ...]]:
    """Build the user's own network and try it. Also return the shape of 2 observations' outputs."""
    try:
        module = factory(shape, outputs).cpu().eval()
        with torch.no_grad():  # This also gives lazy layers their weights.
            produced = tuple(module(torch.zeros(2, *shape)).shape)
    except Exception as error:
        raise UserError(
            f"the network, built from (input_shape={shape}, outputs={outputs}), does not "
            f"run: {type(error).__name__}: {error}"
        ) from error
    return module, produced


def users_base(
    factory: NetworkFactory, codec: ObservationCodec, outputs: int, seeds: Sequence[int]
) -> MemberCopies:
    """Build the user's own network for each seed, and check that it runs and can be trained."""
    shape = input_shape(codec)

    def build() -> nn.Module:
        module, produced = users_module(factory, shape, outputs)
        if produced != (2, outputs):
            raise UserError(f"the network turns 2 observations into {produced}, not {(2, outputs)}")
        dtypes = {weight.dtype for weight in module.parameters() if weight.requires_grad}
        if dtypes != {torch.float32}:
            raise UserError("the network needs trainable parameters, and all of them in float32")
        return module

    return MemberCopies(for_each_seed(seeds, "base", build), shape)


def perceptrons(
    widths: Sequence[int],
    seeds: Sequence[int],
    purpose: str,
    *,
    starting_at_zero: bool = False,
    layer_norm: bool = False,
) -> MemberMlp:
    def build() -> list[nn.Linear]:
        layers = _linear_layers(widths)
        for parameter in layers[-1].parameters() if starting_at_zero else ():
            nn.init.zeros_(parameter)
        return layers

    return MemberMlp(for_each_seed(seeds, purpose, build), layer_norm)


def usual_cnns(
    shapes: Sequence[tuple[int, ...]], widths: Sequence[int], seeds: Sequence[int], layer_norm: bool
) -> cnn.MemberCnn:
    """Build the usual CNN for each image, and then layers of these `widths`."""

    def encoder(at: int, shape: tuple[int, ...]) -> cnn.Encoder:
        members: Any = for_each_seed(seeds, f"cnn {at}", lambda: cnn.first_weights(shape))
        return (cnn.BoardEncoder if cnn.is_board(shape) else cnn.AtariEncoder)(shape, members)

    sizes = [math.prod(shape) for shape in shapes]
    encoders = [encoder(at, each) if len(each) == 3 else None for at, each in enumerate(shapes)]
    width = sum(own.outputs if own else size for own, size in zip(encoders, sizes, strict=True))
    head = perceptrons([width, *widths], seeds, "base", layer_norm=layer_norm)
    return cnn.MemberCnn(sizes, encoders, head)


def build_q_network(
    codecs: Codecs,
    seeds: Sequence[int],
    *,
    hidden: Sequence[int],
    dueling: bool,
    layer_norm: bool = False,
    usual_cnn: bool = False,
    correction: CorrectionShape | None = None,
    factory: NetworkFactory | None = None,
    features: Features | Standardised | Units | None = None,
    sources: int = 1,
    guarded: bool = False,
) -> MemberQNetwork:
    """Build a member for each seed, on the CPU, so that a seed starts alike on every device.

    With a correction, each source has an expert. A guard adds a last one, for the target alone.
    """
    codec, actions = codecs.observations, codecs.actions.count
    outputs = actions + 1 if dueling else actions
    shapes = [leaf.feature_shape for leaf in codec.leaves]
    has_images = any(len(shape) == 3 for shape in shapes)

    def base() -> Base:
        if factory is not None:
            return users_base(factory, codec, outputs, seeds)
        if has_images and usual_cnn:
            return usual_cnns(shapes, [*hidden, outputs], seeds, layer_norm)
        if has_images:
            build = functools.partial(ImageNetwork, shapes, hidden, outputs, layer_norm)
            return MemberCopies(for_each_seed(seeds, "base", build), (codec.feature_count,))
        widths = [codec.feature_count, *hidden, outputs]
        return perceptrons(widths, seeds, "base", layer_norm=layer_norm)

    def corrected(shape: CorrectionShape) -> Expert:
        expert = Expert(base(), None, dueling, shape.behind_cnn)
        with torch.no_grad():
            _, inputs = expert.base_q(torch.zeros(len(seeds), 2, codec.feature_count))
        small = [inputs.shape[-1], *shape.hidden, actions if shape.per_action else 1]
        # Until the target says otherwise, the source is taken to be right.
        expert.correction = perceptrons(small, seeds, "correction", starting_at_zero=True)
        return expert

    experts = [corrected(correction) for _ in range(sources)] if correction else []
    if guarded or not experts:
        experts.append(Expert(base(), None, dueling))
    return MemberQNetwork(features or Features(codec), experts, len(seeds))
