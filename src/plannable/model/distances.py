"""Learned distances from a latent to a goal latent, in environment steps."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from plannable.model.layers import mlp


class DistanceHead(nn.Module):
    """An MLP on `[z, goal, z - goal, |z - goal|]`. Nothing makes it symmetric."""

    unit: Tensor

    def __init__(self, latent: int, hidden: int = 256, unit: float = 1.0) -> None:
        super().__init__()
        self.spec = {"latent": latent, "hidden": hidden}
        self.layers = mlp(4 * latent, hidden, hidden, 1)
        self.register_buffer("unit", torch.tensor(unit))  # the steps that an output of 1 stands for

    def forward(
        self, latents: Float[Tensor, "*#batch latent"], goals: Float[Tensor, "*#batch latent"]
    ) -> Float[Tensor, "*batch"]:
        latents, goals = torch.broadcast_tensors(latents, goals)
        gap = latents - goals
        hidden = self.layers[:-1](torch.cat([latents, goals, gap, gap.abs()], -1))
        # In bfloat16 the output would round to whole steps, so the last layer stays in float32.
        last = self.layers[-1]
        assert isinstance(last, nn.Linear)
        return F.softplus((hidden * last.weight[0]).sum(-1) + last.bias) * self.unit
