"""Manage the memory of this process, and map jobs over forked copies of it.

By default glibc hands large tensors back to the system as soon as they are freed, and faulting
their pages in again takes up to a third of a training step or a search on the CPU.
"""

import ctypes
import functools
import math
import multiprocessing
import os
import platform
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
WORTH_MAPPING = 16 << 20  # bytes


@functools.cache
def expect_large_blocks() -> None:
    """Free one large block, after which glibc by itself reuses blocks up to that size. No setting changes."""
    np.empty(31 << 20, np.uint8)


def keep_freed_memory() -> None:
    """This sets the allocator of the whole process, so only plannable's own command calls it."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc allows
        libc.mallopt(M_TRIM_THRESHOLD, 512 << 20)


def roomy_empty(shape: tuple[int, ...], device: "torch.device", dtype: "torch.dtype") -> "torch.Tensor":
    """A large one on the CPU is backed by a temporary file, which the system can page out."""
    import torch

    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < WORTH_MAPPING:
        return torch.empty(shape, dtype=dtype, device=device)
    with tempfile.TemporaryFile() as file:
        for _ in range(0, size, 1 << 20):  # written out, since a hole on a full disk would crash the process later
            file.write(bytes(1 << 20))
        file.flush()
        return torch.from_numpy(np.memmap(file, np.uint8, "r+", shape=size)).view(dtype).view(shape)


def worker_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1


_job: Callable[[Any], Any]  # in a worker


def _start_worker(job: Callable[[Any], Any]) -> None:
    global _job
    _job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["OMP_NUM_THREADS"] = "1"
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # its thread pool does not survive a fork


def _run_job(item: Any) -> Any:
    return _job(item)


def mapped(job: Callable[[Any], Any], items: Iterable[Any], forks: bool) -> Iterator[Any]:
    """Forked workers need no `if __name__ == "__main__"` in the caller, and nothing of the job is pickled."""
    items = list(items)
    workers = min(worker_count(), len(items)) if forks else 1
    if workers == 1:
        yield from map(job, items)
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (job,)) as pool:
        for first in range(0, len(items), 16 * workers):  # which bounds the results that wait in memory
            yield from pool.map(_run_job, items[first : first + 16 * workers])
