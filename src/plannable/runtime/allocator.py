"""Keep freed memory for reuse.

By default glibc hands large tensors back to the system as soon as they are freed, and faulting
their pages in again takes up to a third of a training step or a search on the CPU.
"""

import ctypes
import functools
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@functools.cache
def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc allows
        libc.mallopt(M_TRIM_THRESHOLD, 512 << 20)
