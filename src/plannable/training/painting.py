"""Fit the painter to frames and their latents."""

import numpy as np
import torch
import torch.nn.functional as F

from plannable.data.images import resize
from plannable.data.modalities import is_image
from plannable.model.painter import LARGEST, Painter
from plannable.model.world_model import WorldModel
from plannable.training.loop import Losses, Objective
from plannable.training.table import LatentTable

FRAMES, BATCH = 4096, 64


class PainterObjective(Objective):
    def __init__(self, model: WorldModel, table: LatentTable, camera: str) -> None:
        super().__init__()
        size = min(LARGEST, model.config.modalities[camera][0])
        rows = table.windows(1, FRAMES)[:, 0]
        column = table.corpus.observations[camera]
        blocks = np.array_split(table.stored_rows(rows), 64)
        frames = [resize(torch.from_numpy(column.take(block)), size, size) for block in blocks if len(block)]
        self.latents, self.frames = table.latents[rows], torch.cat(frames).to(model.device)
        self.head = Painter(model.config.latent, size).to(model.device)
        self.head.background.copy_(self.frames[:512].float().mean(0))
        self.head.scale.copy_((self.frames[:512] - self.head.background).square().mean().sqrt() + 1)

    @classmethod
    def of(cls, model: WorldModel, table: LatentTable) -> "PainterObjective | None":
        """For the first camera whose frames are at hand."""
        for name, column in table.corpus.observations.items():
            if is_image(column.row_shape) and (filmed := table.having([name])):
                return cls(model, filmed, name)
        return None

    def forward(self) -> Losses:
        rows = torch.randint(len(self.frames), (BATCH,), device=self.frames.device)
        target = (self.frames[rows] - self.head.background) / self.head.scale
        return {"pixels": F.mse_loss(self.head.layers(self.latents[rows]), target.flatten(1))}
