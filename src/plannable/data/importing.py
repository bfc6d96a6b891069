"""Stream a foreign dataset into the store."""

import functools
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from plannable.data.alignment import check_alignment
from plannable.data.choice import ColumnChoice, Selection
from plannable.data.clock import Rows, Timeline, at_one_rate, timeline
from plannable.data.episode import Episode, rows_to_text, text_to_rows
from plannable.data.images import as_rgb_bytes, shrink
from plannable.data.readers.clocks import Clocks, find_clocks
from plannable.data.readers.opening import open_source
from plannable.data.readers.source import FRAMES_PER_BLOCK, Source
from plannable.data.schema import Declared, differ
from plannable.data.store import MANIFEST, Dataset
from plannable.data.writing import Blocks, DatasetWriter, check_finite
from plannable.runtime.errors import PlannableError, naming, require
from plannable.runtime.files import DATASET, StrPath, new_folder
from plannable.runtime.progress import Progress, silent

Piece = tuple[dict[str, Blocks], Episode]  # the observations, and all else


def describe_source(path: StrPath, episode_column: str | None = None) -> dict[str, Any]:
    with open_source(path, episode_column) as source:
        known = [frames for frames in source.lengths if frames is not None]
        clocks = find_clocks(source, range(len(source.lengths)), None, ())
        columns = {
            name: list(x.shape) if x.shape or x.kind == "numbers" else x.kind for name, x in source.features.items()
        }
        return {
            "kind": "source",
            "format": source.format,
            "episodes": len(source.lengths),
            "frames": sum(known) if known else None,
            "columns": columns,
            "default_choice": ColumnChoice().resolve(source, clocks.columns).describe(source)["columns"],
            **source.notes,
        }


def import_dataset(
    path: StrPath,
    out: StrPath,
    columns: ColumnChoice | None = None,
    declared: Declared | None = None,
    *,
    episodes: range | None = None,
    skip_damaged: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Dataset:
    """Import the `episodes` (by default all) of a foreign dataset. Action values stay as they are."""
    columns, declared, out = columns or ColumnChoice(), declared or Declared(), Path(out)
    with (
        new_folder(out, DATASET, overwrite, [path]) as folder,
        open_source(path, columns.episode_column, out.resolve().parent, columns.fill_missing_chunks) as source,
    ):
        chosen = checked_range(episodes, len(source.lengths), path)
        selection, lines, rate = _planned(source, columns, chosen, declared.rate)
        space = None if columns.action or columns.relative_to or columns.discrete else source.action_space
        is_discrete = columns.discrete or (
            not space and any(source.features[x].kind == "choices" for x in selection.action)
        )
        writer, skipped, counts = DatasetWriter(folder, space, is_discrete), [], Counter[str]()
        for done, index in enumerate(chosen, 1):
            try:
                with naming(f"Episode {index} of {source.place(index)}"):
                    for piece in _pieces(source, selection, index, lines[index], columns, counts):
                        writer.add(*piece)
            except PlannableError as fault:
                require(skip_damaged, f"{fault} To import only the intact episodes, pass --skip-damaged.")
                skipped.append(str(fault))
            progress("import", done / len(chosen), f"{done} episodes")
        require(len(skipped) < len(chosen), f"No episode is intact. {skipped[:1] and skipped[0]}")
        require(
            counts["stored"], f"No episode of {path} has two frames in a row. If its clock misleads, pass --clock none."
        )
        origin = {
            "format": source.format,
            "episodes": [chosen.start, chosen.stop],
            **selection.describe(source),
            **source.notes,
            "skipped": skipped,
            "unreadable": {name: counts[f"unreadable {name}"] for name in (*selection.reward, *selection.task)},
            "shifted_by": columns.shift_actions,
            "timing": {name: int(counts[name]) for name in ("sorted", "gaps", "resampled", "single_frames")},
        }
        if declared.target_of not in (None, *selection.observations):  # so it may be the source's own name
            groups = {key: name for name, keys in selection.observations.items() for key in keys[:1]}
            declared = replace(declared, target_of=groups.get(declared.target_of or "", declared.target_of))
        schema = selection.schema(source, rate)
        writer.finish(lambda stored: origin | {"alignment": asdict(check_alignment(stored))}, schema, declared)
    return Dataset(out)


def checked_range(episodes: range | None, count: int, path: StrPath) -> range:
    """The default is all of them."""
    require(count, f"{path} holds no episodes.")
    chosen = range(count) if episodes is None else episodes
    require(
        chosen and chosen[0] >= 0 and chosen[-1] < count,
        f"--episodes {chosen.start} {chosen.stop} does not fit the {count} episodes of {path}.",
    )
    return chosen


def logged_motion(path: StrPath, episodes: range | None = None) -> list[Episode]:
    """Give the states and actions of a dataset or a foreign source, without reading any frame of the latter."""
    if (Path(path) / MANIFEST).exists():
        dataset = Dataset(path)
        logged = [dataset[index] for index in checked_range(episodes, len(dataset), path)]
    else:
        with open_source(path) as source:
            chosen = checked_range(episodes, len(source.lengths), path)
            selection, lines, _ = _planned(source, ColumnChoice(), chosen, None, reads_frames=False)
            logged = [
                replace(rest, observations={} if rest.state is None else {"state": rest.state})
                for index in chosen
                for _, rest in _pieces(source, selection, index, lines[index], ColumnChoice(), Counter())
            ]
    logs_state = all(episode.state is not None for episode in logged)
    require(logs_state, f"{path} logs no state, so an environment cannot be set to its frames.")
    return logged


def _planned(
    source: Source, columns: ColumnChoice, episodes: Sequence[int], rate: float | None, reads_frames: bool = True
) -> tuple[Selection, dict[int, Timeline | PlannableError], float | None]:
    """Say which columns to read, which rows of each episode in which order, and at what rate those come."""
    source.prepare(episodes, columns.resolve(source, source.clocks).observed if reads_frames else ())
    unclocked = columns.resolve(source)
    taken = [*columns.named(source), *unclocked.action, *unclocked.state]
    clocks: Clocks = find_clocks(source, episodes, columns.clock, taken)
    selection = columns.resolve(source, clocks.columns)
    lines, faults = {}, {}
    for index in episodes:
        try:
            lines[index] = timeline(*clocks.read(source, index))
        except PlannableError as fault:
            faults[index] = fault
    common, measured = at_one_rate(lines, clocks.unit, not selection.action, rate if source.format == "Video" else None)
    if measured and source.rate and not 0.2 < measured / source.rate < 5:  # so its clock is not in seconds
        measured = None
    found = measured if differ(measured, source.rate) else source.rate or measured
    return selection if reads_frames else replace(selection, observations={}), common | faults, found


def _pieces(
    source: Source,
    selection: Selection,
    index: int,
    line: Timeline | PlannableError,
    columns: ColumnChoice,
    counts: Counter[str],
) -> Iterator[Piece]:
    """Give an episode's unbroken runs. Wide columns stay streams, and the others are read whole, once."""
    if isinstance(line, PlannableError):
        raise line
    order = line.order
    if (frames := source.lengths[index]) is not None and frames < 2:
        counts["single_frames"] += 1
        return

    @functools.cache
    def whole(name: str) -> np.ndarray | None:
        if (blocks := source.read(index, name)) is None:
            return None
        rows = [block.reshape(len(block), -1) for block in blocks if len(block)]
        require(rows, f"it has no rows of '{name}'.")
        values = np.concatenate(rows) if len(rows) > 1 else rows[0]
        require(order is None or len(order) == len(values), f"'{name}' and its clock have different numbers of rows.")
        return values if order is None else values[order]

    def joined(names: tuple[str, ...], rows: Rows) -> np.ndarray | None:
        parts = [part[rows] for part in map(whole, names) if part is not None]
        lengths = sorted({len(part) for part in parts})
        require(len(lengths) <= 1, f"the columns {list(names)} have different numbers of rows: {lengths}.")
        if not parts:
            return None
        values = np.concatenate(parts, 1)
        if len(names) > 1 and not np.isfinite(values[:-1]).all():  # the writer would not know which column it was
            for name, part in zip(names, parts, strict=False):
                check_finite(name, part[:-1])
        return values

    def label(names: tuple[str, ...], rows: Rows) -> np.ndarray | None:
        """A column that nobody asked for does not stop an import. Its faults are counted."""
        try:
            values = whole(names[0]) if names else None
            values = None if values is None else values[rows, 0]
            if values is not None and names == selection.task:
                values = rows_to_text(text_to_rows(values[-1:], names[0]))
            elif values is not None and values.dtype.kind == "f":
                check_finite(names[0], (values[1:] if np.isnan(values[0]) else values[:-1])[:, None])
        except PlannableError:
            if columns.reward and names == selection.reward:
                raise
            counts[f"unreadable {names[0]}"] += 1
            return None
        return values

    streams = {}
    for group, (name, *_) in selection.observations.items():
        feature = source.features[name]
        if (feature.kind == "camera" or np.prod(feature.shape) > 1024) and (blocks := source.read(index, name)):
            streams[group] = _Stream(blocks if order is None or feature.is_filmed else _sorted(blocks, order))
    shift = columns.shift_actions
    counts.update(sorted=order is not None, gaps=len(line.runs) - 1, resampled=not isinstance(line.runs[0], slice))
    for run in line.runs:
        actions, anchor = joined(selection.action, run), joined(selection.relative_to, run)
        require(not shift or actions is not None, "it has no actions for --shift-actions to move.")
        kept, frames = run, len(actions) if actions is not None else _length(run, line)
        if frames is not None and frames - abs(shift) < 2:
            counts["single_frames"] += 1
            continue
        if actions is not None and isinstance(run, slice):
            # A shift leaves frames at one end with no action, and no frame shows what the last action did.
            kept = slice(run.start + max(-shift, 0), run.start + len(actions) - shift if shift > 0 else run.stop)
            require(anchor is None or len(anchor) == len(actions), "its actions and --relative-to differ in length.")
            actions = actions[max(shift, 0) :][: len(actions) - abs(shift) - 1]
            if anchor is not None:
                actions = actions - anchor[max(-shift, 0) :][: len(actions), : actions.shape[1]].astype(np.float64)
        observations: dict[str, Blocks] = {}
        for group, names in selection.observations.items():
            if group in streams and source.features[names[0]].kind == "camera":
                pictures = map(
                    functools.partial(as_rgb_bytes, name=names[0], channels=columns.channels), streams[group].take(kept)
                )
                observations[group] = pictures if source.exported else map(shrink, pictures)
            elif group in streams:
                observations[group] = (block.reshape(len(block), -1) for block in streams[group].take(kept))
            elif source.features[names[0]].kind != "camera" and (values := joined(names, kept)) is not None:
                observations[group] = [values]
        acted = run
        if shift and isinstance(run, slice):
            acted = slice(run.start + max(shift, 0), run.start + (frames or 0) + min(shift, 0))
        rewards, flags = (label(x, acted) for x in (selection.reward, selection.terminated))
        has_terminated = None if flags is None else bool((flags[-2:] > 0).any())
        if rewards is not None:
            is_final = flags is not None and flags[-1] > 0 >= flags[-2]
            rewards = _by_action(rewards, is_final) if isinstance(run, slice) else None
        is_cut = run is not line.runs[-1]  # so that its end achieves nothing
        texts = None if is_cut else label(selection.task, run)
        has_terminated = False if is_cut and has_terminated is None and rewards is not None else has_terminated
        task = None if texts is None else str(texts[0])
        yield observations, Episode({}, actions, joined(selection.state, kept), rewards, task, has_terminated)
        counts["stored"] += 1
    for stream in streams.values():
        stream.finish()


def _by_action(rows: np.ndarray, is_final: bool) -> np.ndarray:
    """A row's reward is that of its action, unless the first row has none, and each came with the frame after."""
    rewards = rows.astype(np.float64)
    if np.isnan(rewards[0]):
        return rewards[1:]
    kept, last = rewards[:-1].copy(), rewards[-1]  # The last action has no frame after it, but its prize must stay.
    if np.isfinite(last) and len(kept) > 1 and not np.ptp(kept) and last > kept[0]:
        kept[-1] = last
    elif np.isfinite(last) and is_final and not kept.min() <= last <= kept.max():
        kept[-1] += last
    return kept


def _length(run: Rows, line: Timeline) -> int | None:
    if not isinstance(run, slice):
        return len(run)
    stop = run.stop or line.rows
    return None if stop is None else stop - run.start


class _Stream:
    """The blocks of one column, from which one run after another takes its rows."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._block, self._first = iter(blocks), np.empty(0), 0

    def take(self, rows: Rows) -> Iterator[np.ndarray]:
        stop = rows.stop if isinstance(rows, slice) else rows[-1] + 1
        while True:
            first, end = self._first, self._first + len(self._block)
            if isinstance(rows, slice):
                found = self._block[max(rows.start - first, 0) : None if stop is None else max(stop - first, 0)]
            else:
                found = self._block[rows[(rows >= first) & (rows < end)] - first]
            if len(found):
                yield found
            if (stop is not None and stop <= end) or (block := next(self._blocks, None)) is None:
                return
            self._block, self._first = block, end

    def finish(self) -> None:
        """A reader may find only at the end that its file was damaged."""
        for _ in self._blocks:
            pass


def _sorted(blocks: Blocks, order: np.ndarray) -> Iterator[np.ndarray]:
    """Sort by way of a temporary file, since the frames of an episode need not fit in memory."""
    with tempfile.TemporaryFile() as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block).data)
        file.flush()
        rows = np.memmap(file, block.dtype, "r").reshape(-1, *block.shape[1:])
        require(len(rows) == len(order), f"it has {len(rows)} frames, but {len(order)} ticks of its clock.")
        for first in range(0, len(order), FRAMES_PER_BLOCK):
            yield np.asarray(rows[order[first : first + FRAMES_PER_BLOCK]])
