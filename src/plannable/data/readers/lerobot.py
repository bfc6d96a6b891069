"""LeRobot. In v2.1 each episode has files of its own, and in v3.0 episodes share them or lie in Lance tables."""

import functools
import glob
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from plannable.data.images import fitted_size
from plannable.data.readers import decoding, lance
from plannable.data.readers.encoded import arrow_blocks
from plannable.data.readers.source import Feature, Request, Source, inside, reading
from plannable.data.store import LISTED_TASKS
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.files import read_json

INFO = "meta/info.json"
VERSIONS = ("v2.0", "v2.1", "v3.0")
TASK, TIME, STEP = "task", "timestamp", "frame_index"
BOOKKEEPING = ("episode_index", "index", "task_index")
STATES = ("observation.environment_state", "observation.state", "state")

Record = dict[str, Any]  # an episode's entry in meta/episodes


def recognises(path: Path) -> bool:
    return (path / INFO).is_file()


def open_source(request: Request) -> Source:
    with reading(request.path / INFO):
        log = _Log(request)
        features = {name: _feature(name, x) for name, x in log.features.items() if name not in BOOKKEEPING}
        lengths = [log.episodes.get(index, {}).get("length") for index in log.indices]
    sensors = [
        name
        for name, feature in features.items()
        if (name.startswith("observation.") or name == "state") and name != STATES[0] and feature.kind != "text"
    ]
    return Source(
        f"LeRobot {log.version}",
        {TIME: Feature("numbers"), **features, **({TASK: Feature("text")} if log.tasks else {})},
        lengths,
        log.read,
        log.place,
        sensors,
        STATES,
        senses_state=True,
        notes={"fps": log.fps, "tasks": list(log.tasks.values())[:LISTED_TASKS]},
        rate=log.fps,
        clocks=(STEP, TIME),
        prepare=log.prepare,
    )


def _feature(name: str, declared: dict[str, Any]) -> Feature:
    shape, dtype = tuple(declared["shape"]), declared["dtype"]
    notes = {**(declared.get("video_info") or {}), **(declared.get("info") or {})}
    if notes.get("is_depth_map") or notes.get("video.is_depth_map") or ("depth" in name.lower() and len(shape) > 1):
        return Feature("depth", shape, is_filmed=dtype == "video")
    if dtype in ("video", "image"):
        return Feature("camera", (*shape[1:], shape[0]) if shape[-1] > 4 else shape, is_filmed=dtype == "video")
    feature = Feature.of(name, shape, dtype if dtype in np.sctypeDict else object)
    names = declared.get("names") or ()
    while len(names) == 1 and isinstance(
        only := next(iter(names.values() if isinstance(names, dict) else names)), list
    ):
        names = only  # they come as a list, a list of one list, or under a heading such as "motors"
    return Feature(feature.kind, feature.shape, tuple(map(str, names)) if (len(names),) == shape else None)


class _Log:
    def __init__(self, request: Request) -> None:
        self._request, self.folder = request, request.path
        self.info = read_json(self.folder / INFO)
        self.version, storage = self.info.get("codebase_version"), self.info.get("storage_format") or "lerobot"
        require(
            self.version in VERSIONS,
            f"{self.folder / INFO} has the unknown codebase_version {self.version}. plannable reads "
            f"{', '.join(VERSIONS)}.",
        )
        require(
            storage in ("lerobot", "parquet", "lance"),
            f"{self.folder / INFO} has the unknown storage_format {storage}.",
        )
        self.features = self.info["features"]
        self.fps = float(self.info["fps"])
        self.shared, self.is_lance = self.version == "v3.0", storage == "lance"
        self.episodes = {row["episode_index"]: row for row in self._records("episodes")}
        self.tasks = {
            row["task_index"]: row.get(TASK, row.get("__index_level_0__")) for row in self._records("tasks", False)
        }
        total = self.info.get("total_episodes", 0)
        require(total <= 10_000_000, f"{self.folder / INFO} counts {total:,} episodes, but the limit is 10 million.")
        self.indices = sorted({*self.episodes, *(range(total) if len(self.episodes) < total else ())})
        self._owners = functools.lru_cache(1)(self._read_owners)
        self._groups = functools.lru_cache(len(self.features))(self._read_groups)
        self._frame_times = functools.lru_cache(len(self.features))(decoding.frame_times)
        self._rivals = functools.cache(self._find_rivals)

    def place(self, episode: int) -> Path:
        row = self.episodes.get(self.indices[episode])
        return self._path("data_path", row) if row and not self.is_lance else self.folder

    def prepare(self, episodes: Sequence[int], columns: Sequence[str]) -> None:
        """Download only the files that these need, and notice a camera that has none at all."""
        rows = [self.episodes[index] for episode in episodes if (index := self.indices[episode]) in self.episodes]
        cameras = [name for name in columns if self.features.get(name, {}).get("dtype") == "video"]
        if self.is_lance:
            self._request.fetch(["frames.lance/*", *["videos.lance/*"] * bool(cameras)])
            return
        wanted = [("data_path", ""), *(("video_path", name) for name in cameras)]
        self._request.fetch(
            sorted({glob.escape(x) for key, name in wanted for row in rows for x in self._spellings(key, row, name)})
        )
        present = [name for name in cameras if any(self._path("video_path", row, name).exists() for row in rows)]
        for name in cameras:
            others = [column for column in columns if column not in cameras or column in present]
            require(
                name in present or not rows,
                f"{self.folder / INFO} declares the camera '{name}', but it has no files: "
                f"{rows and self._path('video_path', rows[0], name)} is missing, like the others. Download them, or "
                f"leave it out with --observe {' '.join(others) or 'COLUMN'}.",
            )

    def read(self, episode: int, name: str) -> Iterator[np.ndarray]:
        index = self.indices[episode]
        require(index in self.episodes, f"it is missing from meta/episodes, although {INFO} counts it.")
        row = self.episodes[index]
        if name == TASK and name not in self.features:
            numbers = np.concatenate(list(self._column(row, "task_index"))).ravel().tolist()
            require(set(numbers) <= set(self.tasks), "it has a task_index that is missing from meta/tasks.")
            yield np.array([self.tasks[number] for number in numbers])
        elif self.features.get(name, {}).get("dtype") == "video":
            rival = self._rivals(name).get(index, index)
            first, second = sorted((index, rival))
            require(rival == index, f"episodes {first} and {second} claim the same span of the video '{name}'.")
            path = self._video(row, name)
            shown = self._paired(row, name, path)
            declared = fitted_size(*_feature(name, self.features[name]).shape[:2])
            yield from decoding.frames_at(path, shown, decoding.frame_size(path, declared))
        else:
            yield from self._column(row, name)

    def _paired(self, row: Record, camera: str, path: Path) -> Float[np.ndarray, "rows"]:
        """Give the time of each row's frame.

        Timestamps are often the wall clock, so with one frame a row they are ignored. Otherwise they count only if they
        are times of frames and reach the end of the span, since rows that were cut and re-zeroed could lie anywhere.
        """
        start, end = self._span(row, camera)
        shown = self._frame_times(path)
        shown = (
            shown[slice(*np.searchsorted(shown, np.array([start, end]) - 0.25 / self.fps))] if self.shared else shown
        )
        if len(shown) == row["length"]:
            return shown
        counts = f"{path} has {len(shown)} frames for its {row['length']} rows"
        times = np.sort(np.concatenate(list(self._column(row, TIME))).ravel().astype(np.float64))
        require(len(shown), f"{counts}, so it is truncated: it has no frame at {start:.3f} s.")
        chosen = shown[decoding.nearest(shown, start + times)]
        misses = np.abs(chosen - start - times) * self.fps
        require(
            len(shown) > len(times) or misses.max() < 0.75,
            f"{counts}, so it is truncated: it has no frame at {start + times[misses.argmax()]:.3f} s.",
        )
        are_frame_times = misses.max() < 0.1 or np.abs(times * self.fps - np.rint(times * self.fps)).max() < 0.1
        require(
            are_frame_times and misses.max() < 0.75 and (shown[-1] - chosen[-1]) * self.fps < 1.5,
            f"{counts}, and their timestamps do not say which belong together.",
        )
        return chosen

    def _span(self, row: Record, camera: str) -> tuple[float, float]:
        start = row.get(f"videos/{camera}/from_timestamp") or 0.0
        return start, row.get(f"videos/{camera}/to_timestamp") or start + row["length"] / self.fps

    def _find_rivals(self, camera: str) -> dict[int, int]:
        """Find for each episode whose span of a video overlaps another's, that other."""
        with reading(self.folder / INFO):
            files = {index: self._spellings("video_path", row, camera)[0] for index, row in self.episodes.items()}
            spans = sorted((files[index], *self._span(row, camera), index) for index, row in self.episodes.items())
        rivals: dict[int, int] = {}
        furthest = spans[0]
        for span in spans[1:]:
            if span[0] == furthest[0] and span[1] < furthest[2] - 0.5 / self.fps:
                rivals |= {span[3]: furthest[3], furthest[3]: rivals.get(furthest[3], span[3])}
            furthest = furthest if span[0] == furthest[0] and span[2] < furthest[2] else span
        return rivals

    def _records(self, name: str, needed: bool = True) -> Iterator[Record]:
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

    def _numbers(self, row: Record, camera: str) -> dict[str, int]:
        """Give them under the names of both versions, since converters mix their templates."""
        index, prefix = row["episode_index"], f"videos/{camera}" if camera else "data"
        chunk = row.get(f"{prefix}/chunk_index", index // (self.info.get("chunks_size") or 1000))
        file = row.get(f"{prefix}/file_index", index)
        return {"chunk_index": chunk, "file_index": file, "episode_chunk": chunk, "episode_index": index}

    def _spellings(self, template: str, row: Record, camera: str) -> list[str]:
        """Give the path that the template gives, and the same with the folder `video` for `videos` or the reverse."""
        numbers, text = self._numbers(row, camera), self.info.get(template) or "{video_key}/{chunk_index}/{file_index}"
        try:
            path = text.format(video_key=camera, **numbers)
        except (KeyError, IndexError, ValueError, AttributeError) as error:
            raise PlannableError(f"The {template} of {self.folder / INFO} has the unknown field {error}.") from None
        top, _, rest = path.partition("/")
        return [path, *(f"{other}/{rest}" for name, other in (("video", "videos"), ("videos", "video")) if top == name)]

    def _path(self, template: str, row: Record, camera: str = "") -> Path:
        paths = [inside(self.folder, relative) for relative in self._spellings(template, row, camera)]
        return next(filter(Path.exists, paths), paths[0])

    def _video(self, row: Record, camera: str) -> Path:
        if not self.is_lance:
            return self._path("video_path", row, camera)
        numbers = self._numbers(row, camera)
        return self._lance_videos.file(camera, numbers["chunk_index"], numbers["file_index"])

    @functools.cached_property
    def _lance_videos(self) -> lance.Videos:
        return lance.Videos(self.folder / "videos.lance", ["chunk_index", "file_index"], self._request.scratch)

    @functools.cached_property
    def _lance_frames(self) -> lance.Table:
        return lance.Table(self.folder / "frames.lance", "episode_index")

    def _column(self, row: Record, name: str) -> Iterator[np.ndarray]:
        """Rows are found by their episode, since global indices go stale when datasets are merged or cut."""
        if self.is_lance:
            table = self._lance_frames
            count = len(table.episodes.get(row["episode_index"], ()))
            require(count == row["length"], f"{table.path} has {count} of its rows, not {row['length']}.")
            yield from table.read(row["episode_index"], name.replace(".", "_"))
            return
        path = self._path("data_path", row)
        with reading(path):
            file, owners, edges = self._owners(path)
            rows = np.flatnonzero(owners == row["episode_index"]) if self.shared else np.arange(len(owners))
            require(len(rows) == row["length"], f"{path} has {len(rows)} of its rows, not {row['length']}.")
            require(name in file.schema_arrow.names or name in (STEP, TIME), f"{path} has no column '{name}'.")
            if len(rows) and name in file.schema_arrow.names:
                first, last = np.searchsorted(edges, rows[[0, -1]], side="right") - 1
                yield from arrow_blocks(self._groups(path, name, first, last).take(rows - edges[first]), name)

    def _read_owners(self, path: Path) -> tuple[Any, np.ndarray, np.ndarray]:
        """Give the file, the episode of each row, and the first row of each row group."""
        import pyarrow.parquet as pq

        file = pq.ParquetFile(path)
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        owners = file.read(["episode_index"])[0].to_numpy() if self.shared else np.empty(sum(sizes))
        return file, owners, np.cumsum([0, *sizes])

    def _read_groups(self, path: Path, name: str, first: int, last: int) -> Any:
        return self._owners(path)[0].read_row_groups(range(first, last + 1), [name], use_threads=False)[name]
