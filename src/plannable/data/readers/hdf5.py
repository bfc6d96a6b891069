"""stable-worldmodel's HDF5: a flat dataset per column, with `ep_len` and `ep_offset`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.episode import ActionSpace
from plannable.data.readers.source import Feature, Request, Source, array_blocks, reading
from plannable.data.schema import Schema
from plannable.runtime.errors import require

LENGTHS, OFFSETS = "ep_len", "ep_offset"
NOTES = "plannable"  # an attribute that `export` adds, with what the format has no place for
CHUNK_CACHE = 64 << 20  # older files pack 100 frames into a chunk, which should be unpacked once


def recognises(path: Path) -> bool:
    return path.suffix.lower() in (".h5", ".hdf5") and path.is_file()


def open_file(path: Path) -> Any:
    """Open an HDF5 file, unless it draws on other files."""
    import h5py
    import hdf5plugin  # noqa: F401  (registers Blosc)

    file = h5py.File(path, "r", rdcc_nbytes=CHUNK_CACHE)

    def leads_outside(name: str, link: Any) -> str | None:
        item = file[name] if isinstance(link, h5py.HardLink) else None
        stored_elsewhere = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        return name if isinstance(link, h5py.ExternalLink) or stored_elsewhere else None

    outside = file.visititems_links(leads_outside)
    require(outside is None, f"{path}: '{outside}' is stored in another file, which plannable does not follow.")
    return file


def open_source(request: Request) -> Source:
    with reading(path := request.path):
        file = request.resources.enter_context(open_file(path))
        require(
            LENGTHS in file and OFFSETS in file,
            f"{path} has no {LENGTHS} and {OFFSETS}, so it is not stable-worldmodel's HDF5. It holds {list(file)[:8]}.",
        )
        lengths, offsets = file[LENGTHS][:].tolist(), file[OFFSETS][:].tolist()
        names: list[str] = []
        file.visit(names.append)
        arrays = {
            name: x
            for name, x in zip(names, map(file.get, names), strict=True)
            if name not in (LENGTHS, OFFSETS) and getattr(x, "shape", None)
        }
        notes = json.loads(file.attrs.get(NOTES, "{}"))
        missing = {name: set(episodes) for name, episodes in notes.get("missing", {}).items()}
        space = ActionSpace.from_json(notes["action_space"]) if notes.get("action_space") else None
    require(len(lengths) == len(offsets), f"{path} has {len(lengths)} {LENGTHS} but {len(offsets)} {OFFSETS}.")

    def read(episode: int, name: str) -> Iterator[np.ndarray] | None:
        if episode in missing.get(name, ()):
            return None
        start, stop, array = offsets[episode], offsets[episode] + lengths[episode], arrays[name]
        require(0 <= start <= stop <= len(array), f"'{name}' has {len(array)} rows, but the episode ends at {stop}.")
        return array_blocks(array, start, stop, path)

    features = {name: Feature.of(name, array.shape[1:], array.dtype) for name, array in arrays.items()}
    sensors, states = notes.get("observed", ()), ("state",) if notes else ("state", "proprio")
    source = Source("stable-worldmodel HDF5", features, lengths, read, lambda episode: path, sensors, states, space)
    if "schema" not in notes:
        return replace(source, may_have_clocks=not notes)
    exported = Schema.from_json(notes["schema"]), dict(zip(notes["modalities"], sensors, strict=True))
    return replace(source, notes=notes["origin"], rate=exported[0].rate, may_have_clocks=False, exported=exported)
