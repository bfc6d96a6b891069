"""The dataset store: `dataset.json`, and shards that hold one file of raw rows per column.

Every column has a row per frame, so one index serves them all; the action row of an episode's
last frame is padding. Raw rows cost disk space, and in return sampling is a memory copy.
"""

import hashlib
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.column import Column, map_file
from plannable.data.episode import ActionSpace, Episode, is_image
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.files import StrPath, new_folder, read_manifest, write_json

VERSION = 1
MANIFEST = "dataset.json"
SHARD_BYTES = 1 << 30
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
                        map_file(_file(self.path, i, j), sum(shard["frames"]), shape, np.dtype(dtype))
                        for i, shard in enumerate(shards)
                    ]
                )
                for j, (name, (shape, dtype)) in enumerate(manifest["columns"].items())
            }
            self._places = [
                (i, int(end) - frames, int(end))
                for i, shard in enumerate(shards)
                for frames, end in zip(shard["frames"], np.cumsum(shard["frames"]), strict=True)
            ]
        except (KeyError, TypeError, IndexError) as error:
            raise PlannableError(f"{self.path / MANIFEST} is damaged ({error!r}). Import it again.") from None

    @property
    def observations(self) -> dict[str, Column]:
        return _observed(self.columns)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Episode:
        shard, start, end = self._places[operator.index(index)]
        rows = {name: column.parts[shard][start:end] for name, column in self.columns.items()}
        return Episode(_observed(rows), rows[ACTIONS][:-1] if ACTIONS in rows else None, rows.get(STATE))

    def __iter__(self) -> Iterator[Episode]:
        return (self[i] for i in range(len(self)))

    def describe(self) -> dict[str, Any]:
        return {
            "kind": "dataset",
            "path": str(self.path),
            "episodes": len(self),
            "frames": int(self.lengths.sum()),
            "observations": {name: list(column.row_shape) for name, column in self.observations.items()},
            "actions": asdict(self.action_space) if self.action_space else None,
            "state": list(self.columns[STATE].row_shape) if STATE in self.columns else None,
            "origin": self.origin,
        }


def open_dataset(path: StrPath) -> Dataset:
    return Dataset(path)


def write_dataset(
    episodes: Iterable[Episode],
    out: StrPath,
    *,
    action_space: ActionSpace | None = None,
    origin: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Dataset:
    """Stream episodes into a dataset. With no `action_space`, the bounds are those of the logged actions."""
    shards: list[dict[str, list[Any]]] = []
    layout: dict[str, tuple[list[int], str]] = {}
    low, high, room = np.inf, -np.inf, 0
    with new_folder(Path(out), MANIFEST, overwrite) as folder:
        for index, given in enumerate(episodes):
            episode = _checked(given, f"Episode {index}", action_space)
            rows = _rows(episode)
            found = {name: (list(values.shape[1:]), values.dtype.str) for name, values in rows.items()}
            layout = layout or found
            require(found == layout, f"Episode {index} has the columns {found}, but the first has {layout}.")
            if room <= 0:
                _file(folder, len(shards), 0).parent.mkdir()
                shards.append({"frames": [], "keys": []})
                room = SHARD_BYTES
            for position, name in enumerate(layout):
                with _file(folder, len(shards) - 1, position).open("ab") as file:
                    room -= file.write(rows[name].data)
            shards[-1]["frames"].append(episode.frames)
            shards[-1]["keys"].append(episode.key())
            if episode.actions is not None:
                low, high = np.minimum(low, episode.actions.min(0)), np.maximum(high, episode.actions.max(0))
        require(shards, "There are no episodes to store.")
        if action_space is None and ACTIONS in layout:
            action_space = ActionSpace(tuple(np.ravel(low).tolist()), tuple(np.ravel(high).tolist()))
        manifest = {
            "version": VERSION,
            "origin": dict(origin or {}),
            "action_space": asdict(action_space) if action_space else None,
            "columns": layout,
            "shards": shards,
        }
        write_json(folder / MANIFEST, manifest)
    return Dataset(out)


def fingerprint(keys: Iterable[str]) -> str:
    return hashlib.blake2b("".join(keys).encode(), digest_size=8).hexdigest()


def _file(folder: Path, shard: int, column: int) -> Path:
    """Files are numbered, so that a column's name never becomes a path."""
    return folder / f"shard-{shard:05d}" / f"column-{column}.bin"


def _observed(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(OBSERVED): x for name, x in columns.items() if name.startswith(OBSERVED)}


def _rows(episode: Episode) -> dict[str, np.ndarray]:
    rows = {OBSERVED + name: values for name, values in episode.observations.items()}
    if episode.actions is not None:
        rows[ACTIONS] = np.concatenate([episode.actions, episode.actions[-1:]])
    if episode.state is not None:
        rows[STATE] = episode.state
    return rows


def _checked(episode: Episode, where: str, space: ActionSpace | None) -> Episode:
    """The episode in the stored types: uint8 RGB images, and finite float32 vectors."""
    require(episode.observations, f"{where} has no observations.")
    frames = episode.frames
    require(frames >= 2, f"{where} has {frames} frame(s), but a transition needs two.")

    def checked(name: str, given: np.ndarray, rows: int) -> np.ndarray:
        values = np.asarray(given)
        require(len(values) == rows, f"{where} has {frames} frames and {len(values)} rows of '{name}', not {rows}.")
        if is_image(values.shape[1:]):
            require(
                values.dtype == np.uint8 and values.shape[-1] == 3,
                f"{where}: '{name}' is {values.dtype} {values.shape}, but images are uint8 (frames, h, w, 3).",
            )
            return np.ascontiguousarray(values)
        values = np.ascontiguousarray(values.reshape(rows, -1), np.float32)
        bad = ~np.isfinite(values).all(1)
        require(not bad.any(), f"{where}: '{name}' is NaN or infinite at step {bad.argmax()}. Repair or drop it.")
        return values

    actions = None if episode.actions is None else checked(ACTIONS, episode.actions, frames - 1)
    if actions is not None and space is not None:
        require(actions.shape[1] == len(space.low), f"{where} has actions that do not fit {space}.")
        require(
            not space.choices or np.isin(actions, range(space.choices)).all(),
            f"{where} has actions that are not among the {space.choices} discrete ones, numbered from 0.",
        )
    return Episode(
        {name: checked(name, values, frames) for name, values in episode.observations.items()},
        actions,
        None if episode.state is None else checked(STATE, episode.state, frames),
    )
