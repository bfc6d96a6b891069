"""stable-worldmodel's Lance: one table with `episode_idx` and `step_idx`.

Frames are JPEG files in that table, or a video for each episode and camera in `TABLE_videos.lance` beside it.
"""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.readers import decoding
from plannable.data.readers.encoded import arrow_blocks, arrow_features
from plannable.data.readers.source import Feature, Request, Source, reading
from plannable.runtime.errors import optional_import, require

EPISODE, STEP = "episode_idx", "step_idx"
SIDE_TABLES = ("_videos", "_episodes")
ROWS_PER_READ = 512


def recognises(path: Path) -> bool:
    is_aside = any(
        path.stem.endswith(x) and path.with_stem(path.stem.removesuffix(x) or ".").exists() for x in SIDE_TABLES
    )
    return (path / "_versions").is_dir() and not is_aside


class Table:
    """A Lance table whose rows are grouped by episode."""

    def __init__(self, path: Path, episode_column: str) -> None:
        self.path, lance = path, optional_import("lance", "lance")
        with reading(path):
            self.table = lance.dataset(path)
            require(episode_column in self.table.schema.names, f"{path} has no column {episode_column}.")
            owners = self.table.to_table([episode_column])[0].to_numpy()
        order = np.argsort(owners, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        self.episodes = {int(owners[rows[0]]): rows for rows in groups if len(rows)}

    def read(self, episode: int, name: str) -> Iterator[np.ndarray]:
        rows = self.episodes[episode]
        with reading(self.path):
            for first in range(0, len(rows), ROWS_PER_READ):
                yield from arrow_blocks(self.table.take(rows[first : first + ROWS_PER_READ], [name])[name], name)


class Videos:
    """A Lance table with a video file in each row, which `video_key` and the `numbering` columns identify."""

    def __init__(self, path: Path, numbering: Sequence[str], scratch: Path) -> None:
        self._path, self._scratch, lance = path, scratch, optional_import("lance", "lance")
        with reading(path):
            self._table = lance.dataset(path)
            keys = self._table.to_table(["video_key", *numbering]).to_pydict().values()
        self._rows = {key: row for row, key in enumerate(zip(*keys, strict=True))}
        self._unpacked: dict[str, Path] = {}
        self.cameras = list(dict.fromkeys(key[0] for key in self._rows))

    def file(self, *key: Any) -> Path:
        """Each camera has one video unpacked at a time."""
        require(key in self._rows, f"{self._path} has no video for {key}.")
        path = self._scratch / f"{self._path.stem}-row-{self._rows[key]}.mp4"
        if (before := self._unpacked.get(key[0])) != path:
            if before:
                before.unlink()
            with reading(self._path), path.open("wb") as file:
                shutil.copyfileobj(self._table.take_blobs("video_bytes", indices=[self._rows[key]])[0], file)
            self._unpacked[key[0]] = path
        return path


def open_source(request: Request) -> Source:
    path = request.path
    table, beside = Table(path, EPISODE), path.with_stem(path.stem + SIDE_TABLES[0])
    with reading(path):
        require(STEP in table.table.schema.names, f"{path} has no column {STEP}.")
        features = arrow_features(table.table.take([0]).drop_columns([EPISODE]))
    videos = Videos(beside, [EPISODE], request.scratch) if beside.exists() else None
    features |= {name: Feature("camera", is_filmed=True) for name in (videos.cameras if videos else ())}
    numbers, lengths = list(table.episodes), [len(rows) for rows in table.episodes.values()]

    def read(episode: int, name: str) -> Iterator[np.ndarray]:
        if videos and features[name].is_filmed:
            file = videos.file(name, numbers[episode])
            return decoding.all_frames(file, decoding.frame_size(file))
        return table.read(numbers[episode], name)

    return Source("stable-worldmodel Lance", features, lengths, read, lambda episode: path, states=("state", "proprio"))
