"""Finds each pair's gradient from one backward pass, without forming it where it would be large.

A linear layer's gradient is its inputs times its outputs' gradients, summed over the tokens. Those
two "books" give its norm (ghost clipping; Li et al., 2022), and then the clipped sum with no second
pass (book-keeping; Bu et al., 2023). A pair's two responses are neighbouring rows, so each layer is
read as `[pairs, tokens of both, width]`. All of this is float32, whatever the layers compute in.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trl_unlearn.core.errors import RunError

# A pair's two gradients may nearly cancel. This share of the terms' sizes is added to a squared
# norm, so that rounding cannot make it too small.
ROUNDING = 1e-6


class Outer(NamedTuple):
    """Each pair's gradient of a matrix, as `left.T @ right`. `left` may be ids, for one-hots."""

    left: Tensor
    right: Tensor


# A weight's gradient through one of its uses. A tensor is `[pairs, *the weight's shape]`.
Entry = Tensor | Outer
Books = dict[nn.Parameter, list[Entry]]


def formed(entry: Entry, weight: Tensor) -> Tensor:
    """Return each pair's gradient as a tensor."""
    if isinstance(entry, Tensor):
        return entry
    left, right = entry.left, entry.right.float()
    if left.is_floating_point():
        return left.float().mT @ right
    gradients = right.new_zeros(len(left), *weight.shape)
    return gradients.scatter_add_(1, left[..., None].expand_as(right), right)


def _gram(first: Tensor, second: Tensor) -> Tensor:
    """Return the inner products of each pair's rows in `first` with those in `second`."""
    match first.is_floating_point(), second.is_floating_point():
        case True, True:
            return first.float() @ second.float().mT
        case True, False:
            return first.gather(2, second[:, None].expand(-1, first.shape[1], -1)).float()
        case False, True:
            return _gram(second, first).mT
    return (first[:, :, None] == second[:, None]).float()


def squared_norms(entries: list[Entry]) -> Tensor:
    """Return the squared norm of each pair's gradient of one weight, over all of its uses."""
    if isinstance(whole := entries[0], Tensor):
        return whole.flatten(1).square().sum(1)
    parts = []
    for first, second in itertools.product(entries, repeat=2):
        terms = _gram(first[0], second[0]) * _gram(first[1], second[1])
        parts.append(terms.sum((1, 2)) + ROUNDING * terms.abs().sum((1, 2)))
    return torch.stack(parts).sum(0)


def add_weighted(total: Tensor, entry: Entry, factors: Tensor) -> None:
    """Add each pair's gradient times its factor to `total`, which has the weight's shape."""
    if isinstance(entry, Tensor):
        total += torch.tensordot(factors, entry, 1).to(total.device)
        return
    left, right = entry
    if left.is_floating_point() and left.shape[2] < right.shape[2]:
        left = left * factors[:, None, None]
    else:
        right = right * factors[:, None, None]
    left, right = left.flatten(0, 1), right.flatten(0, 1)
    if left.is_floating_point():
        total += (left.float().T @ right.float()).to(total.device)
    else:
        total.index_add_(0, left.to(total.device), right.to(total.device).to(total.dtype))


def mapped(function: Callable[[Tensor], Tensor], entry: Entry) -> Entry:
    return function(entry) if isinstance(entry, Tensor) else Outer(*map(function, entry))


def _entries(
    layer: nn.Module, inputs: Tensor, gradient: Tensor, pairs: int
) -> Iterator[tuple[nn.Parameter, Entry]]:
    """Yield the gradient of each of a layer's own trained weights."""
    weights = {
        name: own for name, own in layer.named_parameters(recurse=False) if own.requires_grad
    }
    forward, outputs = type(layer).forward, gradient.reshape(pairs, -1, gradient.shape[-1])
    scale = getattr(layer, "embed_scale", None)  # As Gemma's embedding has.
    if isinstance(layer, nn.Embedding) and (forward is nn.Embedding.forward or scale is not None):
        ids, outputs = inputs.reshape(pairs, -1), outputs if scale is None else outputs * scale
        if layer.padding_idx is not None:
            outputs = outputs * (ids != layer.padding_idx)[..., None]
        yield weights["weight"], Outer(ids, outputs)
    elif forward is nn.Linear.forward or forward.__qualname__ == "Conv1D.forward":
        if (weight := weights.get("weight")) is not None:
            sides = outputs, inputs.reshape(pairs, -1, inputs.shape[-1])
            outer = Outer(*(sides if isinstance(layer, nn.Linear) else reversed(sides)))
            is_small = weight.numel() <= outputs.shape[1] * sum(weight.shape)
            yield weight, formed(outer, weight) if is_small else outer
        if "bias" in weights:
            yield weights["bias"], outputs.sum(1, dtype=torch.float32)
    elif isinstance(layer, nn.LayerNorm) and forward is nn.LayerNorm.forward:
        plain = functional.layer_norm(inputs.float(), layer.normalized_shape, eps=layer.eps)
        for name, weight in weights.items():
            terms = gradient * plain if name == "weight" else gradient.float()
            yield weight, terms.reshape(pairs, -1, *weight.shape).sum(1)
    else:
        found = _by_autograd(layer, [*weights.values()], inputs, gradient, pairs)
        yield from zip(weights.values(), found, strict=True)


def _by_autograd(
    layer: nn.Module, weights: list[nn.Parameter], inputs: Tensor, gradient: Tensor, pairs: int
) -> Iterator[Tensor]:
    """Run a layer of any other kind again, on one pair at a time."""
    inputs, found = inputs.detach().float() if inputs.is_floating_point() else inputs, []
    for own, pull in zip(inputs.chunk(pairs), gradient.chunk(pairs), strict=True):
        with torch.set_grad_enabled(True):
            output = layer.forward(own)
        found.append(torch.autograd.grad(output, weights, pull.to(output), materialize_grads=True))
    return map(torch.stack, zip(*found, strict=True))


class _Tap(torch.autograd.Function):
    """Passes a layer's output on, and gives `note` its inputs and the output's gradient.

    It saves the inputs as any operation does, so gradient checkpointing drops them too.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, note: Any, _anchor: Tensor) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.note = note
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.note(ctx.saved_tensors[0].detach(), gradient)
        return gradient, None, None, None


def keep_books(network: nn.Module, pairs: int, loss: Callable[[], Tensor]) -> Books:
    """Return each pair's gradient of `loss`, which runs the network on `2 * pairs` rows."""
    books: Books = defaultdict(list)
    # Asking for this leaf's gradient alone spares autograd those of the weights.
    anchor = torch.zeros((), requires_grad=True)

    def note(layer: nn.Module, inputs: Tensor, gradient: Tensor) -> None:
        for weight, entry in _entries(layer, inputs, gradient, pairs):
            books[weight].append(entry)

    def tap(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Any:
        if not len(given[0]) == len(output) == 2 * pairs:
            raise RunError(f"a {type(layer).__name__} does not keep the responses in its rows")
        return _Tap.apply(output, given[0], functools.partial(note, layer), anchor)  # type: ignore[no-untyped-call]

    def one_row_each(_layer: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Repeat a row of positions that the batch shares, which would mix pairs' gradients."""
        return (given[0].expand(2 * pairs, -1), *given[1:])

    with ExitStack() as hooks:
        for layer in network.modules():
            if any(each.requires_grad for each in layer.parameters(recurse=False)):
                hooks.enter_context(layer.register_forward_hook(tap))
                if isinstance(layer, nn.Embedding):
                    hooks.enter_context(layer.register_forward_pre_hook(one_row_each))
        torch.autograd.grad(loss(), anchor, allow_unused=True)
    kept = {weight: _in_one_form(entries, weight) for weight, entries in books.items()}
    books.clear()  # The graph's hooks may outlive this call.
    return kept


def _in_one_form(entries: list[Entry], weight: Tensor) -> list[Entry]:
    """Add up the uses of a tied weight, unless none of them is formed."""
    if len(entries) == 1 or all(isinstance(each, Outer) for each in entries):
        return entries
    return [torch.stack([formed(each, weight) for each in entries]).sum(0)]
