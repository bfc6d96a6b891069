"""CSV and Parquet logs: a row per step, and a column that names its episode, or else a file per episode.

Rows are first copied to a temporary file and mapped, so that episodes may interleave and memory stays flat.
"""

import mmap
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from plannable.data.episode import REWARD
from plannable.data.readers import clocks, delimited
from plannable.data.readers.encoded import arrow_blocks, arrow_features
from plannable.data.readers.source import Feature, Request, Source, damage_to, files_within, reading
from plannable.runtime.errors import PlannableError, require, required

SUFFIXES = (".csv", ".tsv", ".parquet")
EPISODE = re.compile(r"(?i)(episode|ep|trajectory|traj|trial|run|rollout)([\W_]*(id|idx|index|no|nr|num|number|#))?\W*")
ENDS = ("done", "dones", "terminal", "terminals", "terminated", "truncated", "timeouts", "is_last")

Faults = dict[str, PlannableError]  # by column


def recognises(path: Path) -> bool:
    return bool(files_within(path, SUFFIXES))


@dataclass(frozen=True)
class _Part:
    """One episode, or the fault that its file has."""

    file: Path
    table: Any = None
    rows: np.ndarray | range | None = None
    fault: PlannableError | None = None
    faults: Mapping[str, PlannableError] = field(default_factory=dict)


def open_source(request: Request) -> Source:
    parts = []
    for file, table, faults in _tables(files_within(request.path, SUFFIXES), request.scratch):
        try:
            if isinstance(table, PlannableError):
                raise table
            parts += _episodes(file, table, faults, request.episode_column)
        except PlannableError as fault:
            parts.append(_Part(file, fault=fault))
    sound = next((part for part in parts if part.table is not None), None)
    if sound is None:
        raise PlannableError(str(parts[0].fault))
    features: dict[str, Feature] = {}
    for part in {part.file: part for part in parts if part.table is not None}.values():
        with damage_to(part.file):
            features |= arrow_features(part.table.slice(0, 1))

    def read(episode: int, name: str) -> Iterator[np.ndarray]:
        part = parts[episode]
        if fault := part.fault or part.faults.get(name):
            raise PlannableError(str(fault))
        require(name in part.table.schema.names, f"it has no column '{name}'.")
        with damage_to(part.file):
            yield from arrow_blocks(_take(part.table[name], part.rows), name)

    sensors = [name for name, feature in features.items() if feature.kind == "numbers"]
    lengths = [None if part.rows is None else len(part.rows) for part in parts]
    kind = "Parquet log" if sound.file.suffix.lower() == ".parquet" else "CSV log"
    return Source(kind, features, lengths, read, lambda episode: parts[episode].file, sensors, ("state", "true_state"))


def _tables(files: list[Path], scratch: Path) -> Iterator[tuple[Path, Any, Faults]]:
    """Give each file's table, or its error. They share one mapping, with no name and in no folder to remove."""
    import pyarrow as pa

    copies: list[tuple[Path, slice | PlannableError, Faults]] = []
    with tempfile.TemporaryFile(dir=scratch.parent) as spool:
        for file in files:
            start, faults = spool.tell(), Faults()
            try:
                _copy(file, spool, faults)
                copies.append((file, slice(start, spool.tell()), faults))
            except PlannableError as fault:
                copies.append((file, fault, faults))
            spool.write(bytes(64 - spool.tell() % 64))  # which aligns the next
        spool.flush()
        mapped = pa.py_buffer(mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ))
    for file, copy, faults in copies:
        yield file, pa.ipc.open_stream(mapped[copy]).read_all() if isinstance(copy, slice) else copy, faults


def _copy(file: Path, spool: IO[bytes], faults: Faults) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with reading(file):
        is_parquet = file.suffix.lower() == ".parquet"
        batches = pq.ParquetFile(file).iter_batches(8192) if is_parquet else delimited.read_batches(file, faults)
        first = required(next(batches, None), f"{file} has no rows.")
        with pa.ipc.new_stream(spool, first.schema) as writer:
            writer.write_batch(first)
            for batch in batches:
                writer.write_batch(batch)


def _episodes(file: Path, table: Any, faults: Faults, columns: str | None) -> list[_Part]:
    """Give them in the order of their first rows."""
    names = table.column_names
    wanted = [name.strip().lower() for name in (columns or "").split(",")]
    matching = [name for name in names if (name.lower() in wanted if columns else EPISODE.fullmatch(name))]
    require(matching or columns in (None, "none"), f"{file} has no column '{columns}' among {names}.")
    require(len(table), f"{file} has no rows.")
    if len(matching) > 1 and not columns:
        matching = [name for name in matching if not _is_switch(table, name, matching)]
    ends = [name for name in names if name.lower() in ENDS and not (matching or columns or name in faults)]
    if not (matching or columns or ends) and (label := _likely_label(table)):
        raise PlannableError(
            f"{file} has no episode column, but its values jump wherever '{label}' changes. If that column names "
            f"episodes, pass --episode-column {label}, and otherwise --episode-column none."
        )
    owners = np.zeros(len(table), np.int64)
    for name in matching:  # such as a run, and an episode within it
        if name in faults:
            raise faults[name]
        owners = _numbered(file, name, table[name]) + owners * len(table)
    for name in ends:
        if _is_number(table[name].type) or table[name].type == "bool":
            has_ended = table[name].to_numpy() > 0
            owners[1:] += np.cumsum(has_ended[:-1] & ~has_ended[1:])
    order = np.argsort(owners, kind="stable")
    has_clock = any(map(clocks.is_hinted, names))
    apart = PlannableError(
        "its rows lie apart, with no step or time to order them, so two episodes may share its label. Sort it, or "
        "name all the labelling columns: --episode-column A,B."
    )
    parts, table = [], table.drop_columns(matching)
    for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
        is_block = rows[-1] - rows[0] + 1 == len(rows)
        fault = None if is_block or has_clock else apart
        parts.append(_Part(file, table, range(rows[0], rows[-1] + 1) if is_block else rows, fault, faults))
    return parts


def _is_switch(table: Any, name: str, labels: list[str]) -> bool:
    """Say whether a column `run` goes on and off within the episodes of the other labels, which lie in blocks."""

    def is_in_blocks(names: list[str]) -> bool:
        edges = np.any([(x := table[name].to_numpy())[1:] != x[:-1] for name in names], 0)
        return bool(edges.sum() + 1 == len(table.group_by(names).aggregate([])))

    is_binary = name.lower() == "run" and len(table[name].unique()) == 2
    return is_binary and is_in_blocks([other for other in labels if other != name]) and not is_in_blocks(labels)


def _likely_label(table: Any) -> str | None:
    """Give a column that divides the rows into blocks, between which some other column jumps as never within them."""
    import pyarrow as pa
    import pyarrow.compute as pc

    table = table.slice(0, 100_000)
    numbers = {name: table[name].to_numpy() for name in table.column_names if _is_number(table[name].type)}
    for name in table.column_names:
        if REWARD.fullmatch(name) or not (name in numbers or pa.types.is_string(table[name].type)):
            continue
        labels = pc.index_in(table[name], table[name].unique()).to_numpy()
        is_edge = np.diff(labels) != 0
        if labels.max() and is_edge.sum() == labels.max() and 2 * is_edge.sum() < len(labels):
            steps = [np.abs(np.diff(values.astype(float))) for other, values in numbers.items() if other != name]
            jumps = [x[is_edge] > 1.5 * np.nanmax(x[~is_edge], initial=0) for x in steps if x[~is_edge].any()]
            if jumps and np.any(jumps, 0).mean() >= 0.5:
                return name
    return None


def _numbered(file: Path, name: str, labels: Any) -> np.ndarray:
    import pyarrow.compute as pc

    labels = labels if _is_number(labels.type) else labels.cast("string").fill_null("")
    blank = labels.is_null(nan_is_null=True) if _is_number(labels.type) else pc.equal(labels, "")
    require(not pc.any(blank).as_py(), f"{file}: data row {pc.index(blank, True).as_py() + 1} has no '{name}'.")
    return pc.index_in(labels, labels.unique()).to_numpy()


def _is_number(kind: Any) -> bool:
    import pyarrow as pa

    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _take(column: Any, rows: Any) -> Any:
    """`take` on the whole of a chunked column would first join all its chunks."""
    if isinstance(rows, range):
        return column.slice(rows.start, len(rows))
    first = int(rows.min())
    return column.slice(first, int(rows.max()) + 1 - first).take(rows - first)
