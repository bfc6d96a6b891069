"""Diffusion Policy's replay buffers: `data/<column>` and `meta/episode_ends`, in a Zarr folder or zip."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.readers.source import Source
from plannable.runtime.errors import PlannableError, require

ENDS = "meta/episode_ends"


def recognises(path: Path) -> bool:
    return (path / ENDS).is_dir() or _zip_prefix(path) is not None


def open_source(path: Path) -> Source:
    import zarr

    try:
        store = path if path.is_dir() else zarr.storage.ZipStore(path, mode="r")
        root: Any = zarr.open_group(store, path=_zip_prefix(path) or None, mode="r")
        ends, arrays = root[ENDS][:], dict(sorted(root["data"].arrays()))
    except (KeyError, ValueError, RuntimeError) as error:
        raise PlannableError(f"{path} is not a whole Zarr store ({error!r}). Download it again.") from None
    edges = np.concatenate([[0], ends])
    require(len(ends) and (np.diff(edges) > 0).all(), f"{path}: {ENDS} is empty or does not increase.")
    for name, array in arrays.items():
        require(
            array.shape[0] == edges[-1],
            f"{path}: data/{name} has {array.shape[0]} rows, but {ENDS} counts {edges[-1]}.",
        )

    def read(episode: int, name: str) -> np.ndarray:
        array = arrays[name]
        # Zarr fills in a missing chunk without a word, and Diffusion Policy writes every chunk.
        if name not in whole:
            missing = array.nchunks - array.nchunks_initialized
            require(
                not missing or array.metadata.zarr_format > 2,
                f"{path}: data/{name} lacks {missing} of its {array.nchunks} chunk files. Download it again.",
            )
            whole.add(name)
        try:
            return array[edges[episode] : edges[episode + 1]]
        except (RuntimeError, ValueError, zipfile.BadZipFile) as error:
            raise PlannableError(
                f"{path}: data/{name} is damaged in episode {episode} ({error}). Download it again."
            ) from None

    whole: set[str] = set()
    shapes = {name: tuple(array.shape[1:]) for name, array in arrays.items()}
    return Source("Diffusion Policy Zarr", shapes, np.diff(edges).tolist(), read)


def _zip_prefix(path: Path) -> str | None:
    """The folder within a zip that holds the store, since people often zip the folder itself."""
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return None
    with zipfile.ZipFile(path) as archive:
        return next((name.split(ENDS)[0] for name in archive.namelist() if f"{ENDS}/" in name), None)
