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
from plannable.runtime.errors import PlannableError, require

SUFFIXES = (".csv", ".tsv", ".parquet")
EPISODE = re.compile(r"(?i)(episode|ep|trajectory|traj|trial|run|rollout)([\W_]*(id|idx|index|no|nr|num|number|#))?\W*")
CLOCK = re.compile(
    r"(?i)(t|time|timestamp|timestep|time step|step|frame|index|sample)([\W_]+(id|idx|index|[mnu]?s|sec))?\W*"
)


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
    with reading(sound.file):
        shapes = arrow_shapes(sound.table.slice(0, 1))
    clocks = [name for name, shape in shapes.items() if CLOCK.fullmatch(name) and shape == ()]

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
        first = next(batches, None)
        require(first is not None, f"{file} has no rows.")
        assert first is not None
        with pa.ipc.new_stream(str(scratch), first.schema) as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch)
        return pa.ipc.open_stream(pa.memory_map(str(scratch))).read_all()


def _episodes(file: Path, table: Any, column: str | None, needed: bool) -> list[_Part]:
    """In the order of their first rows, each sorted by its step or time column if there is one."""
    import pyarrow.compute as pc

    names = table.column_names
    matching = [name for name in names if (name.lower() == column.lower() if column else EPISODE.fullmatch(name))]
    require(
        matching or not (needed or column),
        f"{file} has no episode column among {names}. Name it with --episode-column.",
    )
    keys = [table[name].to_numpy() for name in names if CLOCK.fullmatch(name) and _is_number(table[name].type)][:1]
    require(not keys or np.isfinite(keys[0]).all(), f"{file} has a row with no step or time.")
    owners = np.zeros(len(table), np.int32)
    for name in matching:  # such as a run, and an episode within it
        labels = table[name]
        blank = (
            labels.is_null(nan_is_null=True)
            if _is_number(labels.type)
            else pc.equal((labels := labels.cast("string").fill_null("")), "")
        )
        require(not pc.any(blank).as_py(), f"{file}: data row {pc.index(blank, True).as_py() + 1} has no '{name}'.")
        owners = pc.index_in(labels, labels.unique()).to_numpy() + owners.astype(np.int64) * len(table)
    order = np.lexsort([*keys, owners])
    episodes = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
    require(len(table), f"{file} has no rows.")
    table, spans = (
        table.drop_columns(matching),
        [range(x[0], x[-1] + 1) if (np.diff(x) == 1).all() else x for x in episodes],
    )
    return [_Part(file, table, span, _repeats(keys, rows)) for span, rows in zip(spans, episodes, strict=True)]


def _repeats(keys: list[np.ndarray], rows: np.ndarray) -> PlannableError | None:
    """Sorting would weave together two episodes that share a label."""
    if keys and (np.diff(keys[0][rows]) == 0).any() and (np.diff(keys[0][np.sort(rows)]) < 0).any():
        return PlannableError("its steps start again, so two episodes may share its label.")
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
