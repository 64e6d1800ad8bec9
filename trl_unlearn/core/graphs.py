"""CUDA graphs: a function's kernels are captured once, then replayed in a single launch."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@functools.cache
def _stream_for(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def warm_up(work: Callable[[], Result], device: torch.device) -> Result:
    """Run `work` on the stream that will capture it, since autograd keeps to a weight's first."""
    if device.type != "cuda":
        return work()
    usual, own = torch.cuda.current_stream(device), _stream_for(device)
    own.wait_stream(usual)
    with torch.cuda.stream(own):
        result = work()
    own.synchronize()
    return result


def record(work: Callable[[], Result], device: torch.device) -> tuple[Result, Callable[[], None]]:
    """Capture `work` as a graph. Return its output tensors, and a function that fills them."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=_stream_for(device)):
        return work(), graph.replay


class Graphed(Generic[Arguments, Result]):
    """Runs a function as a CUDA graph, captured on the second call with each argument shape.

    The function must not read a tensor's value on the host. Any state that it keeps between calls
    must be tensors that are updated in place.
    """

    def __init__(self, function: Callable[Arguments, Result], device: torch.device) -> None:
        self._function, self._device = function, device
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[list[Any], Result, Callable[[], None]]] = {}

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        given, layout = tree_flatten((args, kwargs))
        key = tuple(each.shape if isinstance(each, Tensor) else each for each in given)
        if key not in self._seen:  # Libraries initialise lazily, so the first call is eager.
            self._seen.add(key)
            return warm_up(lambda: self._function(*args, **kwargs), self._device)
        if key not in self._graphs:
            inputs = tree_map_only(Tensor, Tensor.clone, given)
            positional, named = tree_unflatten(inputs, layout)
            outputs, replay = record(lambda: self._function(*positional, **named), self._device)
            self._graphs[key] = inputs, outputs, replay
        inputs, outputs, replay = self._graphs[key]
        for static, new in zip(inputs, given, strict=True):
            if isinstance(static, Tensor):
                static.copy_(new)
        replay()
        result: Result = tree_map_only(Tensor, Tensor.clone, outputs)
        return result
