"""Recognise a foreign dataset, and stream it into the store."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.episode import PIXELS, Episode, is_image
from plannable.data.images import shrink_to_store
from plannable.data.readers import diffusion_policy
from plannable.data.readers.source import ColumnChoice, Source
from plannable.data.store import MANIFEST, Dataset, write_dataset
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.files import StrPath
from plannable.runtime.progress import Progress, silent

READERS = (diffusion_policy,)


def open_source(path: StrPath) -> Source:
    path = Path(path)
    require(path.exists(), f"{path} does not exist. Check the path.")
    for reader in READERS:
        if reader.recognises(path):
            return reader.open_source(path)
    raise PlannableError(
        f"{path} is in no format that plannable reads. It reads Diffusion Policy Zarr (a folder or zip with "
        "meta/episode_ends) and LeWM checkpoints (a folder with config.json and weights.pt)."
    )


def describe_source(path: StrPath) -> dict[str, Any]:
    source = open_source(path)
    return {
        "kind": "source",
        "format": source.format,
        "episodes": len(source.lengths),
        "frames": sum(source.lengths),
        "columns": {name: list(shape) for name, shape in source.shapes.items()},
        "default_choice": asdict(ColumnChoice().resolve(source)),
    }


def import_dataset(
    path: StrPath,
    out: StrPath,
    columns: ColumnChoice | None = None,
    *,
    episodes: range | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Import the `episodes` (by default all) of a foreign dataset. Action values stay as they are."""
    source = open_source(path)
    choice = (columns or ColumnChoice()).resolve(source)
    count = len(source.lengths)
    chosen = range(count) if episodes is None else episodes
    require(
        chosen and chosen[0] >= 0 and chosen[-1] < count,
        f"--episodes {chosen.start} {chosen.stop} does not fit the {count} episodes of {path}.",
    )

    def stream() -> Iterator[Episode]:
        for done, index in enumerate(chosen, 1):
            yield _episode(source, choice, index)
            progress("import", done / len(chosen), f"{done} episodes")

    used = {*choice.observe, choice.action, choice.state}
    origin = {
        "format": source.format,
        "episodes": [chosen.start, chosen.stop],
        "columns": asdict(choice),
        "unused_columns": [name for name in source.shapes if name not in used],
    }
    return write_dataset(stream(), out, origin=origin, overwrite=overwrite)


def logged_motion(path: StrPath) -> list[Episode]:
    """The states and actions of a dataset or a foreign source, without reading any frame of the latter."""
    if (Path(path) / MANIFEST).exists():
        episodes = list(Dataset(path))
    else:
        source = open_source(path)
        choice = ColumnChoice().resolve(source)
        choice = replace(choice, observe=(choice.state,) if choice.state else ())
        episodes = [_episode(source, choice, index) for index in range(len(source.lengths))]
    require(episodes[0].state is not None, f"{path} logs no state, so an environment cannot be set to its frames.")
    return episodes


def _episode(source: Source, choice: ColumnChoice, index: int) -> Episode:
    cameras = [name for name in choice.observe if is_image(source.shapes[name])]
    observations = {}
    for name in choice.observe:
        values = source.read(index, name)
        if name in cameras:
            values = shrink_to_store(_as_rgb_bytes(values, f"'{name}' in episode {index}"))
        observations[PIXELS if cameras == [name] else name] = values
    actions = None
    if choice.action:
        actions = source.read(index, choice.action).reshape(source.lengths[index], -1)
        if choice.relative_to:
            anchor = source.read(index, choice.relative_to).reshape(len(actions), -1)
            actions = actions - anchor[:, : actions.shape[1]]
        actions = actions[:-1]  # no frame shows what the last action did
    return Episode(observations, actions, source.read(index, choice.state) if choice.state else None)


def _as_rgb_bytes(images: np.ndarray, where: str) -> np.ndarray:
    """Accept floats in 0–255 or 0–1, channels first or last, and grey or RGBA frames."""
    if images.shape[-1] not in (1, 3, 4):
        require(images.shape[1] in (1, 3, 4), f"{where} has the shape {images.shape}, which is not an image's.")
        images = images.transpose(0, 2, 3, 1)
    if images.dtype != np.uint8:
        low, high = images.min(), images.max()
        require(
            low >= 0 and high <= 255,
            f"{where} has values from {low} to {high}, but images lie in 0–255 or 0–1. "
            "Choose other columns with --observe.",
        )
        images = np.rint(images * 255 if high <= 1 else images).astype(np.uint8)
    return images.repeat(3, -1) if images.shape[-1] == 1 else images[..., :3]
