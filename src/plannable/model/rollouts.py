"""What a rollout returns."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True)
class Rollout:
    latents: Float[Tensor, "*batch chunks latent"]
