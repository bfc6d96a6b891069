"""Draws what a latent stands for. It is for people to look at, and no planner uses it."""

import torch
from jaxtyping import Float, UInt8
from torch import Tensor, nn

from plannable.model.layers import mlp

LARGEST = 48  # pixels a side


class Painter(nn.Module):
    background: Tensor
    scale: Tensor  # the grey levels that an output of 1 stands for

    def __init__(self, latent: int, size: int) -> None:
        super().__init__()
        self.spec = {"latent": latent, "size": size}
        self.layers = mlp(latent, 256, 128, 3 * size * size)
        self.register_buffer("background", torch.zeros(size, size, 3))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, latents: Float[Tensor, "*batch latent"]) -> UInt8[Tensor, "*batch size size 3"]:
        """A latent that the model refused to predict is black."""
        frames = self.background + self.scale * self.layers(latents).unflatten(-1, self.background.shape)
        return frames.nan_to_num(0).round().clamp(0, 255).to(torch.uint8)
