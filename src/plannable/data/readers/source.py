"""What a reader offers, and how it reports a file that it cannot read."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from plannable.data.episode import ActionSpace, words
from plannable.data.schema import Schema
from plannable.data.store import BLOCK_BYTES
from plannable.runtime.errors import PlannableError, require

FRAMES_PER_BLOCK = 32  # that a decoder hands over at once
LFS_POINTER = b"version https://git-lfs"

CAMERA_WORDS = {"img", "image", "images", "pixels", "cam", "camera", "rgb", "frame", "frames", "video", "view"}
TOUCH_WORDS = {"touch", "tactile", "taxel", "taxels", "skin", "force", "pressure", "flow", "points", "cloud", "xyz"}


@dataclass(frozen=True)
class Feature:
    """One row of a source's column."""

    kind: Literal["camera", "numbers", "choices", "text", "depth"]
    shape: tuple[int, ...] = ()
    names: tuple[str, ...] | None = None  # of its dimensions
    is_filmed: bool = False  # whether its rows come in the order of time, however the other columns' are stored
    is_seconds: bool = False

    @classmethod
    def of(cls, name: str, shape: Sequence[int], dtype: Any) -> "Feature":
        """Bytes in a plane are a picture. Other numbers are one only if their name or their size says so."""
        shape, dtype, said = tuple(shape), np.dtype(dtype), words(name)
        if dtype.kind in "OSUT":
            return cls("text")
        is_plane = len(shape) > 1 and sorted(shape)[-2] >= 16
        if "depth" in said and len(shape) > 1:
            return cls("depth", shape)
        if dtype == np.uint8 and (is_plane or (len(shape) > 2 and not said & TOUCH_WORDS)):
            return cls("camera", shape)
        if len(shape) < 2 or said & TOUCH_WORDS:
            return cls("numbers", shape)
        if said & CAMERA_WORDS and (len(shape) > 2 or is_plane):
            return cls("camera", shape)
        if is_plane and (len(shape) == 2 or min(shape) == 1):
            return cls("depth", shape)
        return cls("camera" if len(shape) > 2 and sorted(shape)[-2] >= 32 else "numbers", shape)


@dataclass(frozen=True)
class Source:
    """A foreign dataset whose columns all have one row per frame."""

    format: str
    features: Mapping[str, Feature]  # by column
    lengths: Sequence[int | None]  # frames, by episode, where they are known beforehand
    read: Callable[[int, str], Iterable[np.ndarray] | None]  # blocks of one episode's column, unless it has none
    place: Callable[[int], object]  # the file that holds an episode
    sensors: Sequence[str] = ()  # what is observed beside the cameras by default
    states: Sequence[str] = ("state", "states")  # names that a true state may have, the likeliest first
    action_space: ActionSpace | None = None  # where the format declares one
    senses_state: bool = False  # whether a state among the `sensors` is the robot's own reading
    notes: Mapping[str, Any] = field(default_factory=dict)  # kept with the dataset
    rate: float | None = None  # where the format declares one
    clocks: Sequence[str] = ()  # the columns of steps and of seconds, where the format declares them
    may_have_clocks: bool = True
    prepare: Callable[[Sequence[int], Sequence[str]], None] = lambda episodes, columns: None  # fetch and check these
    exported: tuple[Schema, Mapping[str, str]] | None = None  # of plannable's export: and each modality's column


@dataclass(frozen=True)
class Request:
    path: Path
    scratch: Path  # a folder that lasts until the source has been read
    resources: ExitStack  # which closes before that folder is removed
    episode_column: str | None = None
    fill_missing_chunks: bool = False
    fetch: Callable[[Sequence[str]], object] = lambda patterns: None  # download these files of a dataset on the hub


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Check that it is there and holds data, and name it whichever way its library fails on it."""
    require(path.exists(), f"{path} is missing. Download or copy it again.")
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(len(LFS_POINTER))
        require(head, f"{path} is empty. Download or copy it again.")
        require(head != LFS_POINTER, f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    with damage_to(path):
        yield


@contextmanager
def damage_to(path: Path) -> Iterator[None]:
    try:
        yield
    except PlannableError, MemoryError:
        raise
    except Exception as error:  # each format's library has exceptions of its own
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EFBIG):  # of a scratch file
            raise
        raise PlannableError(f"{path} is truncated or damaged ({type(error).__name__}: {error!s:.200}).") from None


def inside(folder: Path, relative: str) -> Path:
    """Check a path that a dataset's metadata names.

    In the hub's cache, files link to the repository's or the cache's blobs.
    """
    path, root = folder / relative, folder.resolve()
    allowed = [root.parents[1], root.parents[2] / "blobs"] if root.parent.name == "snapshots" else [root]
    require(
        Path(os.path.normpath(root / relative)).is_relative_to(root)
        and any(map(path.resolve().is_relative_to, allowed)),
        f"The metadata of {folder} names the path '{relative}', which leads or links outside that folder.",
    )
    return path


def array_blocks(array: Any, start: int, stop: int, path: Path) -> Iterator[np.ndarray]:
    """Give rows of an HDF5 or Zarr array."""
    rows = max(1, BLOCK_BYTES // max(1, array.dtype.itemsize * int(np.prod(array.shape[1:]))))
    with damage_to(path):
        for first in range(start, stop, rows):
            yield array[first : min(first + rows, stop)]


def files_within(path: Path, suffixes: Sequence[str]) -> list[Path]:
    """Give the file itself or those under the folder, but no hidden ones. "take2" comes before "take10"."""
    found = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file() and _is_shown(file, path)]
    wanted = [file for file in found if file.suffix.lower() in suffixes]
    return sorted(wanted, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))


def _is_shown(file: Path, folder: Path) -> bool:
    return not any(part.startswith(".") for part in file.relative_to(folder).parts)
