"""Choose a device and its precision, and compile for it where the machine has a compiler."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from plannable.runtime.errors import PlannableError


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """The named device, or for "auto" the first of CUDA, MPS and the CPU that works."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        raise PlannableError(f"Device '{name}' is not available here. Use --device auto or cpu.") from None


def fast_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies in it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = (
            device.type == "cpu"
            and torch.backends.cpu.get_cpu_capability() == "AVX512"
            and torch.cpu._is_avx512_bf16_supported()
        )
    return torch.bfloat16 if native else torch.float32


def autocast(device: torch.device, dtype: torch.dtype | None = None) -> torch.autocast:
    """Mixed precision, without the cache of cast weights that a CUDA graph would replay stale."""
    enabled = (dtype or fast_dtype(device)) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


MAX_SHAPES = 64  # compiled variants of one function; further shapes run uncompiled


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled on first use for each shape. If that fails, it runs as it is from then on."""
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
