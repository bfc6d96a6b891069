"""Which device to use, and at which precision."""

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
