"""Choose a device and its precision, compile for it, and replay functions of tensors as CUDA graphs.

The function must not synchronise with the host, and must depend only on its arguments and on
tensors that stay at one address. On other devices it is simply called.

Destroying one graph while another is being captured kills that capture. So nothing here lets a graph end up in a
reference cycle, and the garbage collector rests during a capture.
"""

import functools
import gc
import inspect
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plannable.runtime.errors import PlannableError


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """Give the named device, or for "auto" the first of CUDA, MPS and the CPU that works."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except RuntimeError, AssertionError, ImportError:
        raise PlannableError(f"Device '{name}' is not available here. Use --device auto or cpu.") from None


def is_amd() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a"))


def fast_dtype(device: torch.device) -> torch.dtype:
    """Choose bfloat16 where the hardware multiplies in it. Emulated, it is slower than float32, and so it is on
    Intel's processors unless they have AMX.
    """
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
        native = has_avx512 and torch.cpu.get_capabilities().get("avx512_bf16" if is_amd() else "amx_bf16", False)
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype | None = None) -> torch.autocast:
    """Use mixed precision, without the cache of cast weights that a CUDA graph would replay stale."""
    enabled = (dtype or fast_dtype(device)) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


MAX_SHAPES = 64  # compiled variants of one function; further shapes run uncompiled


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function`, compiled on first use for each shape. If that fails, it runs as it is from then on."""
    from torch._dynamo import config, exc

    current = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        nonlocal current
        if config.recompile_limit < MAX_SHAPES:  # each thread has a limit of its own
            config.recompile_limit = MAX_SHAPES
        try:
            return current(*arguments)
        except (exc.BackendCompilerFailed, exc.ShortenTraceback) as error:
            logging.getLogger(__name__).info("Running %s uncompiled: %s", function.__name__, error)
            current = function
            return function(*arguments)

    return call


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
    """Return `function`, captured once per shape of its arguments. Name any `generator` that it draws from.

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
