"""What the model knows at one moment."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True)
class State:
    latents: Float[Tensor, "*batch frames latent"]  # oldest first, one chunk apart
    actions: Float[Tensor, "*batch frames-1 chunk"]  # the normalised chunks between them

    @property
    def latent(self) -> Float[Tensor, "*batch latent"]:
        return self.latents[..., -1, :]

    @property
    def batch(self) -> torch.Size:
        return self.latents.shape[:-2]

    def __getitem__(self, index: Tensor | slice | int) -> "State":
        return State(self.latents[index], self.actions[index])

    def after(
        self, chunk: Float[Tensor, "*batch chunk"], latent: Float[Tensor, "*batch latent"], history: int
    ) -> "State":
        """One chunk later, keeping at most `history` frames."""
        dropped = max(0, self.latents.shape[-2] + 1 - history)
        return State(
            join_time(self.latents, latent[..., None, :])[..., dropped:, :],
            join_time(self.actions, chunk[..., None, :])[..., dropped:, :],
        )

    def unsqueeze(self, count: int = 1) -> "State":
        """With `count` more batch axes at the end, which broadcast over candidates."""
        index = (..., *[None] * count, slice(None), slice(None))
        return State(self.latents[index], self.actions[index])


def join_time(*parts: Float[Tensor, "*#batch time width"]) -> Float[Tensor, "*batch total width"]:
    batch = np.broadcast_shapes(*(part.shape[:-2] for part in parts))  # torch's own is far slower
    return torch.cat([part.expand(*batch, -1, -1) for part in parts], -2)
