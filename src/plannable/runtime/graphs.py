"""Replay a function of tensors as one CUDA graph, which removes the cost of launching its kernels.

The function must not synchronise with the host, and must depend only on its arguments and on
tensors that stay at one address. On other devices it is simply called.

Destroying one graph while another is being captured kills that capture. So nothing here lets a graph end up in a
reference cycle, and the garbage collector rests during a capture.
"""

import gc
import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

TensorFunction = Callable[..., tuple[Tensor, ...]]

WARM_UP_CALLS = 2  # real calls, which let libraries allocate and compile before the capture
MAX_GRAPHS = 8  # each holds its memory, so further shapes run as plain calls
_ONE_AT_A_TIME = threading.RLock()  # a process can hold one capture, and a server trains while it plans
_drawing: list[int] = []  # the threads that draw from the default generator


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


@contextmanager
def drawing_random_numbers() -> Iterator[None]:
    """Other threads capture nothing meanwhile, since a capture takes over the device's default generator."""
    with _ONE_AT_A_TIME:
        _drawing.append(threading.get_ident())
    try:
        yield
    finally:
        _drawing.remove(threading.get_ident())


@contextmanager
def _without_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def graphed(function: TensorFunction, device: torch.device, generator: torch.Generator | None = None) -> TensorFunction:
    """`function`, captured once per shape of its arguments. Name any `generator` that it draws from.

    A method is held weakly, so that its object can keep the result.
    """
    if inspect.ismethod(function):
        method = weakref.WeakMethod(function)

        def function(*inputs: Tensor) -> tuple[Tensor, ...]:
            return method()(*inputs)  # type: ignore[misc]

    if device.type != "cuda":
        return function
    calls: Counter[tuple[torch.Size, ...]] = Counter()
    captures: dict[tuple[torch.Size, ...], _Capture] = {}
    stream = torch.cuda.Stream(device)

    def warm_up(inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            outputs = function(*inputs)
        torch.cuda.current_stream(device).wait_stream(stream)
        return outputs

    def capture(inputs: tuple[Tensor, ...]) -> _Capture:
        graph, inputs = torch.cuda.CUDAGraph(), tuple(x.clone() for x in inputs)
        if generator is not None:
            graph.register_generator_state(generator)
        with _without_collection(), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return _Capture(graph, inputs, function(*inputs))

    def call(*inputs: Tensor) -> tuple[Tensor, ...]:
        shapes = tuple(x.shape for x in inputs)
        with _ONE_AT_A_TIME, torch.cuda.device(device):
            if shapes not in captures:
                calls[shapes] += 1
                is_blocked = any(thread != threading.get_ident() for thread in list(_drawing))
                if calls[shapes] <= WARM_UP_CALLS or len(captures) == MAX_GRAPHS or is_blocked:
                    return warm_up(inputs)
                captures[shapes] = capture(inputs)
            held = captures[shapes]
            for slot, value in zip(held.inputs, inputs, strict=True):
                slot.copy_(value)
            held.graph.replay()
            return tuple(x.clone() for x in held.outputs)

    return call
