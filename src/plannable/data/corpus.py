"""Several datasets as one table of frames, which is split by episode."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from plannable.data.episode import ActionSpace, Episode, Kind, kind_of, motion_key
from plannable.data.schema import Schema, name_order
from plannable.data.store import ACTIONS, OBSERVED, REWARDS, STATE, Column, Dataset, observed
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath

LONG_ENOUGH = 1000  # frames, below which no episode is cut short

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
    schema: Schema = field(default_factory=Schema)
    paths: Sequence[Path] = ()  # of the datasets
    motions: Sequence[str | None] = ()  # for each episode of the whole table, the key of its actions alone
    is_prepared: bool = False  # whether the observations are already as an encoder takes them
    stored: Mapping[str, Column] = field(default_factory=dict)  # the observations, before any preparation
    rewards: Column | None = None
    tasks: Sequence[str | None] = ()  # for each episode of the whole table
    terminated: Sequence[bool] = ()  # likewise

    @classmethod
    def open(cls, data: Data, like: Schema | None = None) -> "Corpus":
        """Dimensions are matched by name to those of the model's schema `like`, or else of the first dataset."""
        items = [data] if isinstance(data, Dataset | str | PathLike) else data
        require(items, "Name at least one dataset.")
        datasets = [item if isinstance(item, Dataset) else Dataset(item) for item in items]
        for dataset in datasets:
            dataset.verify()
        schema, ordered, spaces = _matched(datasets, like)
        names = list(dict.fromkeys([*(name for d in datasets for name in d.columns), ACTIONS]))
        holders = {name: np.concatenate([d.holds(name) for d in datasets]) for name in names}
        shapes = {d.columns[STATE].row_shape for d in datasets if STATE in d.columns}
        if len(shapes) != 1 or (holders[ACTIONS] & ~holders[STATE]).any():  # probes need it wherever actions are
            names = [name for name in names if name != STATE]
        columns = {name: _joined(datasets, ordered, name) for name in names}
        keys, motions = _keys(datasets, ordered)
        lengths = np.concatenate([d.lengths for d in datasets])
        starts = lengths.cumsum() - lengths
        return cls(
            observed(columns),
            {name: kind_of(name, column.row_shape, column.dtype) for name, column in observed(columns).items()},
            _single_precision(columns[ACTIONS], schema),
            columns.get(STATE),
            _joined_space(spaces),
            holders,
            starts,
            starts,
            lengths,
            keys,
            np.arange(len(lengths)),
            [d.origin for d in datasets],
            schema,
            [d.path for d in datasets],
            motions,
            stored=observed(columns),
            rewards=columns.get(REWARDS),
            tasks=[task for d in datasets for task in d.tasks],
            terminated=[flag for d in datasets for flag in _terminations(d)],
        )

    @classmethod
    def of_actions(
        cls, actions: np.ndarray, lengths: np.ndarray, is_active: Bool[np.ndarray, "episodes"], space: ActionSpace
    ) -> "Corpus":
        """Give episodes whose observations are not at hand."""
        starts, count = lengths.cumsum() - lengths, len(lengths)
        holders = {ACTIONS: is_active}
        return cls(
            {}, {}, Column([actions]), None, space, holders, starts, starts, lengths, [""] * count, np.arange(count), []
        )

    @property
    def is_active(self) -> Bool[np.ndarray, "episodes"]:
        """Which episodes have actions."""
        return self.holders[ACTIONS][self.numbers]

    @property
    def has_end(self) -> Bool[np.ndarray, "episodes"]:
        """Which episodes have not been cut short."""
        return np.asarray(self.starts + self.lengths == np.append(self.edges[1:], len(self.actions))[self.numbers])

    def has(self, columns: Sequence[str], rows: Int[np.ndarray, "n"]) -> Bool[np.ndarray, "n columns"]:
        """Say whether each row's episode has each stored column."""
        owners = np.searchsorted(self.edges, rows, side="right") - 1
        return np.stack([self.holders[c][owners] if c in self.holders else owners < 0 for c in columns], 1)

    def of_kind(self, kind: Kind) -> tuple[str, ...]:
        return tuple(name for name in self.observations if self.kinds[name] == kind)

    def episodes(self, steps: int) -> Iterator[Episode]:
        """Give the first `steps` of each, as stored."""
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
        """Give the episodes that have actions, or all if none has."""
        return self.where(self.is_active) if self.is_active.any() else self

    def __len__(self) -> int:
        return len(self.lengths)

    def select(self, episodes: Sequence[int] | np.ndarray) -> "Corpus":
        chosen = np.asarray(episodes, int)
        keys = [self.keys[i] for i in chosen]
        return replace(
            self, starts=self.starts[chosen], lengths=self.lengths[chosen], keys=keys, numbers=self.numbers[chosen]
        )

    def plus(self, other: "Corpus") -> "Corpus":
        """Add the episodes of another subset of the same table."""
        both: dict[str, Any] = {
            name: np.concatenate([getattr(x, name) for x in (self, other)]) for name in ("starts", "lengths", "numbers")
        }
        return replace(self, keys=[*self.keys, *other.keys], **both)

    def partition(self, keys: Collection[str]) -> tuple["Corpus", "Corpus"]:
        """Give the episodes that are named by `keys`, and the others."""
        named = np.isin(self.keys, list(keys))
        return self.where(named), self.where(~named)

    def identity(self) -> dict[str, Any]:
        """Give what a model records of the episodes that it trains on, for `seen_in` to recognise them by."""
        motions = [self.motions[number] for number in self.numbers]
        cut = zip(self.keys, motions, self.lengths.tolist(), ~self.has_end, strict=True)
        frames = {name: count for key, motion, count, is_cut in cut if is_cut for name in (key, motion) if name}
        return {"train_keys": list(self.keys), "train_motions": list(filter(None, motions)), "train_frames": frames}

    def seen_in(self, record: Mapping[str, Any]) -> tuple["Corpus", "Corpus"]:
        """Give what the model of this record trained on, at whatever size or encoding, and what it did not."""
        known, cuts = {*record.get("train_keys", ()), *record.get("train_motions", ())}, record.get("train_frames", {})
        names = [{key, self.motions[number]} & known for key, number in zip(self.keys, self.numbers, strict=True)]
        seen = np.minimum(self.lengths, [max((cuts.get(name, 1 << 62) for name in each), default=0) for each in names])
        unseen = replace(self, starts=self.starts + seen, lengths=self.lengths - seen)
        return replace(self, lengths=seen).where(seen > 0), unseen.where(unseen.lengths > 0)

    def split(self, held_out: float, span: int) -> tuple["Corpus", "Corpus"]:
        """Give episodes to train on and to hold out, each side with some that last `span` steps.

        The split is the same for every training seed, and copies of an episode stay on one side. Passive
        episodes are held out only if there are no others. A single episode gives up its end.
        """
        acted = self.acted()
        usable = sorted({key for key, frames in zip(acted.keys, acted.lengths, strict=True) if frames > span})
        is_lone = np.isin(self.keys, usable) & (self.lengths > 2 * span + 1)
        if len(usable) == 1 and is_lone.any():
            ends = is_lone * np.maximum(np.rint(held_out * self.lengths).astype(int), span + 1)
            rest = self.lengths - ends
            return replace(self, lengths=rest), replace(self, starts=self.starts + rest, lengths=ends).where(is_lone)
        require(
            len(usable) >= 2,
            f"Training needs two different episodes of at least {span} steps, or one of {2 * span + 1}, so as to hold "
            f"some out, and the data has {len(usable)}. Bring more or longer episodes, or lower --action-block.",
        )
        count = min(max(1, round(held_out * len(usable))), len(usable) - 1)
        held, rest = self.partition(usable[:count])  # keys are hashes, so their order is random
        return rest, held

    def shuffled(self) -> Int[np.ndarray, "episodes"]:
        """Give a fixed random order, in which episodes with actions come first."""
        order = np.random.default_rng(0).permutation(len(self))
        return order[np.argsort(~self.is_active[order], kind="stable")]

    def at_most(self, frames: int) -> "Corpus":
        """Take a fixed random subset of whole episodes, or the start of one, to bound the work on a large dataset."""
        order = self.shuffled()
        count = max(1, int(np.searchsorted(self.lengths[order].cumsum(), frames, side="right")))
        chosen = self.select(np.sort(order[:count]))
        return replace(chosen, lengths=np.minimum(chosen.lengths, max(frames, LONG_ENOUGH)))

    def rows(self) -> Int[np.ndarray, "frames"]:
        packed_starts = self.lengths.cumsum() - self.lengths
        return np.arange(self.lengths.sum()) + np.repeat(self.starts - packed_starts, self.lengths)


Columns = dict[str, Column]


def _matched(datasets: Sequence[Dataset], like: Schema | None) -> tuple[Schema, list[Columns], list[ActionSpace]]:
    """Give the joint schema, and each dataset's columns and bounds with their dimensions in its order."""
    joint: Schema | None = None
    ordered, spaces = [], []
    for dataset in datasets:
        schema, orders = dataset.schema, dict[str | None, list[int]]()
        if like is not None:
            schema, orders = schema.reordered(like, f"{dataset.path} and the model")
        if joint is not None:
            schema, further = schema.reordered(joint, f"{dataset.path} and {datasets[0].path}")
            orders |= {name: [orders[name][i] for i in x] if name in orders else x for name, x in further.items()}
        by_column = {ACTIONS if name is None else OBSERVED + name: order for name, order in orders.items()}
        if joint and (
            order := name_order(schema.state_names, joint.state_names, f"{dataset.path} and others name the state")
        ):
            by_column[STATE] = order
        ordered.append(
            {n: c.converted(c.dtype, by_column[n]) if n in by_column else c for n, c in dataset.columns.items()}
        )
        if space := dataset.action_space:
            places = orders.get(None, range(len(space.low)))
            spaces.append(
                replace(space, low=tuple(space.low[i] for i in places), high=tuple(space.high[i] for i in places))
            )
        joint = joint.joined(schema) if joint else schema
    assert joint is not None
    return joint, ordered, spaces


def _keys(datasets: Sequence[Dataset], ordered: Sequence[Columns]) -> tuple[list[str], list[str | None]]:
    """Give each episode's key, which its copies at other sizes share, and the key of its actions alone.

    Actions that one dataset replays from different starts say nothing of which episode they belong to.
    """
    keys: list[str] = []
    motions: list[str | None] = []
    firsts: dict[str, str] = {}
    for dataset, columns in zip(datasets, ordered, strict=True):
        found: list[str | None] = [None] * len(dataset)
        if ACTIONS in columns:
            episodes = np.split(columns[ACTIONS].take(np.arange(len(columns[ACTIONS]))), dataset.lengths.cumsum()[:-1])
            found = [motion_key(rows[:-1]) for rows in episodes]
        uses = Counter(motion for motion, _ in set(zip(found, dataset.keys, strict=True)))
        for motion, key in zip(found, dataset.keys, strict=True):
            motions.append(motion if uses[motion] == 1 else None)
            keys.append(firsts.setdefault(motion, key) if motion and uses[motion] == 1 else key)
    return keys, motions


def _terminations(dataset: Dataset) -> list[bool]:
    """Where a log does not say, an episode has terminated if it is shorter than a time limit that others ran into."""
    is_longest = dataset.lengths == dataset.lengths.max()
    guesses = (~is_longest & (is_longest.sum() > max(1, len(dataset) / 20))).tolist()
    return [guess if known is None else known for known, guess in zip(dataset.terminated, guesses, strict=True)]


def _single_precision(actions: Column, schema: Schema) -> Column:
    """Models and agents compute commands in float32."""
    if actions.dtype == np.float64:
        rounding = np.max([np.abs(block - block.astype(np.float32)).max(0) for block in actions.blocks()], 0)
        require(
            all(error <= (x.max_change or np.inf) / 20 for error, x in zip(rounding, schema.actions, strict=True)),
            f"The actions are so large that float32 rounds them by {rounding.max():.2g}, which would lose their "
            "changes. Import them with --relative-to.",
        )
    return actions.converted(np.float32)


def _joined(datasets: Sequence[Dataset], ordered: Sequence[Columns], name: str) -> Column:
    """Give one column of several datasets. Frames and sounds may differ in size, since the encoder resizes them."""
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
    return Column.join(c.get(name) or first.blank(int(d.lengths.sum())) for d, c in zip(datasets, ordered, strict=True))


def _joined_space(spaces: Sequence[ActionSpace]) -> ActionSpace:
    """With no actions at all, one that is always 0 stands in."""
    spaces = spaces or [ActionSpace((0.0,), (0.0,))]
    require(
        len({space.choices for space in spaces}) == 1,
        f"The datasets have different kinds of action: {[space.choices or 'continuous' for space in spaces]}.",
    )
    low = np.min([s.low for s in spaces], 0)
    high = np.max([s.high for s in spaces], 0)
    return ActionSpace(tuple(low.tolist()), tuple(high.tolist()), spaces[0].choices)
