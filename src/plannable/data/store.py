"""The dataset store: `dataset.json`, and shards that hold one file of raw rows per column.

Every column has a row per frame, so one index serves them all. The action row of an episode's
last frame is padding, and a column that an episode lacks is a hole in its file. Raw rows cost disk
space, and in return sampling is a memory copy.
"""

import hashlib
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool

from plannable.data.column import Column, map_file
from plannable.data.episode import ActionSpace, Episode
from plannable.data.modalities import kind_of, rows_to_text
from plannable.runtime.errors import PlannableError
from plannable.runtime.files import StrPath, read_manifest

VERSION = 2  # version 1 has no "missing" and no text
MANIFEST = "dataset.json"
ACTIONS, STATE, OBSERVED = "actions", "state", "observations/"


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
            self.columns = {
                name: Column(
                    [
                        map_file(column_file(self.path, i, j), sum(shard["frames"]), shape, np.dtype(dtype))
                        for i, shard in enumerate(shards)
                    ]
                )
                for j, (name, (shape, dtype)) in enumerate(manifest["columns"].items())
            }
            self._holders = {name: np.ones(len(self), bool) for name in self.columns}
            for name, episodes in manifest.get("missing", {}).items():
                self._holders[name][episodes] = False
            self._places = [
                (i, int(end) - frames, int(end))
                for i, shard in enumerate(shards)
                for frames, end in zip(shard["frames"], np.cumsum(shard["frames"]), strict=True)
            ]
        except (KeyError, TypeError, IndexError) as error:
            raise PlannableError(f"{self.path / MANIFEST} is damaged ({error!r}). Import it again.") from None

    @property
    def observations(self) -> dict[str, Column]:
        return observed(self.columns)

    def holds(self, column: str) -> Bool[np.ndarray, "episodes"]:
        return self._holders.get(column, np.zeros(len(self), bool))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Episode:
        shard, start, end = self._places[operator.index(index)]
        rows = {name: c.parts[shard][start:end] for name, c in self.columns.items() if self._holders[name][index]}
        observations = {
            name: rows_to_text(values) if kind_of(name, values.shape[1:], values.dtype) == "text" else values
            for name, values in observed(rows).items()
        }
        return Episode(observations, rows[ACTIONS][:-1] if ACTIONS in rows else None, rows.get(STATE))

    def __iter__(self) -> Iterator[Episode]:
        return (self[i] for i in range(len(self)))

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "dataset",
            "path": str(self.path),
            "episodes": len(self),
            "frames": int(self.lengths.sum()),
            "observations": {name: list(column.row_shape) for name, column in self.observations.items()},
            "kinds": {name: kind_of(name, c.row_shape, c.dtype) for name, c in self.observations.items()},
            "actions": asdict(self.action_space) if self.action_space else None,
            "state": list(self.columns[STATE].row_shape) if STATE in self.columns else None,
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
