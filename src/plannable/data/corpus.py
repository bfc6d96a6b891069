"""Several datasets as one table of frames, split by episode and sampled in windows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np
from jaxtyping import Int

from plannable.data.column import Column, map_file
from plannable.data.episode import ActionSpace, is_image
from plannable.data.store import ACTIONS, STATE, Dataset
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath, staged_file

Data = Dataset | StrPath | Sequence[Dataset | StrPath]


@dataclass(frozen=True)
class Corpus:
    """Some of the episodes of a table. Subsets share its columns, so row numbers never change."""

    observations: Mapping[str, Column]
    actions: Column
    state: Column | None
    action_space: ActionSpace
    starts: Int[np.ndarray, "episodes"]  # each episode's first row
    lengths: Int[np.ndarray, "episodes"]  # in frames
    keys: Sequence[str]
    numbers: Int[np.ndarray, "episodes"]  # each episode's index, counted across the datasets

    @classmethod
    def open(cls, data: Data) -> "Corpus":
        items = [data] if isinstance(data, Dataset | str | PathLike) else data
        require(items, "Name at least one dataset.")
        datasets = [item if isinstance(item, Dataset) else Dataset(item) for item in items]
        first, spaces = datasets[0], []
        for dataset in datasets:
            require(dataset.action_space, f"{dataset.path} has no actions, and the predictor needs them.")
            require(
                _signature(dataset) == _signature(first),
                f"{dataset.path} holds {_signature(dataset)}, but {first.path} holds {_signature(first)}. "
                "Datasets that are used together need the same observations and actions.",
            )
            assert dataset.action_space is not None
            spaces.append(dataset.action_space)
        states = [d.columns[STATE] for d in datasets if STATE in d.columns]
        has_state = len(states) == len(datasets) and len({s.row_shape for s in states}) == 1
        lengths = np.concatenate([d.lengths for d in datasets])
        return cls(
            {name: Column.join(d.observations[name] for d in datasets) for name in first.observations},
            Column.join(d.columns[ACTIONS] for d in datasets),
            Column.join(states) if has_state else None,
            ActionSpace(
                tuple(np.min([s.low for s in spaces], 0).tolist()),
                tuple(np.max([s.high for s in spaces], 0).tolist()),
                spaces[0].choices,
            ),
            lengths.cumsum() - lengths,
            lengths,
            [key for d in datasets for key in d.keys],
            np.arange(len(lengths)),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def select(self, episodes: Sequence[int] | np.ndarray) -> "Corpus":
        chosen = np.asarray(episodes, int)
        keys = [self.keys[i] for i in chosen]
        return replace(
            self, starts=self.starts[chosen], lengths=self.lengths[chosen], keys=keys, numbers=self.numbers[chosen]
        )

    def partition(self, keys: Collection[str]) -> tuple["Corpus", "Corpus"]:
        """The episodes that are named by `keys`, and the others."""
        named = np.isin(self.keys, list(keys))
        return self.select(np.flatnonzero(named)), self.select(np.flatnonzero(~named))

    def split(self, held_out: float, span: int) -> tuple["Corpus", "Corpus"]:
        """Episodes to train on and to hold out, each side with some that last `span` steps.

        The split is the same for every training seed, and copies of an episode stay on one side.
        """
        usable = sorted({key for key, frames in zip(self.keys, self.lengths, strict=True) if frames > span})
        require(
            len(usable) >= 2,
            f"Training needs two different episodes of at least {span} steps, one of them to hold out, and "
            f"the data has {len(usable)}. Bring more or longer episodes, or lower --action-block.",
        )
        count = min(max(1, round(held_out * len(usable))), len(usable) - 1)
        held, rest = self.partition(usable[:count])  # keys are hashes, so their order is random
        return rest, held

    def at_most(self, frames: int) -> "Corpus":
        """A fixed random subset of whole episodes, which bounds the work done on a large dataset."""
        order = np.random.default_rng(0).permutation(len(self))
        count = max(1, int(np.searchsorted(self.lengths[order].cumsum(), frames, side="right")))
        return self.select(np.sort(order[:count]))

    def rows(self) -> Int[np.ndarray, "frames"]:
        packed_starts = self.lengths.cumsum() - self.lengths
        return np.arange(self.lengths.sum()) + np.repeat(self.starts - packed_starts, self.lengths)


class Windows:
    """Uniform draws of `frames` frames, `stride` steps apart, that never cross an episode's end."""

    def __init__(self, corpus: Corpus, frames: int, stride: int) -> None:
        self._span, self._stride, self._starts = (frames - 1) * stride, stride, corpus.starts
        self._edges = np.concatenate([[0], np.maximum(corpus.lengths - self._span, 0).cumsum()])
        require(len(self), f"No episode lasts the {self._span} steps of a window. Bring longer episodes.")

    def __len__(self) -> int:
        return int(self._edges[-1])

    def sample(
        self, count: int, rng: np.random.Generator
    ) -> tuple[Int[np.ndarray, "count frames"], Int[np.ndarray, "count steps"]]:
        """The rows of the frames, and the rows of every action between them."""
        picks = rng.integers(len(self), size=count)
        episodes = np.searchsorted(self._edges, picks, side="right") - 1
        rows = (self._starts[episodes] + picks - self._edges[episodes])[:, None] + np.arange(self._span + 1)
        return rows[:, :: self._stride], rows[:, :-1]


def cached(
    column: Column, transform: Callable[[np.ndarray], np.ndarray], path: Path, report: Callable[[float], None]
) -> Column:
    """`column` after `transform`, computed once into the file at `path`."""
    example = transform(column.parts[0][:1])
    if all((part.shape[1:], part.dtype) == (example.shape[1:], example.dtype) for part in column.parts):
        return column
    if not path.exists():
        with staged_file(path) as staging, staging.open("wb") as file:
            for block in column.blocks():
                file.write(np.ascontiguousarray(transform(block)).data)
                report(file.tell() / (len(column) * example.nbytes))
    return Column([map_file(path, len(column), example.shape[1:], example.dtype)])


def _signature(dataset: Dataset) -> dict[str, object]:
    shapes = {n: "image" if is_image(c.row_shape) else c.row_shape for n, c in dataset.observations.items()}
    space = dataset.action_space
    return {"observations": shapes, "actions": space and (len(space.low), space.choices)}
