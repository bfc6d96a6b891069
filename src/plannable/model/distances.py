"""Learned distances from a latent to a goal latent, in environment steps."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from plannable.model.layers import ResidualMLP, mlp


class DistanceHead(nn.Module):
    """An MLP on `[z, goal, z - goal, |z - goal|]`. Nothing makes it symmetric."""

    unit: Tensor

    def __init__(self, latent: int, hidden: int = 256, depth: int = 0, unit: float = 1.0) -> None:
        super().__init__()
        self.spec = {"latent": latent, "hidden": hidden, "depth": depth}
        body = ResidualMLP(4 * latent, hidden, depth, hidden) if depth else mlp(4 * latent, hidden, hidden)
        self.hidden, self.out = nn.Sequential(body, nn.SiLU()), nn.Linear(hidden, 1)
        self.register_buffer("unit", torch.tensor(unit))  # the steps that an output of 1 stands for

    def forward(
        self, latents: Float[Tensor, "*#batch latent"], goals: Float[Tensor, "*#batch latent"]
    ) -> Float[Tensor, "*batch"]:
        latents, goals = torch.broadcast_tensors(latents, goals)
        gap = latents - goals
        hidden = self.hidden(torch.cat([latents, goals, gap, gap.abs()], -1))
        with torch.autocast(hidden.device.type, enabled=False):  # bfloat16 would round to whole steps
            return F.softplus(self.out(hidden.float())[..., 0]) * self.unit
