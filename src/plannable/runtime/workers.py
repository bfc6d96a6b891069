"""Map a job over forked processes."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any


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
