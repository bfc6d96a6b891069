"""From memory-mapped frames to batches on the device."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from plannable.data.corpus import Corpus
from plannable.data.store import ACTIONS, OBSERVED, Column, cached
from plannable.model.recipe import Training
from plannable.runtime import ranks
from plannable.runtime.devices import autocast
from plannable.runtime.errors import require
from plannable.runtime.progress import Progress
from plannable.world.world_model import WorldModel

BYTES_PER_THREAD = 2 << 20


def prepared(model: WorldModel, corpus: Corpus, folder: Path, progress: Progress) -> Corpus:
    """Give the corpus as the encoder takes it, cached in `folder` where that differs from how it is stored."""

    @torch.no_grad()
    def prepare(name: str, block: np.ndarray) -> np.ndarray:
        with autocast(model.device):
            return model.encoder.named[name].prepare(torch.tensor(block)).cpu().numpy()

    def report(done: float) -> None:
        progress("cache frames", done, "")

    columns = {
        name: cached(corpus.observations[name], partial(prepare, name), folder / f"cache-{index}.bin", report)
        for index, name in enumerate(model.config.modalities)
    }
    return replace(corpus, observations=columns, is_prepared=True)


def gather(column: Column, rows: np.ndarray, device: torch.device, pool: ThreadPoolExecutor | None = None) -> Tensor:
    """Copy rows into a host tensor, pinned if they are bound for a GPU."""
    dtype = torch.from_numpy(np.empty(0, column.dtype)).dtype
    out = torch.empty((*rows.shape, *column.row_shape), dtype=dtype, pin_memory=device.type == "cuda")
    threads = min(torch.get_num_threads(), 8, out.nbytes // BYTES_PER_THREAD, len(rows))
    if pool is None or threads < 2:
        column.take(rows, out.numpy())
    else:
        list(pool.map(column.take, np.array_split(rows, threads), np.array_split(out.numpy(), threads)))
    return out


class Windows:
    """Draws uniform windows of `frames` frames, `stride` steps apart, that never cross an episode's end.

    With a `longest_gap`, the last frame comes at any time up to so many steps after the one before it.
    """

    def __init__(self, corpus: Corpus, frames: int, stride: int, longest_gap: int = 0) -> None:
        self._delay, self._lasts = max(0, longest_gap - stride), corpus.starts + corpus.lengths - 1
        self._span, self._stride, self._starts = (frames - 1) * stride, stride, corpus.starts
        self._edges = np.concatenate([[0], np.maximum(corpus.lengths - self._span, 0).cumsum()])
        require(len(self), f"No episode lasts the {self._span} steps of a window. Bring longer episodes.")

    def __len__(self) -> int:
        return int(self._edges[-1])

    def sample(
        self, count: int, rng: np.random.Generator
    ) -> tuple[Int[np.ndarray, "count frames"], Int[np.ndarray, "count steps"]]:
        """Give the rows of the frames, and the rows of every action between them."""
        picks = rng.integers(len(self), size=count)
        episodes = np.searchsorted(self._edges, picks, side="right") - 1
        rows = (self._starts[episodes] + picks - self._edges[episodes])[:, None] + np.arange(self._span + 1)
        frames = rows[:, :: self._stride].copy()
        if self._delay:
            frames[:, -1] += rng.integers(np.minimum(self._lasts[episodes] - rows[:, -1], self._delay) + 1)
        return frames, rows[:, :-1]


class WindowBatches:
    """Each step's windows: their raw actions, what they have (actions, then each modality), and their frames.

    Those with actions keep at least their `active_share` of a batch. Each rank takes its share of one global batch.
    """

    def __init__(self, corpus: Corpus, settings: Training, stride: int, seed: int, device: torch.device) -> None:
        self._corpus, self._seed, self._device = corpus, seed, device
        self._pools = _pools(corpus, settings, stride)
        self._columns = [ACTIONS, *(OBSERVED + name for name in corpus.observations)]
        self._share = slice(ranks.rank(), None, ranks.world_size())
        self._pool = ThreadPoolExecutor(10)
        self._ahead: dict[int, Future[list[Tensor]]] = {}
        self._resident = _uploaded([corpus.actions, *corpus.observations.values()], device)

    def __call__(self, step: int) -> tuple[Tensor, ...]:
        if self._resident:
            frames, actions, has = (
                torch.from_numpy(rows).pin_memory().to(self._device, non_blocking=True) for rows in self._rows(step)
            )
            return self._resident[0][actions], has, *(column[frames] for column in self._resident[1:])
        ready: Callable[[], list[Tensor]] = (
            self._ahead.pop(step).result if step in self._ahead else partial(self._read, step)
        )
        if self._device.type != "cpu":  # the host reads ahead while the device computes
            self._ahead = {step + 1: self._pool.submit(self._read, step + 1)}
        return tuple(x.to(self._device, non_blocking=self._device.type == "cuda") for x in ready())

    def _rows(self, step: int) -> list[np.ndarray]:
        rng = np.random.default_rng([self._seed, step])
        drawn = zip(*(windows.sample(count, rng) for windows, count in self._pools), strict=True)
        frames, actions = (np.concatenate(rows)[self._share].copy() for rows in drawn)
        return [frames, actions, self._corpus.has(self._columns, frames[:, 0])]

    def _read(self, step: int) -> list[Tensor]:
        frames, actions, has = self._rows(step)
        observed = [gather(column, frames, self._device, self._pool) for column in self._corpus.observations.values()]
        return [gather(self._corpus.actions, actions, self._device), torch.from_numpy(has), *observed]


def _pools(corpus: Corpus, settings: Training, stride: int) -> list[tuple[Windows, int]]:
    """Windows with actions keep a share of the batch, however many passive ones there are."""
    frames, batch, share = settings.frames, settings.batch, settings.active_share
    windows = partial(Windows, frames=frames, stride=stride, longest_gap=settings.longest_gap)
    usable = corpus.where(corpus.lengths > (frames - 1) * stride)
    if usable.is_active.all() or not usable.is_active.any():
        return [(windows(corpus), batch)]
    active, passive = (windows(usable.where(chosen)) for chosen in (usable.is_active, ~usable.is_active))
    count = min(batch - 1, math.ceil(batch * max(share, len(active) / (len(active) + len(passive)))))
    return [(active, count), (passive, batch - count)]


def _uploaded(columns: list[Column], device: torch.device) -> list[Tensor]:
    """Give the columns on the GPU if they take under half of its free memory, since a small model outruns the host."""
    size = sum(part.nbytes for column in columns for part in column.parts)
    if device.type != "cuda" or size > torch.cuda.mem_get_info(device)[0] / 2:
        return []
    with ThreadPoolExecutor(8) as pool:
        uploaded = []
        for column in columns:
            example = gather(column, np.arange(1), device)
            whole = example.new_empty((len(column), *column.row_shape), device=device)
            for rows in np.array_split(np.arange(len(column)), max(1, min(whole.nbytes >> 27, len(column)))):
                whole[rows[0] : rows[-1] + 1].copy_(gather(column, rows, device, pool))
            uploaded.append(whole)
    return uploaded
