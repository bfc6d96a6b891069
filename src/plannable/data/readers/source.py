"""What a reader offers, and how it reports a file that it cannot read."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.column import BLOCK_BYTES
from plannable.data.episode import ActionSpace
from plannable.runtime.errors import PlannableError, require

TEXT = (0,)  # stands for the shape of a row of text
FRAMES_PER_BLOCK = 32  # that a decoder hands over at once
LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Source:
    """A foreign dataset whose columns all have one row per frame."""

    format: str
    shapes: Mapping[str, tuple[int, ...]]  # of one row, by column
    lengths: Sequence[int | None]  # frames, by episode, where they are known beforehand
    read: Callable[[int, str], Iterable[np.ndarray] | None]  # blocks of one episode's column, unless it has none
    place: Callable[[int], object]  # the file that holds an episode
    sensors: Sequence[str] = ()  # what is observed beside the cameras by default
    states: Sequence[str] = ("state", "states")  # names that a true state may have, the likeliest first
    action_space: ActionSpace | None = None  # where the format declares one
    senses_state: bool = False  # whether a state among the `sensors` is the robot's own reading
    notes: Mapping[str, Any] = field(default_factory=dict)  # kept with the dataset


@dataclass(frozen=True)
class Request:
    path: Path
    scratch: Path  # a folder that lasts until the source has been read
    episode_column: str | None = None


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
    except (PlannableError, MemoryError):
        raise
    except Exception as error:  # each format's library has exceptions of its own
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EFBIG):  # of a scratch file
            raise
        raise PlannableError(f"{path} is truncated or damaged ({type(error).__name__}: {error!s:.200}).") from None


def inside(folder: Path, relative: str) -> Path:
    """A path that a dataset's metadata names. In the hub's cache, files link to the repository's blobs."""
    path, root = folder / relative, folder.resolve()
    allowed = root.parents[1] if root.parent.name == "snapshots" else root
    require(
        Path(os.path.normpath(root / relative)).is_relative_to(root) and path.resolve().is_relative_to(allowed),
        f"The metadata of {folder} names the path '{relative}', which leads or links outside that folder.",
    )
    return path


def array_blocks(array: Any, start: int, stop: int, path: Path) -> Iterator[np.ndarray]:
    """Rows of an HDF5 or Zarr array."""
    rows = max(1, BLOCK_BYTES // max(1, array.dtype.itemsize * int(np.prod(array.shape[1:]))))
    with damage_to(path):
        for first in range(start, stop, rows):
            yield array[first : min(first + rows, stop)]


def files_within(path: Path, suffixes: Sequence[str]) -> list[Path]:
    """The file itself or those under the folder, but no hidden ones. "take2" comes before "take10"."""
    found = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file() and _is_shown(file, path)]
    wanted = [file for file in found if file.suffix.lower() in suffixes]
    return sorted(wanted, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))


def row_shape(array: Any) -> tuple[int, ...]:
    """A plane of bytes is a grey frame."""
    shape = tuple(array.shape[1:])
    return (*shape, 1) if len(shape) == 2 and array.dtype == np.uint8 and min(shape) >= 16 else shape


def _is_shown(file: Path, folder: Path) -> bool:
    return not any(part.startswith(".") for part in file.relative_to(folder).parts)
