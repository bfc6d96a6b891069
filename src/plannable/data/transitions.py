"""What a robot did and what followed, as latents. These records need no torch, so that a client can make them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int, Shaped

DIVERGENT, ANOMALOUS = 1.7, 3.0  # surprises: one normal transition in 50 passes the first, and one in 1,000 the second

Frames = Mapping[str, Shaped[np.ndarray, "block+1 ..."]]


@dataclass(frozen=True)
class Trail:
    """Latents a chunk apart, oldest first, and the raw actions between them."""

    latents: Float[np.ndarray, "*batch frames latent"]
    actions: Float[np.ndarray, "*batch frames-1 block action"]

    @property
    def latent(self) -> Float[np.ndarray, "*batch latent"]:
        return self.latents[..., -1, :]

    def __getitem__(self, rows: np.ndarray) -> "Trail":
        return Trail(self.latents[rows], self.actions[rows])

    def after(
        self, chunk: Float[np.ndarray, "*batch block action"], latent: Float[np.ndarray, "*batch latent"]
    ) -> "Trail":
        latents = np.concatenate([self.latents, latent[..., None, :]], -2, dtype=np.float32)
        return Trail(latents, np.concatenate([self.actions, chunk[..., None, :, :]], -3, dtype=np.float32))

    def last(self, frames: int) -> "Trail":
        dropped = max(0, self.latents.shape[-2] - frames)
        return Trail(self.latents[..., dropped:, :], self.actions[..., dropped:, :, :])


@dataclass(frozen=True)
class Transitions:
    """In each trail the last chunk is the transition (z, a, z′). Earlier ones are its history."""

    encoder: str  # the fingerprint under which the latents were made
    episodes: Sequence[str]
    steps: Int[np.ndarray, "n"]  # chunks since the episode began
    trails: Trail  # with one batch axis
    observations: Sequence[Frames] | None = None  # of the whole chunk, with both ends
    surprise: Float[np.ndarray, "n"] | None = None


class Sink(Protocol):
    """Where an agent reports: a ledger, a fleet or a server's client."""

    def submit(self, transitions: Transitions) -> object: ...
