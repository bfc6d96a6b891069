"""Remembered frames, in an inverted file of k-means cells (Sivic and Zisserman, 2003), so that a query reads few."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from plannable.heads.base import Fitting, Head
from plannable.model.latent_model import LatentModel
from plannable.model.recipe import Options
from plannable.model.table import Experience, LatentTable
from plannable.runtime.process import roomy_empty

UNTRIED = 1e3  # stands for the action where too few steps follow to make a chunk


@dataclass(frozen=True)
class Recollection:
    """A remembered moment, and what happened next."""

    episode: int  # its index in the datasets that were fitted on, counted across them in order
    step: int
    distance: float  # squared, per latent dimension
    actions: Float[Tensor, "steps action"]  # the raw actions that followed
    latents: Float[Tensor, "chunks+1 latent"]  # the moment itself, then after each chunk of them


class Memory(Head):
    """Rows are frames in the order of time. Latents are stored by cell instead, in *slots*."""

    name, needs_actions = "memory", False
    centres: Tensor
    edges: Tensor  # cell c holds the slots from edges[c] to edges[c + 1]
    latents: Tensor  # by slot
    tried: Tensor  # by slot: the mean normalised action of the chunk that followed
    slots: Tensor  # by row
    rows: Tensor  # by slot
    actions: Tensor  # by row, raw
    starts: Tensor  # each episode's first row, and the end of the last
    episodes: Tensor

    class Settings(Options):
        most_cells: int = 2048
        nearby_cells: int = 2  # `nearby` reads so many cells, whatever the memory's size,
        nearby_per_cell: int = 96  # and so many frames of each.
        searched_cells: int = 32  # by `nearest`

    def __init__(
        self, settings: Settings, frames: int, latent: int, cells: int, episodes: int, action: int, width: int
    ) -> None:
        super().__init__(
            settings, frames=frames, latent=latent, cells=cells, episodes=episodes, action=action, width=width
        )
        for name, (shape, dtype) in {
            "centres": ((cells, latent), torch.float32),
            "edges": ((cells + 1,), torch.int64),
            "latents": ((frames, latent), torch.float16),
            "tried": ((frames, width), torch.float16),
            "slots": ((frames,), torch.int32),
            "rows": ((frames,), torch.int32),
            "actions": ((frames, action), torch.float32),
            "starts": ((episodes + 1,), torch.int64),
            "episodes": ((episodes,), torch.int64),
        }.items():
            self.register_buffer(name, torch.empty(shape, dtype=dtype))

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self:
        tried = table.latents.new_full((len(table), model.config.action_width), UNTRIED)
        for rows in table.acted_starts(1).split(16_384):
            tried[rows] = table.chunks(rows).nan_to_num(0).unflatten(1, (table.block, -1)).mean(1)
        lengths, episodes = torch.tensor(table.corpus.lengths), torch.tensor(table.numbers)
        return cls.build(settings, table.latents, tried, table.actions, lengths, episodes)

    @classmethod
    def build(
        cls,
        settings: Settings,
        latents: Float[Tensor, "frames latent"],
        tried: Float[Tensor, "frames width"],
        actions: Float[Tensor, "frames action"],
        lengths: Int[Tensor, "episodes"],
        episodes: Int[Tensor, "episodes"],
    ) -> Self:
        centres = k_means(latents, min(settings.most_cells, len(latents), 2 * math.isqrt(len(latents))))
        used, cells, sizes = assign(latents, centres).unique(return_inverse=True, return_counts=True)
        rows = cells.argsort(stable=True)
        memory = cls(settings, len(rows), latents.shape[1], len(used), len(lengths), actions.shape[1], tried.shape[1])
        memory.to(latents.device)
        memory.latents = roomy_empty(latents.shape, latents.device, torch.float16)
        for slots, some in zip(memory.latents.split(16_384), rows.split(16_384), strict=True):
            slots.copy_(latents[some])
        content = {"centres": centres[used], "tried": tried[rows], "rows": rows}
        content |= {"slots": rows.argsort(), "actions": actions, "episodes": episodes}
        content |= {name: nn.functional.pad(x.cumsum(0), (1, 0)) for name, x in (("edges", sizes), ("starts", lengths))}
        memory.load_state_dict(content, strict=False)
        return memory

    def __len__(self) -> int:
        return len(self.latents)

    def experience(self) -> Experience:
        slots, lengths = self.slots.long(), self.starts.diff().cpu().numpy()
        is_active = (self.tried[slots[self.starts[:-1]], 0] != UNTRIED).cpu().numpy()
        is_exact = torch.ones_like(slots, dtype=torch.bool)
        return Experience(
            self.latents[slots].float(), self.actions, is_exact, lengths, is_active, self.episodes.cpu().numpy()
        )

    def nearby(
        self, latents: Float[Tensor, "n latent"]
    ) -> tuple[Float[Tensor, "n m latent"], Float[Tensor, "n m width"]]:
        """Sample a fixed number of the frames around each latent, and the actions that were tried there."""
        cells, each = self._closest_cells(latents, self.settings.nearby_cells)[..., None], self.settings.nearby_per_cell
        first, size = self.edges[cells], self.edges[cells + 1] - self.edges[cells]
        slots = (first + torch.arange(each, device=cells.device) * size // each).flatten()
        around, tried = (
            x.index_select(0, slots).float().unflatten(0, (len(latents), -1)) for x in (self.latents, self.tried)
        )
        return around, tried

    def nearest(
        self, latent: Float[Tensor, "latent"], count: int
    ) -> tuple[Int[Tensor, "count"], Float[Tensor, "count"]]:
        """Find the rows of the closest frames, and their squared distances per dimension."""
        cells = self._closest_cells(latent[None], len(self.centres))[0]
        sizes = self.edges[cells + 1] - self.edges[cells]
        wanted = max(self.settings.searched_cells, int((sizes.cumsum(0) < 4 * count).sum()) + 1)
        cells, sizes = cells[:wanted], sizes[:wanted]
        slots = (self.edges[cells] - sizes.cumsum(0) + sizes).repeat_interleave(sizes)
        slots += torch.arange(len(slots), device=slots.device)
        distances = (self.latents.index_select(0, slots).float() - latent).square().mean(1)
        closest = distances.topk(min(count, len(slots)), largest=False)
        return self.rows[slots[closest.indices]].long(), closest.values

    def similar(self, latent: Float[Tensor, "latent"], count: int, chunks: int, block: int) -> list[Recollection]:
        """Find the closest moment of each of the `count` closest episodes."""
        count, frames = min(count, len(self.episodes)), 32 * count
        moments: dict[int, tuple[int, float]] = {}
        while len(moments) < count:
            rows, distances = self.nearest(latent, frames)
            owners = torch.searchsorted(self.starts, rows, right=True) - 1
            moments, frames = {}, 8 * frames
            for owner, row, distance in zip(owners.tolist(), rows.tolist(), distances.tolist(), strict=True):
                moments.setdefault(owner, (row, distance))
        found = []
        for owner, (row, distance) in list(moments.items())[:count]:
            first, end = self.starts[owner : owner + 2].tolist()
            last = row + block * min(chunks, (end - 1 - row) // block)
            latents = self.latents[self.slots[row : last + 1 : block]].float()
            found.append(
                Recollection(int(self.episodes[owner]), row - first, distance, self.actions[row:last].clone(), latents)
            )
        return found

    def _closest_cells(self, latents: Tensor, count: int) -> Int[Tensor, "n count"]:
        return _closeness(latents, self.centres).topk(min(count, len(self.centres))).indices


def _closeness(points: Float[Tensor, "n latent"], centres: Float[Tensor, "cells latent"]) -> Float[Tensor, "n cells"]:
    """Rank the centres for each point as minus their distance would."""
    return torch.addmm(centres.square().sum(1), points, centres.T, beta=-0.5)


def assign(points: Tensor, centres: Tensor) -> Int[Tensor, "n"]:
    """It writes into one buffer, since small results between the large scratch tensors would fragment the heap."""
    cells = torch.empty(len(points), dtype=torch.long, device=points.device)
    for some, block in zip(cells.split(2048), points.split(2048), strict=True):
        some.copy_(_closeness(block, centres).max(1).indices)
    return cells


def k_means(points: Tensor, count: int) -> Float[Tensor, "count latent"]:
    sample = points[torch.randperm(len(points))[: 40 * count].to(points.device)]
    centres = sample[:count]
    for _ in range(6):
        cells = assign(sample, centres)
        sizes = torch.bincount(cells, minlength=count)[:, None]
        centres = torch.where(sizes > 0, torch.zeros_like(centres).index_add_(0, cells, sample) / sizes, centres)
    return centres
