"""Stream a foreign dataset into the store."""

import functools
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.alignment import check_alignment
from plannable.data.choice import ColumnChoice, Selection
from plannable.data.episode import Episode
from plannable.data.images import as_rgb_bytes, shrink
from plannable.data.modalities import is_image
from plannable.data.readers.opening import open_source
from plannable.data.readers.source import TEXT, Source
from plannable.data.store import MANIFEST, Dataset
from plannable.data.writing import Blocks, DatasetWriter, check_finite
from plannable.runtime.errors import PlannableError, naming, require
from plannable.runtime.files import StrPath, new_folder
from plannable.runtime.progress import Progress, silent


def describe_source(path: StrPath, episode_column: str | None = None) -> dict[str, Any]:
    with open_source(path, episode_column, metadata_only=True) as source:
        known = [frames for frames in source.lengths if frames is not None]
        return {
            "kind": "source",
            "format": source.format,
            "episodes": len(source.lengths),
            "frames": sum(known) if known else None,
            "columns": {name: "text" if shape == TEXT else list(shape) for name, shape in source.shapes.items()},
            "default_choice": ColumnChoice().resolve(source).describe(source)["columns"],
            **source.notes,
        }


def import_dataset(
    path: StrPath,
    out: StrPath,
    columns: ColumnChoice | None = None,
    *,
    episodes: range | None = None,
    skip_damaged: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Import the `episodes` (by default all) of a foreign dataset. Action values stay as they are."""
    columns = columns or ColumnChoice()
    with (
        new_folder(Path(out), MANIFEST, overwrite) as folder,
        open_source(path, columns.episode_column, folder) as source,
    ):
        selection = columns.resolve(source)
        chosen = checked_range(episodes, len(source.lengths), path)
        declared = None if columns.action or columns.relative_to or columns.discrete else source.action_space
        writer, skipped = DatasetWriter(folder, declared, columns.discrete), []
        for done, index in enumerate(chosen, 1):
            try:
                with naming(f"Episode {index} of {source.place(index)}"):
                    writer.add(*_read(source, selection, index, columns.shift_actions))
            except PlannableError as fault:
                require(skip_damaged, f"{fault} To import only the intact episodes, pass --skip-damaged.")
                skipped.append(str(fault))
            progress("import", done / len(chosen), f"{done} episodes")
        require(len(skipped) < len(chosen), f"No episode is intact. {skipped[:1] and skipped[0]}")
        origin: dict[str, Any] = {
            "format": source.format,
            "episodes": [chosen.start, chosen.stop],
            **selection.describe(source),
            **source.notes,
            "skipped": skipped,
            "shifted_by": columns.shift_actions,
        }
        writer.finish(origin)  # so that the check can read it
        writer.finish(origin | {"alignment": asdict(check_alignment(Dataset(folder)))})
    return Dataset(out)


def checked_range(episodes: range | None, count: int, path: StrPath) -> range:
    """By default all."""
    require(count, f"{path} holds no episodes.")
    chosen = range(count) if episodes is None else episodes
    require(
        chosen and chosen[0] >= 0 and chosen[-1] < count,
        f"--episodes {chosen.start} {chosen.stop} does not fit the {count} episodes of {path}.",
    )
    return chosen


def logged_motion(path: StrPath) -> list[Episode]:
    """The states and actions of a dataset or a foreign source, without reading any frame of the latter."""
    if (Path(path) / MANIFEST).exists():
        episodes = list(Dataset(path))
    else:
        with open_source(path) as source:
            selection, episodes = replace(ColumnChoice().resolve(source), observations={}), []
            for index in range(len(source.lengths)):
                _, actions, state = _read(source, selection, index, 0)
                episodes.append(Episode({} if state is None else {"state": state}, actions, state))
    logs_state = all(episode.state is not None for episode in episodes)
    require(logs_state, f"{path} logs no state, so an environment cannot be set to its frames.")
    return episodes


def _read(
    source: Source, selection: Selection, index: int, shift: int
) -> tuple[dict[str, Blocks], np.ndarray | None, np.ndarray | None]:
    """Wide columns stay streams. The others are read whole, and once, whatever they are used for."""

    @functools.cache
    def whole(name: str) -> np.ndarray | None:
        if (blocks := source.read(index, name)) is None:
            return None
        rows = [block.reshape(len(block), -1) for block in blocks if len(block)]
        require(rows, f"it has no rows of '{name}'.")
        return np.concatenate(rows)

    def joined(names: tuple[str, ...]) -> np.ndarray | None:
        parts = [part for part in map(whole, names) if part is not None]
        counts = sorted({len(part) for part in parts})
        require(len(counts) <= 1, f"the columns {list(names)} have different numbers of rows: {counts}.")
        if not parts:
            return None
        values = np.concatenate(parts, 1)
        if len(names) > 1 and not np.isfinite(values[:-1]).all():  # the writer would not know which column it was
            for name, part in zip(names, parts, strict=False):
                check_finite(name, part[:-1])
        return values

    actions, state, anchor = map(joined, (selection.action, selection.state, selection.relative_to))
    require(not shift or actions is not None, "it has no actions for --shift-actions to move.")
    # A shift leaves frames at one end with no action, and no frame shows what the last action did.
    kept = slice(max(-shift, 0), None if actions is None or shift <= 0 else max(len(actions) - shift, 0))
    if actions is not None:
        rows = len(actions)
        actions = actions[max(shift, 0) :][: len(range(rows)[kept]) - 1]
        if anchor is not None:
            require(len(anchor) == rows, f"it has {rows} actions, but {len(anchor)} rows to make them relative to.")
            actions = actions - anchor[kept][:-1, : actions.shape[1]]
    observations: dict[str, Blocks] = {}
    for group, names in selection.observations.items():
        shape = source.shapes[names[0]]
        if is_image(shape) or np.prod(shape) > 1024:
            blocks = source.read(index, names[0])
        else:
            blocks = None if (values := joined(names)) is None else [values]
        if blocks is not None:
            observations[group] = _stored(blocks, names[0], is_image(shape), kept)
    return observations, actions, None if state is None else state[kept]


def _stored(blocks: Blocks, name: str, camera: bool, kept: slice) -> Iterator[np.ndarray]:
    first = 0
    for block in blocks:
        rows = block[max(kept.start - first, 0) : None if kept.stop is None else max(kept.stop - first, 0)]
        first += len(block)
        if len(rows):
            yield shrink(as_rgb_bytes(rows, name)) if camera else rows
