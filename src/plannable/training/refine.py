"""Rollout training of the predictor alone, on frozen latents: no pixels, so steps are cheap."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plannable.model.predictor import Predictor
from plannable.training.loop import Losses, Objective
from plannable.training.table import LatentTable, draw

CHUNKS = 5


class RolloutObjective(Objective):
    def __init__(
        self, predictor: Predictor, table: LatentTable, batch: int, chunks: int = CHUNKS, priority: Tensor | None = None
    ) -> None:
        """Windows are drawn in proportion to the `priority` of their first rows, if there is one."""
        super().__init__()
        self.predictor, self.table, self.batch = predictor, table, batch
        self.chunks = table.most_chunks(chunks if chunks == 1 else max(chunks, predictor.config.history + 2))
        self.starts = table.acted_starts(self.chunks)
        if priority is not None:
            self.starts = self.starts[torch.multinomial(priority[self.starts], 200_000, replacement=True)]
        self.nulls = batch // 8 if table.is_passive.any() else 0  # enough to keep that token up
        self.any_starts = table.starts(self.chunks) if self.nulls else self.starts

    def forward(self) -> Losses:
        starts = torch.cat([draw(self.any_starts, self.nulls), draw(self.starts, self.batch - self.nulls)])
        rows = self.table.window(starts, self.chunks + 1)
        latents, chunks = self.table.latents[rows], self.table.chunks(rows[:, :-1])
        chunks[: self.nulls] = torch.nan
        losses = {"rollout": F.mse_loss(self.predictor.rollout(latents[:, :1], chunks), latents[:, 1:])}
        known = self.predictor.config.history
        if 1 < known <= self.chunks:
            losses["with_history"] = F.mse_loss(self.predictor.rollout(latents[:, :known], chunks), latents[:, known:])
        return losses
