"""Clocks and tables."""

import functools
import os
import platform
import statistics
import tempfile
import time
from pathlib import Path

import torch

from plannable.runtime.devices import fast_dtype, pick_device

DEVICE = pick_device()
_scratch = tempfile.TemporaryDirectory(prefix="plannable-bench-")
SCRATCH = Path(_scratch.name)


def hardware():
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else platform.machine()
    return f"{name}, {os.cpu_count()} cores, {fast_dtype(DEVICE)}, torch {torch.__version__}"


def seconds(work):
    torch.get_device_module(DEVICE).synchronize()
    began = time.perf_counter()
    work()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - began


def median_seconds(work, patience=1.0 if DEVICE.type == "cuda" else 3.0):
    """The median of up to 15 runs, stopping once `patience` seconds are spent."""
    times = [seconds(work)]
    while sum(times) < patience and len(times) < 15:
        times.append(seconds(work))
    return statistics.median(times)


@functools.cache
def peak_flops(dtype):
    size = 8192 if DEVICE.type == "cuda" else 1536
    a, b = torch.randn(2, size, size, device=DEVICE, dtype=dtype)
    if DEVICE.type == "cpu" and torch.backends.mkldnn.is_available():
        a, b = a.to_mkldnn(), b.to_mkldnn()
    return 2 * size**3 / min(seconds(lambda: torch.nn.functional.linear(a, b)) for _ in range(10))


def show(value):
    return f"{value:.2f} s" if value >= 1 else f"{1000 * value:.3g} ms"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    print("|" + "---|" * len(cells))
