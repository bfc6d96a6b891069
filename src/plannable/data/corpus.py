"""Several datasets as one table of frames, which is split by episode."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from plannable.data.column import Column
from plannable.data.episode import ActionSpace, Episode
from plannable.data.modalities import Kind, kind_of
from plannable.data.store import ACTIONS, OBSERVED, STATE, Dataset, observed
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath

Data = Dataset | StrPath | Sequence[Dataset | StrPath]


@dataclass(frozen=True)
class Corpus:
    """Some of the episodes of a table. Subsets share its columns, so row numbers never change."""

    observations: Mapping[str, Column]
    kinds: Mapping[str, Kind]
    actions: Column
    state: Column | None
    action_space: ActionSpace
    holders: Mapping[str, Bool[np.ndarray, "all"]]  # by stored column: which episodes of the whole table have it
    edges: Int[np.ndarray, "all"]  # the first row of each episode of the whole table
    starts: Int[np.ndarray, "episodes"]  # each episode's first row
    lengths: Int[np.ndarray, "episodes"]  # in frames
    keys: Sequence[str]
    numbers: Int[np.ndarray, "episodes"]  # each episode's index, counted across the datasets
    origins: Sequence[Mapping[str, Any]]  # of the datasets
    is_prepared: bool = False  # whether the observations are already as an encoder takes them

    @classmethod
    def open(cls, data: Data) -> "Corpus":
        items = [data] if isinstance(data, Dataset | str | PathLike) else data
        require(items, "Name at least one dataset.")
        datasets = [item if isinstance(item, Dataset) else Dataset(item) for item in items]
        _check_orders(datasets)
        names = list(dict.fromkeys([*(name for d in datasets for name in d.columns), ACTIONS]))
        holders = {name: np.concatenate([d.holds(name) for d in datasets]) for name in names}
        shapes = {d.columns[STATE].row_shape for d in datasets if STATE in d.columns}
        if len(shapes) != 1 or (holders[ACTIONS] & ~holders[STATE]).any():  # probes need it wherever actions are
            names = [name for name in names if name != STATE]
        columns = {name: _joined(datasets, name) for name in names}
        lengths = np.concatenate([d.lengths for d in datasets])
        starts = lengths.cumsum() - lengths
        return cls(
            observed(columns),
            {name: kind_of(name, column.row_shape, column.dtype) for name, column in observed(columns).items()},
            columns[ACTIONS],
            columns.get(STATE),
            _joined_space(datasets),
            holders,
            starts,
            starts,
            lengths,
            [key for d in datasets for key in d.keys],
            np.arange(len(lengths)),
            [d.origin for d in datasets],
        )

    @classmethod
    def of_actions(
        cls, actions: np.ndarray, lengths: np.ndarray, is_active: Bool[np.ndarray, "episodes"], space: ActionSpace
    ) -> "Corpus":
        """Episodes whose observations are not at hand."""
        starts, count = lengths.cumsum() - lengths, len(lengths)
        holders = {ACTIONS: is_active}
        return cls(
            {}, {}, Column([actions]), None, space, holders, starts, starts, lengths, [""] * count, np.arange(count), []
        )

    @property
    def is_active(self) -> Bool[np.ndarray, "episodes"]:
        """Which episodes have actions."""
        return self.holders[ACTIONS][self.numbers]

    def has(self, columns: Sequence[str], rows: Int[np.ndarray, "n"]) -> Bool[np.ndarray, "n columns"]:
        """Whether each row's episode has each stored column."""
        owners = np.searchsorted(self.edges, rows, side="right") - 1
        return np.stack([self.holders[c][owners] if c in self.holders else owners < 0 for c in columns], 1)

    def of_kind(self, kind: Kind) -> tuple[str, ...]:
        return tuple(name for name in self.observations if self.kinds[name] == kind)

    def episodes(self, steps: int) -> Iterator[Episode]:
        """The first `steps` of each, as stored."""
        for start, frames, active in zip(self.starts, self.lengths, self.is_active, strict=True):
            rows = start + np.arange(min(frames, steps + 1))
            held = self.has([STATE, *(OBSERVED + name for name in self.observations)], rows[:1])[0]
            seen = {
                name: c.take(rows) for (name, c), has in zip(self.observations.items(), held[1:], strict=True) if has
            }
            state = self.state.take(rows) if self.state and held[0] else None
            yield Episode(seen, self.actions.take(rows[:-1]) if active else None, state)

    def where(self, chosen: Bool[np.ndarray, "episodes"]) -> "Corpus":
        return self.select(np.flatnonzero(chosen))

    def acted(self) -> "Corpus":
        """The episodes that have actions, or all if none has."""
        return self.where(self.is_active) if self.is_active.any() else self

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
        return self.where(named), self.where(~named)

    def split(self, held_out: float, span: int) -> tuple["Corpus", "Corpus"]:
        """Episodes to train on and to hold out, each side with some that last `span` steps.

        The split is the same for every training seed, and copies of an episode stay on one side. Passive
        episodes are held out only if there are no others, and a single one gives up its end.
        """
        if len(self) == 1 and not self.is_active[0] and self.lengths[0] > 2 * span + 1:
            end = np.maximum(np.rint(held_out * self.lengths).astype(int), span + 1)
            rest = self.lengths - end
            return replace(self, lengths=rest), replace(self, starts=self.starts + rest, lengths=end)
        acted = self.acted()
        usable = sorted({key for key, frames in zip(acted.keys, acted.lengths, strict=True) if frames > span})
        require(
            len(usable) >= 2,
            f"Training needs two different episodes of at least {span} steps, one of them to hold out, and "
            f"the data has {len(usable)}. Bring more or longer episodes, or lower --action-block.",
        )
        count = min(max(1, round(held_out * len(usable))), len(usable) - 1)
        held, rest = self.partition(usable[:count])  # keys are hashes, so their order is random
        return rest, held

    def shuffled(self) -> Int[np.ndarray, "episodes"]:
        """A fixed random order, in which episodes with actions come first."""
        order = np.random.default_rng(0).permutation(len(self))
        return order[np.argsort(~self.is_active[order], kind="stable")]

    def at_most(self, frames: int) -> "Corpus":
        """A fixed random subset of whole episodes, which bounds the work done on a large dataset."""
        order = self.shuffled()
        count = max(1, int(np.searchsorted(self.lengths[order].cumsum(), frames, side="right")))
        return self.select(np.sort(order[:count]))

    def rows(self) -> Int[np.ndarray, "frames"]:
        packed_starts = self.lengths.cumsum() - self.lengths
        return np.arange(self.lengths.sum()) + np.repeat(self.starts - packed_starts, self.lengths)


def _check_orders(datasets: Sequence[Dataset]) -> None:
    """The columns of a table are joined in the order of its file, so two files could mix them up."""
    orders: dict[frozenset[str], list[str]] = {}
    for dataset in datasets:
        columns = dataset.origin.get("columns", {}) if dataset.origin.get("format", "").endswith(" log") else {}
        for names in (columns.get("observe", []), (columns.get("action") or "").split(",")):
            first = orders.setdefault(frozenset(names), names)
            require(
                names == first,
                f"{dataset.path} has the columns {names}, but another dataset has them as {first}. Import it with "
                "--observe and --action in that order.",
            )


def _joined(datasets: Sequence[Dataset], name: str) -> Column:
    """One column of several datasets. Frames and sounds may differ in size, since the encoder resizes them."""
    holders = [dataset for dataset in datasets if name in dataset.columns]
    first = holders[0].columns[name] if holders else Column([np.zeros((1, 1), np.float32)])

    def layout(column: Column) -> object:
        kind = kind_of(name, column.row_shape, column.dtype)
        return column.row_shape if kind == "sensors" else kind

    for dataset in holders:
        require(
            layout(dataset.columns[name]) == layout(first),
            f"'{name}' is {layout(dataset.columns[name])} in {dataset.path}, but {layout(first)} in "
            f"{holders[0].path}. Datasets that are used together must agree on the columns that they share.",
        )
    return Column.join(d.columns.get(name) or first.blank(int(d.lengths.sum())) for d in datasets)


def _joined_space(datasets: Sequence[Dataset]) -> ActionSpace:
    """With no actions at all, one that is always 0 stands in."""
    spaces = [dataset.action_space for dataset in datasets if dataset.action_space] or [ActionSpace((0.0,), (0.0,))]
    require(
        len({space.choices for space in spaces}) == 1,
        f"The datasets have different kinds of action: {[space.choices or 'continuous' for space in spaces]}.",
    )
    low = np.min([s.low for s in spaces], 0)
    high = np.max([s.high for s in spaces], 0)
    return ActionSpace(tuple(low.tolist()), tuple(high.tolist()), spaces[0].choices)
