"""Write a dataset, a block of rows at a time, so that no episode has to fit in memory."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from plannable.data.episode import TEXT_BYTES, ActionSpace, Episode, is_image, is_text, narrowed, text_to_rows
from plannable.data.inference import infer_schema
from plannable.data.schema import ActionDimension, Declared, Field, Schema
from plannable.data.store import ACTIONS, MANIFEST, OBSERVED, REWARDS, STATE, VERSION, Dataset, column_file
from plannable.runtime.errors import PlannableError, naming, require
from plannable.runtime.files import DATASET, StrPath, new_folder, write_json

SHARD_BYTES = 1 << 30
WORTH_A_THREAD = 1 << 20
MAX_CHOICES = 1024
FEW_CHOICES = 32  # whole numbers from 0 up to this are choices rather than amounts
ROUNDING = 3e-3  # of a value's typical step. A column that float32 would round by more is kept as float64

Blocks = Iterable[np.ndarray]
"""The rows of one column of one episode, in order."""


def write_dataset(
    episodes: Iterable[Episode],
    out: StrPath,
    rate: float | None = None,
    *,
    action_space: ActionSpace | None = None,
    action_kind: str | None = None,
    target_of: str | None = None,
    max_change: float | Sequence[float] = (),
    names: Mapping[str, Sequence[str]] | None = None,
    origin: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Dataset:
    """Stream episodes into a dataset, and say on stderr what its schema is, unless `quiet`.

    `rate`, `action_kind`, `target_of` and `max_change` are as in `Declared`. `names` gives those of the dimensions of
    "actions" or of a modality. With no `action_space`, the bounds are those of the logged actions.
    """
    named = episodes.schema if isinstance(episodes, Dataset) else Schema()
    if names:
        fields = {name: Field(names=tuple(each)) for name, each in names.items() if name != ACTIONS}
        named = replace(named, fields=fields, actions=tuple(map(ActionDimension, names.get(ACTIONS, ()))))
    declared = Declared(rate, action_kind, target_of, tuple(np.ravel(max_change).tolist()))
    inputs = [episodes.path] if isinstance(episodes, Dataset) else []
    dataset = store_episodes(episodes, out, action_space, origin or {}, named, declared, overwrite, inputs)
    if not quiet:
        sys.stderr.write(dataset.schema.summary() + "\n")
    return dataset


def store_episodes(
    episodes: Iterable[Episode],
    out: StrPath,
    action_space: ActionSpace | None,
    origin: Mapping[str, Any],
    named: Schema,
    declared: Declared | None,
    overwrite: bool,
    inputs: Sequence[StrPath] = (),
) -> Dataset:
    """`named` is what the episodes' source says of their schema."""
    with new_folder(Path(out), DATASET, overwrite, inputs) as folder:
        writer = DatasetWriter(folder, action_space)
        for index, episode in enumerate(episodes):
            with naming(f"Episode {index}"):
                observations = {
                    name: [np.full(episode.frames, values) if isinstance(values, str) else values]
                    for name, values in episode.observations.items()
                }
                writer.add(observations, episode)
        writer.finish(lambda episodes: origin, named, declared or Declared())
    return Dataset(out)


class DatasetWriter:
    """Fills an empty folder. An episode that is refused leaves no trace, so the next may follow."""

    def __init__(self, folder: Path, action_space: ActionSpace | None, discrete: bool = False) -> None:
        self._folder, self._space, self._discrete = folder, action_space, discrete
        self._layout: dict[str, tuple[tuple[int, ...], str]] = {}
        self._shards: list[dict[str, list[Any]]] = []
        self._columns_held: list[tuple[str, ...]] = []  # by episode
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._digests: dict[str, xxhash.xxh3_64] = {}  # of the episode being written
        self._are_whole = True  # whether all actions came as integers
        self._column_file = cache(partial(column_file, folder))
        self._rows, self._low, self._high = 0, np.array(np.inf), np.array(-np.inf)

    def add(self, observations: Mapping[str, Blocks], rest: Episode) -> None:
        """The observations come apart from the `rest` of their episode, since they may be streams."""
        require(observations, "it has no observations.")
        require(
            rest.task is None or (isinstance(rest.task, str) and len(rest.task.encode()) <= TEXT_BYTES),
            f"its task must be one sentence of at most {TEXT_BYTES:,} bytes.",
        )
        if not self._shards or self._rows * sum(map(self._row_bytes, self._layout)) >= SHARD_BYTES:
            column_file(self._folder, len(self._shards), 0).parent.mkdir()
            self._shards.append({"frames": [], "keys": [], "checksums": [], "tasks": [], "terminated": []})
            self._rows = 0
        known, self._digests = len(self._layout), {}
        try:
            frames, key = self._write_episode(observations, rest)
        except PlannableError:
            self._wait()
            self._size_files(len(self._shards) - 1)
            for position in range(known, len(self._layout)):
                column_file(self._folder, len(self._shards) - 1, position).unlink()
                self._layout.popitem()
            raise
        self._rows += frames
        self._shards[-1]["frames"].append(frames)
        self._shards[-1]["keys"].append(key)
        self._shards[-1]["checksums"].append(
            [(x := self._digests.get(name)) and x.hexdigest() for name in self._layout]
        )
        self._shards[-1]["tasks"].append((rest.task or "").strip() or None)
        self._shards[-1]["terminated"].append(None if rest.terminated is None else bool(rest.terminated))
        extras = [name for name in (ACTIONS, STATE, REWARDS) if getattr(rest, name) is not None]
        self._columns_held.append((*(OBSERVED + name for name in observations), *extras))

    def finish(self, origin: Callable[[list[Episode]], Mapping[str, Any]], named: Schema, declared: Declared) -> None:
        """`origin` makes the record of where the dataset came from, and may look at the stored episodes for that."""
        require(self._columns_held, "There are no episodes to store.")
        shards = [shard for shard in self._shards if shard["frames"]]
        for index in range(len(shards)):
            self._size_files(index)
        space = self._space if ACTIONS in self._layout else None
        if space is None and ACTIONS in self._layout:
            space = self._logged_space(declared)
        missing = {name: [i for i, held in enumerate(self._columns_held) if name not in held] for name in self._layout}
        manifest = {
            "version": VERSION,
            "origin": {},
            "action_space": asdict(space) if space else None,
            "columns": self._layout,
            "missing": {name: episodes for name, episodes in missing.items() if episodes},
            "shards": shards,
        }
        (self._folder / MANIFEST).write_text(json.dumps(manifest))
        episodes = Dataset(self._folder).unverified()
        for name, field in named.fields.items():
            row = self._layout.get(OBSERVED + name, [None])[0]
            require(
                not field.names or row in (None, (len(field.names),)),
                f"'{name}' has the shape {row}, unlike its names.",
            )
        schema = infer_schema(episodes, space, named, declared).to_json()
        write_json(self._folder / MANIFEST, manifest | {"origin": dict(origin(episodes)), "schema": schema})

    def _logged_space(self, declared: Declared) -> ActionSpace:
        are_choices = self._are_whole and self._low.min() == 0 and 0 < self._high.max() < FEW_CHOICES
        are_choices = are_choices and not (declared.action_kind or declared.target_of or declared.max_change)
        if self._discrete or (are_choices and self._low.size == 1):
            require(self._low.size == 1, "Discrete actions are one choice a step. Name one column with --action.")
            return ActionSpace.discrete(int(self._high[0]) + 1)
        require(
            not are_choices,
            "The actions are several small integers a step, as a MultiDiscrete space gives, but plannable takes one "
            "choice or continuous values. If they are amounts, say so with --action-kind.",
        )
        return ActionSpace(tuple(self._low.tolist()), tuple(self._high.tolist()))

    def _write_episode(self, observations: Mapping[str, Blocks], rest: Episode) -> tuple[int, str]:
        actions, state = rest.actions, rest.state
        counts = {name: self._write(OBSERVED + name, blocks) for name, blocks in observations.items()}
        frames = next(iter(counts.values()))
        require(frames >= 2, f"it has {frames} frame(s), but a transition needs two.")
        if state is not None:
            counts[STATE] = self._write(STATE, [state])
        for name, rows in counts.items():
            require(rows == frames, f"it has {frames} frames and {rows} rows of '{name}'.")
        if actions is not None:
            require(
                len(actions) == frames - 1,
                f"it has {frames} frames and {len(actions)} rows of 'actions', not {frames - 1}.",
            )
            self._are_whole &= np.asarray(actions).dtype.kind in "iu"
            actions = self._checked_actions(_as_stored(ACTIONS, actions, 0, self._is_double(ACTIONS)))
            self._write(ACTIONS, [actions, actions[-1:]])
            self._low = np.minimum(self._low, actions.min(0))
            self._high = np.maximum(self._high, actions.max(0))
        if rest.rewards is not None:
            rewards = np.asarray(rest.rewards)
            require(
                rewards.shape in ((frames - 1,), (frames - 1, 1)) and not is_text(rewards),
                f"it has {frames} frames, so 'rewards' must be {frames - 1} numbers, not {rewards.shape}.",
            )
            self._write(REWARDS, [np.append(rewards, 0)])
        self._wait()
        samples = {name: self._read(OBSERVED + name, (0, frames // 2, frames - 1)) for name in observations}
        return frames, Episode(samples, actions).key()

    def _checked_actions(self, actions: np.ndarray) -> np.ndarray:
        space = ActionSpace.discrete(MAX_CHOICES) if self._discrete else self._space
        if space is not None:
            require(actions.shape[1] == len(space.low), f"its actions have {actions.shape[1]} values, unlike {space}.")
            require(
                not space.choices or np.isin(actions, range(space.choices)).all(),
                f"it has actions that are not among the {space.choices} discrete ones, numbered from 0.",
            )
        return actions

    def _write(self, column: str, blocks: Blocks) -> int:
        rows, name = 0, column.removeprefix(OBSERVED)
        for block in blocks:
            values = _as_stored(name, block, rows, self._is_double(column))
            if values.dtype == np.float64 and self._layout.get(column) == (values.shape[1:], "<f4"):
                self._widen(column)
            found = values.shape[1:], values.dtype.str
            first = self._layout.setdefault(column, found)
            require(found == first, f"the rows of '{name}' are {found}, but the first has {first}.")
            offset = (self._rows + rows) * self._row_bytes(column)
            digest = self._digests.setdefault(column, xxhash.xxh3_64())
            write = partial(_write_at, self._file(column), offset, values, digest)
            if rows:  # a checksum takes its blocks in order
                self._wait()
            if values.nbytes > WORTH_A_THREAD:  # the next block is decoded meanwhile
                self._wait()
                self._writing = self._thread.submit(write)
            else:
                write()
            rows += len(values)
        return rows

    def _is_double(self, column: str) -> bool:
        return column in self._layout and self._layout[column][1] == "<f8"

    def _widen(self, column: str) -> None:
        """Turn what has been written of a column into float64."""
        self._wait()
        for shard in range(len(self._shards)):
            if (path := self._column_file(shard, list(self._layout).index(column))).exists():
                np.fromfile(path, np.float32).astype(np.float64).tofile(path)
        self._layout[column] = self._layout[column][0], "<f8"

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _read(self, column: str, rows: Iterable[int]) -> np.ndarray:
        size, found = self._row_bytes(column), []
        with self._file(column).open("rb", buffering=0) as file:
            for row in rows:
                file.seek((self._rows + row) * size)
                found.append(np.frombuffer(file.read(size), self._layout[column][1]))
        return np.stack(found)

    def _size_files(self, shard: int) -> None:
        """Cut off what a refused episode wrote, and add the holes of what is missing."""
        for position, column in enumerate(self._layout):
            with column_file(self._folder, shard, position).open("ab") as file:
                file.truncate(sum(self._shards[shard]["frames"]) * self._row_bytes(column))

    def _file(self, column: str) -> Path:
        return self._column_file(len(self._shards) - 1, list(self._layout).index(column))

    def _row_bytes(self, column: str) -> int:
        shape, dtype = self._layout[column]
        return math.prod(shape) * np.dtype(dtype).itemsize


def _write_at(path: Path, offset: int, values: np.ndarray, digest: xxhash.xxh3_64) -> None:
    digest.update(narrowed(values).data)
    with path.open("r+b" if path.exists() else "wb") as file:
        file.seek(offset)
        file.write(values.data)


def _as_stored(name: str, given: np.ndarray, first_row: int, is_double: bool) -> np.ndarray:
    """Give uint8 RGB images, rows of text, or finite vectors, in float32 unless that would lose their movements."""
    values = np.asarray(given)
    require(values.ndim and values.size, f"'{name}' holds no values.")
    if is_text(values):
        return text_to_rows(values.reshape(len(values), -1)[:, 0], name)
    if is_image(values.shape[1:]):
        require(
            values.dtype == np.uint8 and values.shape[-1] == 3,
            f"'{name}' is {values.dtype} {values.shape}, but images are uint8 (frames, h, w, 3).",
        )
        return np.ascontiguousarray(values)
    require(values.dtype.kind in "buif", f"'{name}' holds {values.dtype} values, which are not numbers.")
    values = values.reshape(len(values), -1)
    with np.errstate(over="ignore"):
        single = np.ascontiguousarray(values, np.float32)
    check_finite(name, single, first_row)
    if not is_double and values.itemsize >= 4 and values.dtype != np.float32:
        rounding = np.abs(values - single).max(0)
        steps = np.abs(np.diff(values.astype(np.float64, copy=False), axis=0)).sum(0) / max(len(values) - 1, 1)
        moves = steps > 1e-12 * np.abs(single[0])  # a value that rests may move later, and then by a thousandth or more
        is_double = bool((rounding > np.where(moves, ROUNDING * steps, 1e-3)).any())
    return np.ascontiguousarray(values, np.float64) if is_double else single


def check_finite(name: str, rows: np.ndarray, first_row: int = 0) -> None:
    if not (fine := np.isfinite(rows)).all():
        raise PlannableError(f"'{name}' is NaN, empty or infinite at step {first_row + fine.all(1).argmin()}.")
