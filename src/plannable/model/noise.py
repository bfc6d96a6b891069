"""Aleatoric uncertainty: a Gaussian around each prediction, with a low-rank plus diagonal covariance.

Latents lie on a thin manifold, and the low-rank part keeps sampled futures near it.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from plannable.model.layers import mlp

HIDDEN, RANK, DROPOUT = 128, 4, 0.1


class NoiseHead(nn.Module):
    """It also predicts the step itself, under dropout, so that its masks have something to disagree on."""

    unit: Tensor  # the deviation that an output of 1 stands for

    def __init__(self, latent: int, chunk: int) -> None:
        super().__init__()
        self.spec = {"latent": latent, "chunk": chunk}
        self.body = mlp(latent + chunk, HIDDEN, HIDDEN).append(nn.SiLU())
        self.spread = nn.Linear(HIDDEN, (1 + RANK) * latent)
        self.change = nn.Linear(HIDDEN, latent)
        self.register_buffer("unit", torch.ones(()))

    def forward(
        self, latents: Float[Tensor, "*batch latent"], chunks: Float[Tensor, "*batch chunk"]
    ) -> Float[Tensor, "*batch hidden"]:
        return self.body(torch.cat([latents, chunks], -1))

    def covariance(
        self, features: Tensor
    ) -> tuple[Float[Tensor, "*batch latent"], Float[Tensor, "*batch rank latent"]]:
        """The deviation of each dimension's own noise, and the factors that the dimensions share."""
        outputs = self.spread(features).float().unflatten(-1, (1 + RANK, -1))
        return self.unit * (outputs[..., 0, :].clamp(-6, 6) - 1).exp(), self.unit * outputs[..., 1:, :]

    def variance(self, features: Tensor) -> Float[Tensor, "*batch"]:
        """Of the next latent, per dimension."""
        own, factors = self.covariance(features)
        return (own.square() + factors.square().sum(-2)).mean(-1)

    def sample(self, features: Tensor, normal: Float[Tensor, "*#batch latent+rank"]) -> Float[Tensor, "*batch latent"]:
        own, factors = self.covariance(features)
        return own * normal[..., RANK:] + (factors * normal[..., :RANK, None]).sum(-2)

    def negative_log_likelihood(
        self, features: Tensor, residuals: Float[Tensor, "*batch latent"]
    ) -> Float[Tensor, "*batch"]:
        """Up to a constant. It whitens one factor at a time, so it needs no matrix inverse."""
        own, factors = self.covariance(features)
        rest = torch.cat([factors, residuals[..., None, :]], -2) / own[..., None, :]
        log_scale = own.log().sum(-1)
        for _ in range(RANK):
            factor, rest = rest[..., :1, :], rest[..., 1:, :]
            gain = 1 + factor.square().sum(-1, keepdim=True)
            rest = rest - factor * (rest * factor).sum(-1, keepdim=True) / (gain + gain.sqrt())
            log_scale = log_scale + gain.log()[..., 0, 0] / 2
        return log_scale + rest.square().sum((-2, -1)) / 2

    def disagreement(self, features: Tensor) -> Float[Tensor, "*batch"]:
        """The variance of the predicted step over all dropout masks. The last layer is linear, so this is exact."""
        return (features.square() * self.change.weight.square().mean(0)).sum(-1) * DROPOUT / (1 - DROPOUT)
