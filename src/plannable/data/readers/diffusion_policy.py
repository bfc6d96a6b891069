"""Diffusion Policy's replay buffers: `data/<column>` and `meta/episode_ends`, in a Zarr folder or zip.

A real robot's buffer has its cameras beside it, as `videos/EPISODE/CAMERA.mp4`.
"""

import functools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.readers import decoding
from plannable.data.readers.source import Feature, Request, Source, array_blocks, reading
from plannable.runtime.errors import naming, optional_import, require

ENDS, TIME = "meta/episode_ends", "timestamp"
STATES = ("state", "states", "robot_eef_pose")


def recognises(path: Path) -> bool:
    return (path / ENDS).is_dir() or _zip_prefix(path) is not None


def open_source(request: Request) -> Source:
    import zarr

    with reading(path := request.path):
        store: Any = path if path.is_dir() else zarr.storage.ZipStore(path, mode="r")
        if _names_image_codecs(path):
            optional_import("imagecodecs.numcodecs", "codecs").register_codecs(verbose=False)
        root: Any = zarr.open_group(store, path=_zip_prefix(path) or None, mode="r")
        request.resources.callback(root.store.close)
        ends, arrays = root[ENDS][:], dict(sorted(root["data"].arrays()))
    edges = np.concatenate([[0], ends])
    require(len(ends) and (np.diff(edges) >= 0).all(), f"{path}: {ENDS} is empty or does not increase.")
    for name, array in arrays.items():
        require(
            array.shape[0] == edges[-1],
            f"{path}: data/{name} has {array.shape[0]} rows, but {ENDS} counts {edges[-1]}.",
        )
    videos = path.resolve().with_name("videos")
    cameras = {f"camera_{file.stem}": file.name for file in sorted(videos.glob("[0-9]*/*.mp4"))}
    cameras = {name: file for name, file in cameras.items() if name not in arrays}
    features = {name: Feature.of(name, array.shape[1:], array.dtype) for name, array in arrays.items()}
    features |= {name: Feature("camera", is_filmed=True) for name in cameras}

    @functools.cache
    def absent_chunks(name: str) -> int:
        return 0 if request.fill_missing_chunks else arrays[name].nchunks - arrays[name].nchunks_initialized

    def read(episode: int, name: str) -> Iterator[np.ndarray]:
        start, stop = edges[episode : episode + 2]
        if name in cameras:
            times = np.sort(arrays[TIME][start:stop].ravel()) if TIME in arrays else None
            yield from _filmed(videos / str(episode) / cameras[name], stop - start, times)
            return
        with naming(f"data/{name}"):
            blocks = array_blocks(arrays[name], start, stop, path)
            if absent := absent_chunks(name):
                blocks = _without_holes(blocks, arrays[name], start, absent, features[name].kind == "camera")
            yield from blocks

    sensors = [name for name in arrays if cameras and name == STATES[-1]]
    lengths = np.diff(edges).tolist()
    return Source("Diffusion Policy Zarr", features, lengths, read, lambda _: path, sensors, STATES, senses_state=True)


def _filmed(video: Path, rows: int, times: np.ndarray | None) -> Iterator[np.ndarray]:
    """A camera starts with its episode, and films at a rate of its own."""
    shown = decoding.frame_times(video)
    if len(shown) != rows:
        require(times is not None, f"{video} has {len(shown)} frames for {rows} rows, and no {TIME} pairs them.")
        assert times is not None
        times = times - times[0] + shown[0]
        period = times[-1] / max(rows - 1, 1)
        require(
            times[-1] <= shown[-1] + period, f"{video} ends at {shown[-1]:.2f} s, before its rows' {times[-1]:.2f} s."
        )
        shown = shown[decoding.nearest(shown, times)]
    return decoding.frames_at(video, shown, decoding.frame_size(video))


def _without_holes(
    blocks: Iterator[np.ndarray], array: Any, start: int, absent: int, is_camera: bool
) -> Iterator[np.ndarray]:
    """Zarr omits a chunk that holds only zeros, and reads a chunk that was lost as zeros too.

    So blank chunks are believed where the data runs into them no more abruptly than it otherwise moves.
    """
    blank, moves, last = [], [], None
    for block in blocks:
        rows = block.reshape(len(block), -1)
        blank.append((rows == (array.fill_value or 0)).all(1))
        rows = rows[:, :: rows.shape[1] // 4096 + 1].astype(np.float32)
        moves.append(np.abs(np.diff(rows, axis=0, prepend=rows[:1] if last is None else last)).mean(1))
        last = rows[-1:]
        yield block
    if last is None:
        return
    chunks = (start + np.arange(sum(map(len, blank)))) // array.chunks[0] - start // array.chunks[0]
    in_hole = (np.bincount(chunks, ~np.concatenate(blank)) == 0)[chunks]
    is_edge, steps = np.diff(in_hole), np.concatenate(moves)[1:]
    is_abrupt = steps[is_edge].max(initial=0) > 2 * steps[~is_edge].max(initial=0) > 0
    require(
        not is_abrupt and not (is_camera and (in_hole.all() or array.chunks[1:3] != array.shape[1:3])),
        f"it lacks {absent} of its {array.nchunks} chunk files, where the data around them is far from zero. Download "
        "it again, or if those rows really are zero, pass --fill-missing-chunks.",
    )


def _names_image_codecs(path: Path) -> bool:
    if path.is_dir():
        return any(b"imagecodecs_" in file.read_bytes() for file in path.glob("data/*/.zarray"))
    with zipfile.ZipFile(path) as archive:
        return any(b"imagecodecs_" in archive.read(name) for name in archive.namelist() if name.endswith(".zarray"))


def _zip_prefix(path: Path) -> str | None:
    """Give the folder within a zip that holds the store, since people often zip the folder itself."""
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return None
    with reading(path), zipfile.ZipFile(path) as archive:
        return next((name.split(ENDS)[0] for name in archive.namelist() if f"{ENDS}/" in name), None)
