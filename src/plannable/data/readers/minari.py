"""Minari: `metadata.json` with the spaces, beside one HDF5 file or a folder of Arrow or Parquet per episode."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.episode import ActionSpace
from plannable.data.readers.encoded import arrow_blocks, image_blocks
from plannable.data.readers.hdf5 import open_file
from plannable.data.readers.source import TEXT, Request, Source, array_blocks, reading
from plannable.runtime.errors import require
from plannable.runtime.files import read_json

METADATA, MAIN = "metadata.json", "main_data.hdf5"
GOALS = ("desired_goal", "achieved_goal")  # of a goal-conditioned task, and no part of its world

Space = dict[str, Any]


def recognises(path: Path) -> bool:
    folder = _data_folder(path)
    return (folder / METADATA).is_file() and ((folder / MAIN).exists() or (folder / "0").is_dir() or folder != path)


def _data_folder(path: Path) -> Path:
    return path / "data" if (path / "data" / METADATA).is_file() else path


def open_source(request: Request) -> Source:
    folder = _data_folder(request.path)
    with reading(folder / METADATA):
        metadata = read_json(folder / METADATA)
        spaces = dict(_leaves("observations", json.loads(metadata["observation_space"])))
        observed = [name for name, space in spaces.items() if not name.endswith(GOALS) and space["type"] != "Text"]
        actions = dict(_leaves("actions", json.loads(metadata["action_space"])))
        spaces |= actions
        shapes = {name: _shape(space) for name, space in spaces.items()}
        kind = metadata.get("data_format", "hdf5")
        count = metadata["total_episodes"]
        space = _bounds(actions)
    require(kind in ("hdf5", "arrow", "parquet"), f"{folder / METADATA} names the unknown data_format '{kind}'.")
    stored = _Hdf5(folder / MAIN) if kind == "hdf5" else _Arrow(folder, kind)

    def read(episode: int, name: str) -> Iterator[np.ndarray]:
        leaf = spaces[name]
        for block in stored.read(episode, name, _is_picture(leaf)):
            if leaf["type"] == "Box" and block.size == len(block) * np.prod(leaf["shape"]):
                block = block.reshape(len(block), *leaf["shape"])
            yield block - leaf["start"] if leaf["type"] == "Discrete" else block

    return Source("Minari", shapes, [None] * count, read, stored.place, observed, action_space=space)


class _Hdf5:
    def __init__(self, path: Path) -> None:
        with reading(path):
            self._path, self._file = path, open_file(path)

    def place(self, episode: int) -> Path:
        return self._path

    def read(self, episode: int, name: str, picture: bool) -> Iterator[np.ndarray]:
        key = "/".join([f"episode_{episode}", *name.split("/")])
        require(key in self._file, f"'{key}' is missing.")
        array = self._file[key]
        for block in array_blocks(array, 0, len(array), self._path):
            with reading(self._path):
                yield from image_blocks(block) if picture and array.ndim <= 2 else [block]
        if name.startswith("actions"):
            yield array[-1:]  # so that every column has a row per frame


class _Arrow:
    def __init__(self, folder: Path, kind: str) -> None:
        import pyarrow.dataset

        @functools.lru_cache(1)
        def table(episode: int) -> Any:
            return pyarrow.dataset.dataset(self.place(episode), format=kind, ignore_prefixes=[".", METADATA]).to_table()

        self._folder, self._table = folder, table

    def place(self, episode: int) -> Path:
        return self._folder / str(episode)

    def read(self, episode: int, name: str, picture: bool) -> Iterator[np.ndarray]:
        with reading(self.place(episode)):
            top, *fields = name.split("/")
            column = self._table(episode)[top].combine_chunks()
            for field in fields:
                column = column.field(field.removeprefix("_index_"))
            yield from arrow_blocks(column, name)


def _leaves(name: str, space: Space) -> Iterator[tuple[str, Space]]:
    if space["type"] == "Dict":
        parts = space["subspaces"].items()
    elif space["type"] == "Tuple":
        parts = ((f"_index_{i}", part) for i, part in enumerate(space["subspaces"]))
    else:
        yield name, space
        return
    for key, part in parts:
        yield from _leaves(f"{name}/{key}", part)


def _is_picture(space: Space) -> bool:
    shape = space.get("shape", ())
    return space.get("dtype") == "uint8" and len(shape) in (2, 3) and min(shape[:2]) >= 32


def _shape(space: Space) -> tuple[int, ...]:
    if _is_picture(space) and len(space["shape"]) == 2:
        return (*space["shape"], 1)
    if space["type"] == "MultiBinary":
        return tuple(np.atleast_1d(space["n"]).tolist())
    return TEXT if space["type"] == "Text" else tuple(space.get("shape", np.shape(space.get("nvec", [1]))))


def _bounds(actions: dict[str, Space]) -> ActionSpace | None:
    space = actions.get("actions", {})
    if space.get("type") == "Discrete":
        return ActionSpace.discrete(space["n"])
    if space.get("type") == "Box" and np.isfinite([space["low"], space["high"]]).all():
        return ActionSpace(tuple(np.ravel(space["low"]).tolist()), tuple(np.ravel(space["high"]).tolist()))
    return None
