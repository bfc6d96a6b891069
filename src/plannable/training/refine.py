"""Rollout training of the predictor alone, on frozen latents: no pixels, so steps are cheap."""

import torch
import torch.nn.functional as F

from plannable.model.predictor import Predictor
from plannable.training.loop import Losses, Objective
from plannable.training.table import LatentTable, draw

CHUNKS = 5


class RolloutObjective(Objective):
    def __init__(self, predictor: Predictor, table: LatentTable, batch: int) -> None:
        super().__init__()
        self.predictor, self.table, self.batch = predictor, table, batch
        self.chunks = table.most_chunks(max(CHUNKS, predictor.config.history + 2))
        self.starts = table.starts(self.chunks)
        acted = self.starts[~table.is_passive[self.starts]]
        self.acted = acted if len(acted) else self.starts

    def forward(self) -> Losses:
        anywhere = self.batch // 8  # enough to keep up the null action
        starts = torch.cat([draw(self.starts, anywhere), draw(self.acted, self.batch - anywhere)])
        rows = self.table.window(starts, self.chunks + 1)
        latents, chunks = self.table.latents[rows], self.table.chunks(rows[:, :-1])
        losses = {"rollout": F.mse_loss(self.predictor.rollout(latents[:, :1], chunks), latents[:, 1:])}
        known = self.predictor.config.history
        if 1 < known <= self.chunks:
            losses["with_history"] = F.mse_loss(self.predictor.rollout(latents[:, :known], chunks), latents[:, known:])
        return losses
