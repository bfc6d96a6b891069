"""Requests that wait at the same time, and have the same shapes, are computed as one batch.

Nothing waits for company: a batch is whatever arrived while the last one ran. Quick batches run in the event
loop itself, since handing them to a thread would cost more than they do.
"""

import asyncio
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from plannable.service.access import overloaded

QUICK = 0.02  # seconds
MOST_SHAPES = 256

Arrays = dict[str, np.ndarray]
"""With the rows of a request on their first axis."""


@dataclass(frozen=True)
class _Waiting:
    arrays: Arrays
    rows: int
    key: Hashable
    answer: "asyncio.Future[Arrays]"


class Batcher:
    def __init__(self, work: Callable[[Arrays], Arrays], most_rows: int, wait_seconds: float) -> None:
        self._work, self._most_rows, self._wait_seconds = work, most_rows, wait_seconds
        self._queue: list[_Waiting] = []
        self._task: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1)
        self._seconds_per_row: dict[Hashable, float] = {}  # in the last batch of each shape

    async def __call__(self, arrays: Arrays) -> Arrays:
        if self._estimate(self._queue) > self._wait_seconds:
            raise overloaded()
        key = tuple((name, x.shape[1:], x.dtype) for name, x in arrays.items())
        waiting = _Waiting(arrays, len(next(iter(arrays.values()))), key, asyncio.get_running_loop().create_future())
        self._queue.append(waiting)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return await waiting.answer

    def _estimate(self, batch: list[_Waiting]) -> float:
        return sum(waiting.rows * self._seconds_per_row.get(waiting.key, 0) for waiting in batch)

    async def _drain(self) -> None:
        while self._queue:
            await asyncio.sleep(0)  # lets requests that have already arrived join
            batch, rest, rows = list[_Waiting](), list[_Waiting](), 0
            for waiting in self._queue:
                fits = not batch or (waiting.key == batch[0].key and rows + waiting.rows <= self._most_rows)
                (batch if fits else rest).append(waiting)
                rows += waiting.rows * fits
            self._queue = rest
            await self._answer(batch)

    async def _answer(self, batch: list[_Waiting]) -> None:
        """If a batch fails, its requests run alone, so that each hears only of its own fault."""
        joined = {name: np.concatenate([w.arrays[name] for w in batch]) for name in batch[0].arrays}
        began = time.perf_counter()
        try:
            if batch[0].key in self._seconds_per_row and self._estimate(batch) < QUICK:
                results = self._work(joined)
            else:
                results = await asyncio.get_running_loop().run_in_executor(self._thread, self._work, joined)
        except Exception as error:
            for waiting in batch:
                if len(batch) > 1:
                    await self._answer([waiting])
                elif not waiting.answer.done():
                    waiting.answer.set_exception(error)
            return
        if len(self._seconds_per_row) > MOST_SHAPES:
            self._seconds_per_row.clear()
        self._seconds_per_row[batch[0].key] = (time.perf_counter() - began) / sum(w.rows for w in batch)
        first = 0
        for waiting in batch:
            rows = slice(first, first := first + waiting.rows)
            if not waiting.answer.done():
                waiting.answer.set_result({name: x[rows] for name, x in results.items()})
