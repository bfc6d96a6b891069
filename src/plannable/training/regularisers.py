"""Terms that keep latents from collapsing. Each is a statistic of the global batch, over all ranks."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from plannable.runtime.ranks import from_first_rank, global_mean, world_size

KNOTS, REACH = 17, 3.0


def random_directions(latent: int, count: int, device: torch.device) -> Float[Tensor, "latent count"]:
    return from_first_rank(F.normalize(torch.randn(latent, count, device=device), dim=0))


def sigreg(latents: Float[Tensor, "n frames latent"], directions: Float[Tensor, "latent count"]) -> Float[Tensor, ""]:
    """The Epps–Pulley distance from N(0, 1) of each frame's projections, averaged over them."""
    t = torch.linspace(0, REACH, KNOTS, device=latents.device)[1:]  # at t = 0 the distance is zero
    gaussian = torch.exp(-t.square() / 2)
    with torch.autocast(latents.device.type, enabled=False):
        phases = (latents.float() @ directions)[..., None] * t
        real, imaginary = global_mean(torch.stack([phases.cos().mean(0), phases.sin().mean(0)]))
        distance = ((real - gaussian).square() + imaginary.square()) * gaussian
    trapezoid = (distance.sum(-1) - distance[..., -1] / 2) * REACH / (KNOTS - 1)
    return 2 * trapezoid.mean() * len(latents) * world_size()


def variance_covariance(
    latents: Float[Tensor, "groups n latent"], across_ranks: bool
) -> tuple[Float[Tensor, ""], Float[Tensor, ""]]:
    """VICReg's terms within each group: deviations short of 1, and correlation between dimensions."""
    average = global_mean if across_ranks else torch.clone
    with torch.autocast(latents.device.type, enabled=False):
        centred = latents - average(latents.mean(1, keepdim=True))
        covariance = average(centred.mT @ centred / latents.shape[1])
    variance = covariance.diagonal(dim1=1, dim2=2)
    off_diagonal = covariance.square().sum((1, 2)) - variance.square().sum(1)
    return F.relu(1 - (variance + 1e-4).sqrt()).mean(), off_diagonal.mean() / latents.shape[-1]
