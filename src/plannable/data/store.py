"""The dataset store: `dataset.json`, and shards that hold one file of raw rows per column.

Every column has a row per frame, so one index serves them all. The action row of an episode's
last frame is padding, as is its reward, and a column that an episode lacks is a hole in its file. Raw rows cost disk
space, and in return sampling is a memory copy. Each episode has a checksum in each column.
"""

import functools
import hashlib
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from jaxtyping import Bool, Int, Shaped

from plannable.data.episode import ActionSpace, Episode, kind_of, narrowed, rows_to_text
from plannable.data.inference import infer_schema
from plannable.data.schema import ActionDimension, Field, Schema
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.files import DATASET, StrPath, read_manifest, staged_file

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
        """Give a vector column at another precision, or with its dimensions in another order, as a copy in memory."""
        return Column([(part[:, order] if order else part).astype(dtype, "C", copy=False) for part in self.parts])

    def blank(self, rows: int) -> "Column":
        """Give rows of zeros that take no memory, for a dataset that lacks this column."""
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
        """Give every row in order, a few megabytes at a time."""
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
    """Give a read-only view of a file of raw rows. Unlike NumPy's, Arrow's mapping keeps no file descriptor open."""
    import pyarrow as pa

    check_size(path, rows, row_shape, dtype)
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype).reshape(rows, *row_shape)


def cached(
    column: Column, transform: Callable[[np.ndarray], np.ndarray], path: Path, report: Callable[[float], None]
) -> Column:
    """Give `column` after `transform`, computed once into the file at `path`."""
    example = transform(column.parts[0][:1])
    if all((part.shape[1:], part.dtype) == (example.shape[1:], example.dtype) for part in column.parts):
        return column
    if not path.exists():
        with staged_file(path) as staging, staging.open("wb") as file:
            for block in column.blocks():
                file.write(np.ascontiguousarray(transform(block)).data)
                report(file.tell() / (len(column) * example.nbytes))
    return Column([map_file(path, len(column), example.shape[1:], example.dtype)])


VERSION = 3  # 2 has no schema, checksums, rewards, tasks or float64, and 1 also no "missing" and no text
MANIFEST = DATASET.manifest
LISTED_TASKS = 20
ACTIONS, STATE, REWARDS, OBSERVED = "actions", "state", "rewards", "observations/"


class Dataset:
    """Stored episodes. Their arrays are read-only views of the files."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        manifest = read_manifest(self.path / MANIFEST, VERSION)
        try:
            self.origin: dict[str, Any] = manifest["origin"]
            space, shards = manifest["action_space"], manifest["shards"]
            self.action_space = ActionSpace.from_json(space) if space else None
            self.keys: list[str] = [key for shard in shards for key in shard["keys"]]
            self.lengths = np.array([frames for shard in shards for frames in shard["frames"]])
            self.tasks, self.terminated = (
                [x for shard in shards for x in shard.get(name) or [None] * len(shard["keys"])]
                for name in ("tasks", "terminated")
            )
            self._layout = {name: (tuple(row), np.dtype(dtype)) for name, (row, dtype) in manifest["columns"].items()}
            self._files = {
                name: [(column_file(self.path, i, j), sum(shard["frames"]), *row) for i, shard in enumerate(shards)]
                for j, (name, row) in enumerate(self._layout.items())
            }
            for file in (file for files in self._files.values() for file in files):
                check_size(*file)
            self._schema = Schema.from_json(manifest["schema"]) if manifest.get("schema") else None
            self._checksums = [each for shard in shards for each in shard.get("checksums", ())]
            self._is_verified = np.zeros(len(self), bool)
            self._holders = {name: np.ones(len(self), bool) for name in self._layout}
            for name, episodes in manifest.get("missing", {}).items():
                self._holders[name][episodes] = False
            self._places = [
                (i, int(end) - frames, int(end))
                for i, shard in enumerate(shards)
                for frames, end in zip(shard["frames"], np.cumsum(shard["frames"]), strict=True)
            ]
        except (KeyError, TypeError, IndexError) as error:
            raise PlannableError(f"{self.path / MANIFEST} is damaged ({error!r}). Import it again.") from None

    @functools.cached_property
    def columns(self) -> dict[str, Column]:
        return {name: Column([map_file(*file) for file in files]) for name, files in self._files.items()}

    @property
    def schema(self) -> Schema:
        """For a dataset of format version 1 or 2, it is inferred on first use."""
        if self._schema is None:
            self._schema = infer_schema(self.unverified(), self.action_space, self._names_in_origin())
        return self._schema

    @property
    def observations(self) -> dict[str, Column]:
        return observed(self.columns)

    def holds(self, column: str) -> Bool[np.ndarray, "episodes"]:
        return self._holders.get(column, np.zeros(len(self), bool))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Episode:
        self._verify(operator.index(index))
        return self._episode(index)

    def verify(self) -> None:
        """Refuse a dataset whose files no longer hold what was written."""
        for index in range(len(self)):
            self._verify(index)

    def unverified(self) -> list[Episode]:
        """Give the episodes, without reading any frame to check it."""
        return list(map(self._episode, range(len(self))))

    def _rows(self, index: int) -> dict[str, np.ndarray]:
        shard, start, end = self._places[index]
        return {name: c.parts[shard][start:end] for name, c in self.columns.items() if self._holders[name][index]}

    def _episode(self, index: int) -> Episode:
        rows = self._rows(index)
        observations = {
            name: rows_to_text(values) if kind_of(name, values.shape[1:], values.dtype) == "text" else values
            for name, values in observed(rows).items()
        }
        actions = rows[ACTIONS][:-1] if ACTIONS in rows else None
        rewards = rows[REWARDS][:-1, 0] if REWARDS in rows else None
        return Episode(observations, actions, rows.get(STATE), rewards, self.tasks[index], self.terminated[index])

    def _verify(self, index: int) -> None:
        """Before format version 3 there is only the key, which covers the actions and three frames."""
        if self._is_verified[index]:
            return
        advice = f"episode {index} is not what was written. Copy or import the dataset again."
        if not self._checksums:
            require(self._episode(index).key() == self.keys[index], f"{self.path} is damaged: {advice}")
        else:
            rows = self._rows(index)
            for name, wanted in zip(self._layout, self._checksums[index], strict=False):
                if name in rows and xxhash.xxh3_64_hexdigest(narrowed(rows[name]).data) != wanted:
                    raise PlannableError(
                        f"{self._files[name][self._places[index][0]][0]} is damaged: '{name}' of {advice}"
                    )
        self._is_verified[index] = True

    def _names_in_origin(self) -> Schema:
        """Give what the record of an import into format version 2 tells of the schema."""
        chosen = self.origin.get("columns", {})
        loose = [name for name in chosen.get("observe", ()) if name not in self.observations]
        fields = {}
        for name, column in self.observations.items():
            if name not in chosen.get("observe", [name]):  # so it is the single camera, or the joined numbers
                is_camera = len(column.row_shape) == 3
                keys = tuple(key for key in loose if len(self.observations) == 1 or is_camera == ("im" in key.lower()))
                fields[name] = Field(keys, keys if (len(keys),) == column.row_shape else None)
        keys = tuple(filter(None, (chosen.get("action") or "").split(",")))
        width = len(self.action_space.low) if self.action_space else 0
        names = keys if len(keys) == width else [None] * width
        actions = tuple(ActionDimension(name, "relative" if chosen.get("relative_to") else "unknown") for name in names)
        return Schema(
            self.origin.get("fps"), fields, actions, keys, unused=tuple(self.origin.get("unused_columns", ()))
        )

    def __iter__(self) -> Iterator[Episode]:
        return (self[i] for i in range(len(self)))

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "dataset",
            "path": str(self.path),
            "episodes": len(self),
            "frames": int(self.lengths.sum()),
            "observations": {name: list(row) for name, (row, _) in observed(self._layout).items()},
            "kinds": {name: kind_of(name, *row) for name, row in observed(self._layout).items()},
            "actions": asdict(self.action_space) if self.action_space else None,
            "state": list(self._layout[STATE][0]) if STATE in self._layout else None,
            "rewards": REWARDS in self._layout,
            "tasks": dict(Counter(filter(None, self.tasks)).most_common(LISTED_TASKS)),
            "schema": self.schema.to_json(),
            "episodes_without": {
                name.removeprefix(OBSERVED): int((~held).sum())
                for name, held in self._holders.items()
                if not held.all()
            },
            "origin": self.origin,
        }


def open_dataset(path: StrPath) -> Dataset:
    return Dataset(path)


def fingerprint(keys: Iterable[str]) -> str:
    return hashlib.blake2b("".join(keys).encode(), digest_size=8).hexdigest()


def column_file(folder: Path, shard: int, column: int) -> Path:
    """Files are numbered, so that a column's name never becomes a path."""
    return folder / f"shard-{shard:05d}" / f"column-{column}.bin"


def observed(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(OBSERVED): x for name, x in columns.items() if name.startswith(OBSERVED)}
