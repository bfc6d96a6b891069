"""LeRobot. In v2.1 each episode has files of its own, and in v3.0 episodes share them."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.images import fitted_size
from plannable.data.readers import decoding
from plannable.data.readers.encoded import arrow_blocks
from plannable.data.readers.source import TEXT, Request, Source, inside, reading
from plannable.runtime.errors import require
from plannable.runtime.files import read_json

INFO = "meta/info.json"
VERSIONS = ("v2.0", "v2.1", "v3.0")
TASK = "task"
BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
STATES = ("observation.environment_state", "observation.state", "state")
LISTED_TASKS = 20


def recognises(path: Path) -> bool:
    return (path / INFO).is_file()


def open_source(request: Request) -> Source:
    with reading(request.path / INFO):
        log = _Log(request.path)
        shapes = {name: _shape(feature) for name, feature in log.features.items() if name not in BOOKKEEPING}
        lengths = [log.episodes.get(index, {}).get("length") for index in log.indices]
    sensors = [
        name
        for name, shape in shapes.items()
        if (name.startswith("observation.") or name == "state") and name != STATES[0] and shape != TEXT
    ]
    notes = {"fps": log.fps, "tasks": list(log.tasks.values())[:LISTED_TASKS]}
    shapes |= {TASK: TEXT} if log.tasks else {}
    name = f"LeRobot {log.version}"
    return Source(name, shapes, lengths, log.read, log.place, sensors, STATES, senses_state=True, notes=notes)


def _shape(feature: dict[str, Any]) -> tuple[int, ...]:
    shape = tuple(feature["shape"])
    if feature["dtype"] in ("video", "image") and shape[-1] > 4:
        return (*shape[1:], shape[0])
    return TEXT if feature["dtype"] == "string" else shape


class _Log:
    def __init__(self, folder: Path) -> None:
        self.folder, self.info = folder, read_json(folder / INFO)
        self.version = self.info.get("codebase_version")
        require(
            self.version in VERSIONS,
            f"{folder / INFO} has the unknown codebase_version {self.version}. plannable reads {', '.join(VERSIONS)}.",
        )
        self.features = self.info["features"]
        self.fps = float(self.info["fps"])
        self.shared = self.version == "v3.0"
        self.episodes = {row["episode_index"]: row for row in self._records("episodes")}
        self.tasks = {
            row["task_index"]: row.get(TASK, row.get("__index_level_0__")) for row in self._records("tasks", False)
        }
        total = self.info.get("total_episodes", 0)
        require(total <= 10_000_000, f"{folder / INFO} counts {total:,} episodes, but the limit is 10 million.")
        self.indices = sorted({*self.episodes, *(range(total) if len(self.episodes) < total else ())})
        self._owners = functools.lru_cache(1)(self._read_owners)
        self._groups = functools.lru_cache(len(self.features))(self._read_groups)

    def place(self, episode: int) -> Path:
        row = self.episodes.get(self.indices[episode])
        return self._path("data_path", row) if row else self.folder

    def read(self, episode: int, name: str) -> Iterator[np.ndarray]:
        index = self.indices[episode]
        require(index in self.episodes, f"it is missing from meta/episodes, although {INFO} counts it.")
        row = self.episodes[index]
        if name == TASK and name not in self.features:
            numbers = next(self._column(row, "task_index")).ravel().tolist()
            require(set(numbers) <= set(self.tasks), "it has a task_index that is missing from meta/tasks.")
            yield np.array([self.tasks[number] for number in numbers])
        elif self.features[name]["dtype"] == "video":
            times = next(self._column(row, "timestamp")).ravel().astype(np.float64)
            spacing = np.diff(times) * self.fps
            require(
                np.isfinite(times).all() and (spacing > 0).all() and (len(times) < 2 or np.median(spacing) > 0.75),
                f"its timestamps do not advance at the {self.fps:g} fps of {INFO}.",
            )
            path = self._path("video_path", row, name)
            size = fitted_size(*_shape(self.features[name])[:2])
            start = row.get(f"videos/{name}/from_timestamp", 0.0)
            yield from decoding.frames_at(path, start + times, self.fps, size, whole=not self.shared)
        else:
            yield from self._column(row, name)

    def _records(self, name: str, needed: bool = True) -> Iterator[dict[str, Any]]:
        import pyarrow.parquet as pq

        meta = self.folder / "meta"
        if self.shared:
            paths = sorted(meta.glob(f"{name}/*/*.parquet")) or [meta / f"{name}.parquet"]
        else:
            paths = [meta / f"{name}.jsonl"]
        for path in paths if needed or paths[0].exists() else ():
            with reading(path):
                if self.shared:
                    file = pq.ParquetFile(path)
                    yield from file.read([c for c in file.schema_arrow.names if not c.startswith("stats/")]).to_pylist()
                else:
                    yield from map(json.loads, filter(str.strip, path.read_text("utf-8-sig").split("\n")))

    def _path(self, template: str, row: dict[str, Any], camera: str = "") -> Path:
        with reading(self.folder / INFO):
            index, prefix = row["episode_index"], f"videos/{camera}" if camera else "data"
            if self.shared:
                numbers = {key: row[f"{prefix}/{key}"] for key in ("chunk_index", "file_index")}
            else:
                numbers = {"episode_index": index, "episode_chunk": index // self.info["chunks_size"]}
            return inside(self.folder, self.info[template].format(video_key=camera, **numbers))

    def _column(self, row: dict[str, Any], name: str) -> Iterator[np.ndarray]:
        """Rows are found by their episode, since global indices go stale when datasets are merged or cut."""
        path = self._path("data_path", row)
        with reading(path):
            file, owners, edges = self._owners(path)
            rows = np.flatnonzero(owners == row["episode_index"]) if self.shared else np.arange(len(owners))
            require(len(rows) == row["length"], f"{path} has {len(rows)} of its rows, not {row['length']}.")
            require(name in file.schema_arrow.names, f"{path} has no column '{name}'.")
            first, last = np.searchsorted(edges, rows[[0, -1]], side="right") - 1
            yield from arrow_blocks(self._groups(path, name, first, last).take(rows - edges[first]), name)

    def _read_owners(self, path: Path) -> tuple[Any, np.ndarray, np.ndarray]:
        """The file, the episode of each row, and the first row of each row group."""
        import pyarrow.parquet as pq

        file = pq.ParquetFile(path)
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        owners = file.read(["episode_index"])[0].to_numpy() if self.shared else np.empty(sum(sizes))
        return file, owners, np.cumsum([0, *sizes])

    def _read_groups(self, path: Path, name: str, first: int, last: int) -> Any:
        return self._owners(path)[0].read_row_groups(range(first, last + 1), [name], use_threads=False)[name]
