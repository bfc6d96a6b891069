"""Draw what a latent stands for. It is for people to look at, and no planner uses it."""

from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

from plannable.data.episode import is_image
from plannable.data.images import fitted_size, resize
from plannable.heads.base import Fitting, Head, Trained
from plannable.model.latent_model import LatentModel
from plannable.model.layers import mlp
from plannable.model.table import LatentTable
from plannable.model.trainer import Losses, Objective


class ImageDecoder(Head):
    name, needs_actions = "image_decoder", False
    background: Tensor
    scale: Tensor  # the grey levels that an output of 1 stands for

    class Settings(Trained):
        batch: int = 64
        learning_rate: float = 3e-3
        hidden: tuple[int, ...] = (256, 128)
        largest: int = 48  # pixels along the longer side
        frames: int = 4096

    def __init__(self, settings: Settings, latent: int, size: int, width: int | None = None) -> None:
        super().__init__(settings, latent=latent, size=size, width=(width := width or size))
        self.layers = mlp(latent, *settings.hidden, 3 * size * width)
        self.register_buffer("background", torch.zeros(size, width, 3))
        self.register_buffer("scale", torch.ones(()))

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self | None:
        """It draws the first camera whose frames are at hand."""
        columns = table.corpus.observations
        camera = next((name for name, x in columns.items() if is_image(x.row_shape) and table.having([name])), None)
        if camera is None or not (filmed := table.having([camera])):
            return None
        height, width = model.config.modalities[camera][:2]
        size, rows = fitted_size(height, width, settings.largest), filmed.windows(1, settings.frames)[:, 0]
        blocks = [block for block in np.array_split(filmed.stored_rows(rows), 64) if len(block)]
        frames = torch.cat([resize(torch.from_numpy(columns[camera].take(x)), *size) for x in blocks]).to(model.device)
        head = cls(settings, model.config.latent, *size).to(model.device)
        head.background.copy_(frames[:512].float().mean(0))
        head.scale.copy_((frames[:512] - head.background).square().mean().sqrt() + 1)
        fitting.train(ImageObjective(head, filmed.latents[rows], frames))
        return head

    def forward(self, latents: Float[Tensor, "*batch latent"]) -> UInt8[Tensor, "*batch size size 3"]:
        """A latent that the model refused to predict is black."""
        frames = self.background + self.scale * self.layers(latents).unflatten(-1, self.background.shape)
        return frames.nan_to_num(0).round().clamp(0, 255).to(torch.uint8)


class ImageObjective(Objective):
    def __init__(self, head: ImageDecoder, latents: Tensor, frames: UInt8[Tensor, "n size size 3"]) -> None:
        super().__init__()
        self.head, self.latents, self.frames = head, latents, frames

    def forward(self) -> Losses:
        rows = torch.randint(len(self.frames), (self.head.settings.batch,), device=self.frames.device)
        target = (self.frames[rows] - self.head.background) / self.head.scale
        return {"pixels": F.mse_loss(self.head.layers(self.latents[rows]), target.flatten(1))}
