"""CSV and Parquet logs: a row per step, and a column that names its episode, or else a file per episode.

Rows are first copied to a scratch file and mapped, so that episodes may interleave and memory stays flat.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.readers import delimited
from plannable.data.readers.encoded import arrow_blocks, arrow_shapes
from plannable.data.readers.source import TEXT, Request, Source, damage_to, files_within, reading
from plannable.runtime.errors import PlannableError, require, required

SUFFIXES = (".csv", ".tsv", ".parquet")
EPISODE = re.compile(r"(?i)(episode|ep|trajectory|traj|trial|run|rollout)([\W_]*(id|idx|index|no|nr|num|number|#))?\W*")
STEP = re.compile(r"(?i)(time[\W_]?)?(step|frame)([\W_]*(id|idx|index|no|num|number|count))?\W*")
TIME = re.compile(r"(?i)(time|timestamp|elapsed)([\W_]+([mnu]?s|sec))?\W*")
MAYBE_CLOCK = re.compile(r"(?i)(t|index|sample)([\W_]+(id|[mnu]?s|sec))?\W*")  # or a temperature, or a finger


def recognises(path: Path) -> bool:
    return bool(files_within(path, SUFFIXES))


@dataclass(frozen=True)
class _Part:
    """One episode, or the fault that its file has."""

    file: Path
    table: Any = None
    rows: np.ndarray | range | None = None
    fault: PlannableError | None = None


def open_source(request: Request) -> Source:
    files, parts = files_within(request.path, SUFFIXES), []
    for number, file in enumerate(files):
        try:
            table = _spooled(file, request.scratch / f"table-{number}.arrow")
            parts += _episodes(file, table, request.episode_column, needed=len(files) == 1)
        except PlannableError as fault:
            parts.append(_Part(file, fault=fault))
    sound = next((part for part in parts if part.table is not None), None)
    if sound is None:
        raise PlannableError(str(parts[0].fault))
    shapes: dict[str, tuple[int, ...]] = {}
    for part in {part.file: part for part in parts if part.table is not None}.values():
        with damage_to(part.file):
            shapes |= arrow_shapes(part.table.slice(0, 1))
    clocks = [name for name in sound.table.schema.names if _is_clock(name, sound)]

    def read(episode: int, name: str) -> Iterator[np.ndarray]:
        part = parts[episode]
        if part.fault:
            raise part.fault
        require(name in part.table.schema.names, f"it has no column '{name}'.")
        with damage_to(part.file):
            yield from arrow_blocks(_take(part.table[name], part.rows), name)

    sensors = [name for name, shape in shapes.items() if shape != TEXT and name not in clocks]
    lengths = [None if part.rows is None else len(part.rows) for part in parts]
    kind = "Parquet log" if sound.file.suffix.lower() == ".parquet" else "CSV log"
    return Source(kind, shapes, lengths, read, lambda episode: parts[episode].file, sensors, ("state", "true_state"))


def _spooled(file: Path, scratch: Path) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with reading(file):
        is_parquet = file.suffix.lower() == ".parquet"
        batches = pq.ParquetFile(file).iter_batches(8192) if is_parquet else delimited.read_batches(file)
        first = required(next(batches, None), f"{file} has no rows.")
        with pa.ipc.new_stream(str(scratch), first.schema) as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch)
        return pa.ipc.open_stream(pa.memory_map(str(scratch))).read_all()


def _is_clock(name: str, part: _Part) -> bool:
    if MAYBE_CLOCK.fullmatch(name) and _is_number(part.table[name].type):
        return bool((np.diff(_take(part.table[name], part.rows).to_numpy()) > 0).all())
    return bool(STEP.fullmatch(name) or TIME.fullmatch(name))


def _episodes(file: Path, table: Any, columns: str | None, needed: bool) -> list[_Part]:
    """In the order of their first rows, each sorted by its step column if there is one."""
    names = table.column_names
    wanted = [name.strip().lower() for name in (columns or "").split(",")]
    matching = [name for name in names if (name.lower() in wanted if columns else EPISODE.fullmatch(name))]
    require(
        matching or not (needed or columns),
        f"{file} has no episode column among {names}. Name it with --episode-column.",
    )
    require(len(table), f"{file} has no rows.")
    owners = np.zeros(len(table), np.int64)
    for name in matching:  # such as a run, and an episode within it
        owners = _numbered(file, name, table[name]) + owners * len(table)
    steps, times = (_clock(file, table, pattern) for pattern in (STEP, TIME))
    order = np.lexsort([owners] if steps is None else [steps, owners])
    parts, table = [], table.drop_columns(matching)
    for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
        is_block = bool((np.diff(rows) == 1).all())
        if steps is not None:
            problem = "a step occurs twice" if (np.diff(steps[rows]) == 0).any() else None
        elif times is not None:
            problem = "its time goes back" if (np.diff(times[rows]) < 0).any() else None
        else:
            problem = None if is_block else "its rows lie apart, with no step or time to order them"
        advice = (
            "so two episodes may share its label. Sort it, or name all the labelling columns: --episode-column A,B."
        )
        fault = PlannableError(f"{problem}, {advice}") if problem else None
        parts.append(_Part(file, table, range(rows[0], rows[-1] + 1) if is_block else rows, fault))
    return parts


def _numbered(file: Path, name: str, labels: Any) -> np.ndarray:
    import pyarrow.compute as pc

    labels = labels if _is_number(labels.type) else labels.cast("string").fill_null("")
    blank = labels.is_null(nan_is_null=True) if _is_number(labels.type) else pc.equal(labels, "")
    require(not pc.any(blank).as_py(), f"{file}: data row {pc.index(blank, True).as_py() + 1} has no '{name}'.")
    return pc.index_in(labels, labels.unique()).to_numpy()


def _clock(file: Path, table: Any, pattern: re.Pattern[str]) -> np.ndarray | None:
    import pyarrow as pa

    for name in filter(pattern.fullmatch, table.column_names):
        column = table[name].cast("int64") if pa.types.is_timestamp(table[name].type) else table[name]
        if _is_number(column.type):
            require(np.isfinite(values := column.to_numpy()).all(), f"{file} has a row with no '{name}'.")
            return values
    return None


def _is_number(kind: Any) -> bool:
    import pyarrow as pa

    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _take(column: Any, rows: Any) -> Any:
    """`take` on the whole of a chunked column would first join all its chunks."""
    if isinstance(rows, range):
        return column.slice(rows.start, len(rows))
    first = int(rows.min())
    return column.slice(first, int(rows.max()) + 1 - first).take(rows - first)
