"""Diffusion Policy's replay buffers: `data/<column>` and `meta/episode_ends`, in a Zarr folder or zip."""

import functools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.readers.source import Request, Source, array_blocks, reading
from plannable.runtime.errors import naming, require

ENDS = "meta/episode_ends"


def recognises(path: Path) -> bool:
    return (path / ENDS).is_dir() or _zip_prefix(path) is not None


def open_source(request: Request) -> Source:
    import zarr

    with reading(path := request.path):
        store = path if path.is_dir() else zarr.storage.ZipStore(path, mode="r")
        root: Any = zarr.open_group(store, path=_zip_prefix(path) or None, mode="r")
        ends, arrays = root[ENDS][:], dict(sorted(root["data"].arrays()))
    edges = np.concatenate([[0], ends])
    require(len(ends) and (np.diff(edges) > 0).all(), f"{path}: {ENDS} is empty or does not increase.")
    for name, array in arrays.items():
        require(
            array.shape[0] == edges[-1],
            f"{path}: data/{name} has {array.shape[0]} rows, but {ENDS} counts {edges[-1]}.",
        )

    @functools.cache
    def missing_chunks(name: str) -> int:
        """Zarr fills in a missing chunk without a word, and Diffusion Policy writes every chunk."""
        array = arrays[name]
        return array.nchunks - array.nchunks_initialized if array.metadata.zarr_format == 2 else 0

    def read(episode: int, name: str) -> Iterator[np.ndarray]:
        with naming(f"data/{name}"):
            missing = missing_chunks(name)
            require(not missing, f"it lacks {missing} of its {arrays[name].nchunks} chunk files. Download it again.")
            yield from array_blocks(arrays[name], edges[episode], edges[episode + 1], path)

    shapes = {name: tuple(array.shape[1:]) for name, array in arrays.items()}
    return Source("Diffusion Policy Zarr", shapes, np.diff(edges).tolist(), read, lambda episode: path)


def _zip_prefix(path: Path) -> str | None:
    """The folder within a zip that holds the store, since people often zip the folder itself."""
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return None
    with reading(path), zipfile.ZipFile(path) as archive:
        return next((name.split(ENDS)[0] for name in archive.namelist() if f"{ENDS}/" in name), None)
