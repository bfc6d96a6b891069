"""What the logged behaviour did next, given where it was and where it was some steps later.

It describes the data. Planners may draw proposals from it, but it chooses nothing.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from plannable.model.layers import ResidualMLP

MODES = 6
LONGEST_GAP = 100  # steps


class ActionPrior(nn.Module):
    """A mixture of Gaussians over the next normalised chunk."""

    def __init__(self, latent: int, chunk: int, width: int, depth: int) -> None:
        super().__init__()
        self.spec = {"latent": latent, "chunk": chunk, "width": width, "depth": depth}
        self.hidden = ResidualMLP(3 * latent + 3, width, depth, MODES * (2 * chunk + 1))

    def forward(
        self,
        latents: Float[Tensor, "*#batch latent"],
        goals: Float[Tensor, "*#batch latent"],
        steps: Float[Tensor, "*batch"],
    ) -> tuple[Float[Tensor, "*batch modes"], Float[Tensor, "*batch modes chunk"], Float[Tensor, "*batch modes chunk"]]:
        """Each mode's log weight, mean and deviation, for a goal that is `steps` away."""
        latents = latents.expand(*steps.shape, -1)
        goals = goals.expand(*steps.shape, -1)
        steps = steps.clamp(1, LONGEST_GAP)
        time = torch.stack([steps / 25 - 2, steps.log() - 3, 5 / steps.clamp_min(2)], -1)
        outputs = self.hidden(torch.cat([latents, goals, goals - latents, time], -1)).float().unflatten(-1, (MODES, -1))
        means, spreads = outputs[..., 1:].chunk(2, -1)
        return outputs[..., 0].log_softmax(-1), means, F.softplus(spreads) + 0.1

    def negative_log_likelihood(
        self, latents: Tensor, goals: Tensor, steps: Tensor, chunks: Tensor
    ) -> Float[Tensor, "*batch"]:
        """Per dimension of the chunk, up to a constant."""
        weights, means, spreads = self(latents, goals, steps)
        fits = -(((chunks[..., None, :] - means) / spreads).square() / 2 + spreads.log()).mean(-1)
        # A chunk's actions are far from independent, so they count as a few observations rather than many.
        return -(weights + 4 * fits).logsumexp(-1) / 4
