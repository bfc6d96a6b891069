"""Minari: `metadata.json` with the spaces, beside one HDF5 file or a folder of Arrow or Parquet per episode."""

import functools
import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.episode import ActionSpace
from plannable.data.readers.encoded import arrow_blocks, image_blocks
from plannable.data.readers.hdf5 import open_file
from plannable.data.readers.source import Feature, Request, Source, array_blocks, reading
from plannable.runtime.errors import require
from plannable.runtime.files import read_json

METADATA, MAIN = "metadata.json", "main_data.hdf5"
GOALS = ("desired_goal", "achieved_goal")  # of a goal-conditioned task, and no part of its world
OUTCOMES = ("rewards", "terminations")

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
        kind, count = metadata.get("data_format", "hdf5"), metadata["total_episodes"]
    require(kind in ("hdf5", "arrow", "parquet"), f"{folder / METADATA} names the unknown data_format '{kind}'.")
    stored = _Hdf5(folder / MAIN, request.resources) if kind == "hdf5" else _Arrow(folder, kind)
    with reading(folder / METADATA):
        seen, actions = (
            dict(_leaves(name, json.loads(metadata[key])) if metadata.get(key) else _stored_spaces(stored, name))
            for name, key in (("observations", "observation_space"), ("actions", "action_space"))
        )
        observed = [name for name, space in seen.items() if not name.endswith(GOALS) and space["type"] != "Text"]
        outcomes: dict[str, Space] = {x: {"type": "Box", "shape": (), "dtype": "float64"} for x in OUTCOMES}
        spaces, space = seen | actions | outcomes, _bounds(actions)
        features = {name: _feature(name, leaf) for name, leaf in spaces.items()}

    def read(episode: int, name: str) -> Iterator[np.ndarray]:
        leaf = spaces[name]
        for block in stored.read(episode, name, _is_picture(leaf)):
            if leaf["type"] == "Box" and block.size == len(block) * np.prod(leaf["shape"]):
                block = block.reshape(len(block), *leaf["shape"])
            yield block - leaf["start"] if leaf["type"] == "Discrete" else block

    return Source(
        "Minari", features, [None] * count, read, stored.place, observed, action_space=space, may_have_clocks=False
    )


class _Hdf5:
    def __init__(self, path: Path, resources: ExitStack) -> None:
        with reading(path):
            self._path, self._file = path, resources.enter_context(open_file(path))

    def names(self, name: str) -> list[str]:
        item = self._file[f"episode_0/{name}"]
        return [leaf for key in item for leaf in self.names(f"{name}/{key}")] if hasattr(item, "keys") else [name]

    def place(self, episode: int) -> Path:
        return self._path

    def read(self, episode: int, name: str, picture: bool) -> Iterator[np.ndarray]:
        key = "/".join([f"episode_{episode}", *name.split("/")])
        require(key in self._file, f"'{key}' is missing.")
        array = self._file[key]
        for block in array_blocks(array, 0, len(array), self._path):
            with reading(self._path):
                yield from image_blocks(block) if picture and array.ndim <= 2 else [block]
        if name.startswith(("actions", *OUTCOMES)):
            yield array[-1:]  # so that every column has a row per frame


class _Arrow:
    def __init__(self, folder: Path, kind: str) -> None:
        import pyarrow.dataset

        @functools.lru_cache(1)
        def table(episode: int) -> Any:
            return pyarrow.dataset.dataset(self.place(episode), format=kind, ignore_prefixes=[".", METADATA]).to_table()

        self._folder, self._table = folder, table

    def names(self, name: str) -> list[str]:
        table = self._table(0).select([name])
        while table.flatten().column_names != table.column_names:
            table = table.flatten()
        return [column.replace(".", "/") for column in table.column_names]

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


def _stored_spaces(stored: _Hdf5 | _Arrow, name: str) -> Iterator[tuple[str, Space]]:
    """With only an `env_spec`, the spaces come from the first episode. Making the environment would run its code."""
    for leaf in stored.names(name):
        rows = next(stored.read(0, leaf, False))
        is_jpeg = rows.ndim <= 2 and rows[0].dtype == np.uint8 and rows[0].ravel()[:2].tobytes() == b"\xff\xd8"
        rows = next(stored.read(0, leaf, True)) if is_jpeg else rows
        kind = "Text" if rows.dtype.kind in "OSU" else "Box"
        yield leaf, {"type": kind, "shape": rows.shape[1:], "dtype": rows.dtype.name, "low": -np.inf, "high": np.inf}


def _is_picture(space: Space) -> bool:
    shape = space.get("shape", ())
    return space.get("dtype") == "uint8" and len(shape) in (2, 3) and min(shape[:2]) >= 32


def _feature(name: str, space: Space) -> Feature:
    if space["type"] == "Box":
        return Feature.of(name, space["shape"], space["dtype"])
    if space["type"] == "Text":
        return Feature("text")
    shape = np.atleast_1d(space["n"]).tolist() if space["type"] == "MultiBinary" else np.shape(space.get("nvec", [1]))
    return Feature("choices", tuple(shape))


def _bounds(actions: dict[str, Space]) -> ActionSpace | None:
    space = actions.get("actions", {})
    if space.get("type") == "Discrete":
        return ActionSpace.discrete(space["n"])
    if space.get("type") == "Box" and np.isfinite([space["low"], space["high"]]).all():
        return ActionSpace(tuple(np.ravel(space["low"]).tolist()), tuple(np.ravel(space["high"]).tolist()))
    return None
