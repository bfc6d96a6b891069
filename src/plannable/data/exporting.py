"""Write a dataset as stable-worldmodel's HDF5."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.episode import PIXELS, kind_of, rows_to_text
from plannable.data.readers.hdf5 import LENGTHS, NOTES, OFFSETS
from plannable.data.store import ACTIONS, OBSERVED, REWARDS, STATE, Column, Dataset
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath, check_no_file, exclusive, staged_file
from plannable.runtime.progress import Progress, silent

OWN_NAMES = {ACTIONS: "action", STATE: STATE, REWARDS: "reward"}
TASK, TERMINATED = "task", "terminated"


def export_dataset(
    data: Dataset | StrPath, out: StrPath, *, overwrite: bool = False, progress: Progress = silent
) -> dict[str, Any]:
    """Each episode's last action and reward are NaN, as is every number that an episode lacks."""
    dataset, out = data if isinstance(data, Dataset) else Dataset(data), Path(out)
    require(out.suffix in (".h5", ".hdf5"), f"--out must end in .h5 or .hdf5, but is {out}.")
    dataset.verify()
    names = {column: _name(column, dataset.columns[column]) for column in dataset.columns}
    labels = {TASK: dataset.tasks, TERMINATED: dataset.terminated}
    labels = {name: each for name, each in labels.items() if any(x is not None for x in each)}
    names |= {column: f"observed_{name}" for column, name in names.items() if name in labels}
    require(len(set(names.values())) == len(names), f"Two columns would get one name in HDF5: {names}.")
    ends = dataset.lengths.cumsum()
    notes = {
        "observed": [names[OBSERVED + name] for name in dataset.observations],
        "modalities": list(dataset.observations),
        "schema": dataset.schema.to_json(),
        "origin": {
            key: value for key, value in dataset.origin.items() if key in ("env", "options", "history", "tasks")
        },
        "missing": {name: np.flatnonzero(~dataset.holds(column)).tolist() for column, name in names.items()}
        | {name: [index for index, x in enumerate(each) if x is None] for name, each in labels.items()},
        "action_space": dataset.action_space and asdict(dataset.action_space),
    }
    with exclusive(out):
        check_no_file(out, overwrite, [dataset.path])
        with staged_file(out) as staging, _created(staging) as file:
            file[LENGTHS] = dataset.lengths.astype(np.int32)
            file[OFFSETS] = ends - dataset.lengths
            file.attrs[NOTES] = json.dumps(notes)
            if TASK in labels:
                file[TASK] = np.array([(x or "").encode() for x in dataset.tasks], object).repeat(dataset.lengths)
            if TERMINATED in labels:
                file[TERMINATED] = np.isin(np.arange(1, ends[-1] + 1), ends[np.array(dataset.terminated, bool)])
            for done, (column, name) in enumerate(names.items(), 1):
                absent = np.repeat(~dataset.holds(column), dataset.lengths)
                absent[ends - 1] |= column in (ACTIONS, REWARDS)
                _copy(dataset.columns[column], absent, file, name)
                progress("export", done / len(names), name)
    return {"path": str(out), "episodes": len(dataset), "frames": int(ends[-1]), "columns": list(names.values())}


@contextmanager
def _created(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "w", libver="latest") as file:
            yield file
    except RuntimeError as error:  # which is how closing it on a full disk fails
        raise OSError(f"Cannot write {path}: {error}") from None


def _name(column: str, values: Column) -> str:
    if column in OWN_NAMES:
        return OWN_NAMES[column]
    name = column.removeprefix(OBSERVED).replace("/", "_")
    if kind_of(name, values.row_shape, values.dtype) == "image" and not name.startswith(PIXELS):
        return f"{PIXELS}_{name}"
    return f"observed_{name}" if name in (*OWN_NAMES, *OWN_NAMES.values(), LENGTHS, OFFSETS, ".", "") else name


def _copy(column: Column, absent: np.ndarray, file: Any, name: str) -> None:
    import h5py

    is_text, row = kind_of(name, column.row_shape, column.dtype) == "text", 0
    shape, dtype = ((), h5py.string_dtype()) if is_text else (column.row_shape, column.dtype)
    array = file.create_dataset(name, (len(column), *shape), dtype)
    for block in column.blocks():
        rows = slice(row, row := row + len(block))
        if is_text:
            block = rows_to_text(block).astype(object)
        elif block.dtype.kind == "f":
            block = np.where(absent[rows, None], np.float32(np.nan), block)
        array[rows] = block
