"""A frozen encoder's latents for many episodes, held on the device, where small heads train on them."""

import functools
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from plannable.data.corpus import Corpus
from plannable.data.store import OBSERVED, STATE, Column
from plannable.model.dynamics import State
from plannable.model.encoders.base import some_of
from plannable.model.latent_model import LatentModel
from plannable.model.metrics import LinearProbe, r_squared
from plannable.runtime.devices import autocast
from plannable.runtime.errors import require
from plannable.runtime.process import roomy_empty
from plannable.runtime.progress import Progress, silent

ENCODED_BYTES = 6 << 20  # of input per call of the encoder


@torch.no_grad()
def encode_rows(model: LatentModel, corpus: Corpus, rows: Int[np.ndarray, "n"]) -> Float[Tensor, "views n latent"]:
    """Give the latents. A model that fills in modalities gives a second view, as goals: half leave some out.

    Cameras stay, since a goal without one has its objects filled in, and heads would learn to disregard them all.
    """
    latents, encoder = [], model.encoder
    is_camera = torch.tensor([model.config.kind(name) == "image" for name in encoder.named], device=model.device)
    for block in np.array_split(rows, math.ceil(len(rows) / _rows_per_call(model, corpus))):
        with autocast(model.device, None if model.has_heavy_encoder else torch.float32):
            inputs = prepared_rows(model, corpus, block)
            if not model.config.fills:
                latents.append(encoder(*inputs)[None])
                continue
            held = torch.from_numpy(corpus.has([OBSERVED + name for name in encoder.named], block)).to(model.device)
            fewer = held.where(torch.rand(len(block), 1, device=model.device) < 0.5, some_of(held)) | (held & is_camera)
            features = encoder.features(*inputs)
            latents.append(torch.stack([encoder.fuse(features, present) for present in (held, fewer)]))
    return torch.cat(latents, 1)


def prepared_rows(model: LatentModel, corpus: Corpus, rows: Int[np.ndarray, "n"]) -> list[Tensor]:
    flat = {name: torch.from_numpy(column.take(rows)) for name, column in corpus.observations.items()}
    return [x.to(model.device) for x in flat.values()] if corpus.is_prepared else model.prepare(flat)


@torch.no_grad()
def encoding_work(model: LatentModel, corpus: Corpus) -> int:
    """Give the operations that encoding one frame takes."""
    with FlopCounterMode(display=False) as counter:
        model.encoder(*prepared_rows(model, corpus, corpus.starts[:1]))
    return max(counter.get_total_flops(), 1)


def _rows_per_call(model: LatentModel, corpus: Corpus) -> int:
    row_bytes = sum(column.parts[0][0].nbytes for column in corpus.observations.values())
    return int(np.clip(ENCODED_BYTES * (8 if model.device.type == "cuda" else 1) // row_bytes, 16, 8192))


class LatentTable:
    """Rows are the frames of `corpus`, packed in the order of its episodes."""

    def __init__(
        self,
        model: LatentModel,
        corpus: Corpus,
        views: Float[Tensor, "views rows latent"],
        is_exact: Bool[Tensor, "rows"] | None = None,
        numbers: Int[np.ndarray, "episodes"] | None = None,
    ) -> None:
        """By default every latent is that of a real frame, and episodes keep their numbers in the corpus."""

        def on_device(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(model.device)

        self.corpus, self._model, self._views = corpus, model, views
        self.block, self.codec, self.history = model.action_block, model.codec, model.config.predictor.history
        self.latents, self.goals = views[0], views[-1]
        rows, ends = corpus.rows(), corpus.lengths.cumsum()
        self.actions = on_device(corpus.actions.take(rows))
        self.is_passive = on_device(np.repeat(~corpus.is_active, corpus.lengths))
        self.is_exact = torch.ones_like(self.is_passive) if is_exact is None else is_exact
        self.numbers = corpus.numbers if numbers is None else numbers
        state = corpus.state if corpus.has([STATE], corpus.starts).all() else None
        if state and state.dtype == np.float64:  # whose differences alone matter
            state = Column([(part - state.parts[0][0]).astype(np.float32) for part in state.parts])
        self.states = on_device(state.take(rows)) if state else None
        self.first = on_device(np.repeat(ends - corpus.lengths, corpus.lengths))  # row of each row's episode
        self.last = on_device(np.repeat(ends - 1, corpus.lengths))

    def where(self, episodes: Bool[np.ndarray, "episodes"]) -> "LatentTable":
        if episodes.all():
            return self
        corpus = self.corpus.where(episodes)
        rows = torch.from_numpy(np.repeat(episodes, self.corpus.lengths))
        return LatentTable(self._model, corpus, self._views[:, rows], self.is_exact[rows], self.numbers[episodes])

    @functools.cached_property
    def acted(self) -> "LatentTable":
        """The episodes that have actions, or all if none has."""
        return self.where(self.corpus.is_active) if self.corpus.is_active.any() else self

    @functools.cached_property
    @torch.no_grad()
    def imagined(self) -> Float[Tensor, "rows latent"]:
        """The latents, with a sample of them replaced by their predictions from a few chunks before."""
        model, size = self._model, self._model.recipe.fitting
        windows = self.windows(self.most_chunks(size.imagined_chunks) + 1, affordable(model, size.imagined_windows))
        imagined = roomy_empty(self.latents.shape, model.device, torch.float32).copy_(self.latents)
        for rows in windows[~self.is_passive[windows[:, 0]]].split(1024):
            with autocast(model.device):
                predicted = model.predict(self.state(rows[:, :1]), self.chunks(rows[:, :-1]))
            for depth in range(1, rows.shape[1]):  # one depth at a time, so that no row is written twice at once
                imagined[rows[:, depth]] = predicted[:, depth - 1]
        return imagined

    @torch.no_grad()
    def transitions(self, model: LatentModel, count: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Sample latents, the chunks that leave them, the changes that follow, and the errors of predicting those."""
        rows = self.windows(self.most_chunks(self.history) + 1, affordable(model, count))
        with autocast(model.device):
            predicted = [model.predict(self.state(x[:, :-1]), self.chunks(x[:, -2:-1])) for x in rows.split(1024)]
        before, after = self.latents[rows[:, -2]], self.latents[rows[:, -1]]
        return before, self.chunks(rows[:, -2]), after - before, after - torch.cat(predicted)[:, 0]

    def having(self, names: Iterable[str]) -> "LatentTable | None":
        """Give the episodes that have all of these modalities."""
        holders = np.asarray(self.corpus.has([OBSERVED + name for name in names], self.corpus.starts).all(1))
        return self.where(holders) if holders.any() else None

    @classmethod
    def encode(
        cls, model: LatentModel, corpus: Corpus, seconds: float = math.inf, progress: Progress = silent
    ) -> "LatentTable":
        """Encode whole episodes in a random order, until they or the `seconds` run out."""
        order = corpus.shuffled()
        order = order[np.argsort(corpus.lengths[order] <= model.action_block, kind="stable")]  # short ones last
        groups = min(len(order), math.ceil(corpus.lengths.sum() / _rows_per_call(model, corpus)))
        deadline, count, filled = time.monotonic() + seconds, 0, 0
        shape = (1 + model.config.fills, int(corpus.lengths.sum()), model.config.latent)
        views = roomy_empty(shape, model.device, torch.float32)
        for group in np.array_split(order, groups):
            rows = corpus.select(group).rows()
            views[:, filled : (filled := filled + len(rows))] = encode_rows(model, corpus, rows)
            count += len(group)
            progress("encode frames", count / len(order), f"{count} episodes")
            if time.monotonic() > deadline:
                progress("encode frames", 1.0, f"{count} of {len(order)} episodes, as time allows")
                break
        return cls(model, corpus.select(order[:count]), views[:, :filled])

    def __len__(self) -> int:
        return len(self.latents)

    def stored_rows(self, rows: Int[Tensor, "n"]) -> Int[np.ndarray, "n"]:
        """Say where rows of the table lie in the corpus's columns."""
        return self.corpus.rows()[rows.cpu().numpy()]

    def starts(self, chunks: int) -> Int[Tensor, "n"]:
        """Give every row that `chunks` more chunks follow in its episode."""
        rows = torch.arange(len(self), device=self.last.device)
        rows = rows[(rows + chunks * self.block <= self.last) & self.is_exact]
        require(len(rows), f"No episode lasts {chunks * self.block} steps. Bring longer episodes.")
        return rows

    def acted_starts(self, chunks: int) -> Int[Tensor, "n"]:
        """Give those of `starts` whose actions are known, or all if none are."""
        starts = self.starts(chunks)
        return known if len(known := starts[~self.is_passive[starts]]) else starts

    def most_chunks(self, wanted: int) -> int:
        return max(1, min(wanted, (int(self.corpus.lengths.max()) - 1) // self.block))

    def window(self, starts: Int[Tensor, "*n"], frames: int) -> Int[Tensor, "*n frames"]:
        return starts[..., None] + torch.arange(frames, device=starts.device) * self.block

    def windows(self, frames: int, count: int) -> Int[Tensor, "count frames"]:
        """Give a fixed random sample of windows, with no repeats."""
        starts = self.starts(frames - 1)
        order = torch.from_numpy(np.random.default_rng(0).permutation(len(starts))[:count])
        return self.window(starts[order.to(starts.device)], frames)

    def chunks(self, rows: Int[Tensor, "*n"]) -> Float[Tensor, "*n chunk"]:
        """Give the normalised chunk of actions that leaves each row, which in a passive episode is NaN."""
        steps = rows[..., None] + torch.arange(self.block, device=rows.device)
        return self.codec.to_chunks(self.actions[steps])[..., 0, :].masked_fill(self.is_passive[rows, None], torch.nan)

    def change(self, rows: Int[Tensor, "n"], share: float = 1.0) -> Float[Tensor, "n latent"]:
        """Give that over the chunk before, for a `share` of the rows, and else NaN, as at an agent's first decision."""
        is_shown = (rows - self.block >= self.first[rows]) & (torch.rand(len(rows), device=rows.device) < share)
        return (self.latents[rows] - self.latents[rows - self.block]).where(is_shown[:, None], torch.nan)

    def command(self, rows: Int[Tensor, "n"], back: int = 1) -> Float[Tensor, "n action"]:
        """Give the normalised command of so many steps before each row, or its episode's first."""
        return self.codec.normalised(self.actions[(rows - back).maximum(self.first[rows])])

    def observes_state(self) -> bool:
        """Say whether most of the logged state can be read linearly off the sensors, which are inputs of the model."""
        names = self._model.config.sensors
        sensed = self.having(names) if names else None
        if sensed is None or sensed.states is None or (readings := sensed.readings(names)).ndim != 2:
            return False
        stride = len(sensed) // 10_000 + 1
        readings, states = readings[::stride].float(), sensed.states[::stride]
        fits = [fit for fit in r_squared(LinearProbe(readings, states)(readings), states) if fit is not None]
        return 2 * sum(fit > 0.99 for fit in fits) > len(fits)

    def readings(self, names: Iterable[str]) -> Float[Tensor, "rows sensors"]:
        """Give them in the sensors' own units, less any offset that their encoders take off."""
        raw = {name: torch.from_numpy(self.corpus.observations[name].take(self.corpus.rows())) for name in names}
        ready = (
            x if self.corpus.is_prepared else self._model.encoder.named[name].prepare(x) for name, x in raw.items()
        )
        return torch.cat(list(ready), 1).to(self.latents.device)

    def state(self, rows: Int[Tensor, "n frames"]) -> State:
        return State(self.latents[rows], self.chunks(rows[:, :-1]))


def draw(pool: Tensor, count: int) -> Tensor:
    return pool[torch.randint(len(pool), (count,), device=pool.device)]


def uniform_below(limits: Int[Tensor, "n"]) -> Int[Tensor, "n"]:
    """Give a random integer from 0 to each limit, the limit excluded."""
    return (torch.rand_like(limits, dtype=torch.float32) * limits).long().minimum(limits - 1)


def affordable(model: LatentModel, windows: int) -> int:
    """Allow fewer windows for a large predictor on a CPU."""
    return windows // 8 if model.config.predictor.projector and model.device.type == "cpu" else windows


@dataclass(frozen=True)
class Experience:
    """Unbroken runs of latents from a memory or a ledger, which make a table with no need of the frames."""

    latents: Float[Tensor, "rows latent"]
    actions: Float[Tensor, "rows action"]
    is_exact: Bool[Tensor, "rows"]  # a ledger has no latents within a chunk, so those are interpolated
    lengths: Int[np.ndarray, "runs"]
    is_active: Bool[np.ndarray, "runs"]
    numbers: Int[np.ndarray, "runs"]  # of the episodes that they come from, or -1 for a ledger's

    def __add__(self, other: "Experience") -> "Experience":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Experience(*(torch.cat(pair) if isinstance(pair[0], Tensor) else np.concatenate(pair) for pair in pairs))

    def owners(self) -> Int[np.ndarray, "rows"]:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def only(self, rows: Bool[np.ndarray, "rows"], shortest: int) -> "Experience":
        """Runs break where rows are left out, and pieces of fewer than `shortest` frames go too."""
        owners = self.owners()
        pieces = np.cumsum(np.diff(owners, prepend=-1).astype(bool) | ~np.roll(rows, 1))
        rows = rows & (np.bincount(pieces, rows)[pieces] >= shortest)
        _, firsts, lengths = np.unique(pieces[rows], return_index=True, return_counts=True)
        runs, kept = owners[rows][firsts], torch.from_numpy(rows)
        frames = self.latents[kept], self.actions[kept], self.is_exact[kept]
        return Experience(*frames, lengths, self.is_active[runs], self.numbers[runs])

    def table(self, model: LatentModel) -> LatentTable:
        corpus = Corpus.of_actions(self.actions.cpu().numpy(), self.lengths, self.is_active, model.codec.space)
        return LatentTable(model, corpus, self.latents[None], self.is_exact, self.numbers)
