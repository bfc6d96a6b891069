"""One column of frames, spread over memory-mapped files and indexed as if it were one array."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped

from plannable.runtime.errors import require
from plannable.runtime.files import staged_file

BLOCK_BYTES = 8 << 20  # how much a sequential pass holds at once


class Column:
    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self.parts = list(parts)
        self._starts = np.cumsum([0, *map(len, parts)])
        self.row_shape: tuple[int, ...] = parts[0].shape[1:]
        self.dtype = parts[0].dtype

    @classmethod
    def join(cls, columns: Iterable["Column"]) -> "Column":
        parts = [part for column in columns for part in column.parts]
        dtype = np.result_type(*{part.dtype for part in parts})
        return cls([part.astype(dtype, copy=False) for part in parts])

    def converted(self, dtype: Any, order: Sequence[int] | None = None) -> "Column":
        """A vector column at another precision, or with its dimensions in another order. That is a copy in memory."""
        return Column([(part[:, order] if order else part).astype(dtype, "C", copy=False) for part in self.parts])

    def blank(self, rows: int) -> "Column":
        """Rows of zeros that take no memory, for a dataset that lacks this column."""
        return Column([np.broadcast_to(np.zeros(self.row_shape, self.dtype), (rows, *self.row_shape))])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, rows: Int[np.ndarray, "*batch"], out: np.ndarray | None = None) -> Shaped[np.ndarray, "..."]:
        """Copy `rows` into `out` or a new array, touching each byte once."""
        if out is None:
            out = np.empty((*rows.shape, *self.row_shape), self.dtype)
        flat, slots = rows.ravel(), out.reshape(-1, *self.row_shape)
        owners = np.searchsorted(self._starts, flat, side="right") - 1
        local = flat - self._starts[owners]
        if len(flat) and (owners == owners[0]).all() and self.parts[owners[0]].flags.c_contiguous:
            np.take(self.parts[owners[0]], local, axis=0, out=slots, mode="clip")  # "raise" would buffer
        elif slots[:1].nbytes > 1024:
            for slot, (owner, row) in enumerate(zip(owners.tolist(), local.tolist(), strict=True)):
                slots[slot] = self.parts[owner][row]
        else:
            for owner in np.unique(owners):
                slots[owners == owner] = self.parts[owner][local[owners == owner]]
        return out

    def blocks(self) -> Iterator[np.ndarray]:
        """Every row in order, a few megabytes at a time."""
        for part in self.parts:
            rows = max(1, BLOCK_BYTES // part[:1].nbytes)
            for start in range(0, len(part), rows):
                yield part[start : start + rows]


def check_size(path: Path, rows: int, row_shape: Sequence[int], dtype: np.dtype) -> None:
    expected = rows * int(np.prod(row_shape)) * dtype.itemsize
    require(path.is_file(), f"{path} is missing. Copy or import the dataset again.")
    size = path.stat().st_size
    require(size == expected, f"{path} has {size} bytes instead of {expected}. Copy or import it again.")


def map_file(path: Path, rows: int, row_shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """A read-only view of a file of raw rows. Unlike NumPy's, Arrow's mapping keeps no file descriptor open."""
    import pyarrow as pa

    check_size(path, rows, row_shape, dtype)
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype).reshape(rows, *row_shape)


def cached(
    column: Column, transform: Callable[[np.ndarray], np.ndarray], path: Path, report: Callable[[float], None]
) -> Column:
    """`column` after `transform`, computed once into the file at `path`."""
    example = transform(column.parts[0][:1])
    if all((part.shape[1:], part.dtype) == (example.shape[1:], example.dtype) for part in column.parts):
        return column
    if not path.exists():
        with staged_file(path) as staging, staging.open("wb") as file:
            for block in column.blocks():
                file.write(np.ascontiguousarray(transform(block)).data)
                report(file.tell() / (len(column) * example.nbytes))
    return Column([map_file(path, len(column), example.shape[1:], example.dtype)])
