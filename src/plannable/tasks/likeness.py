"""Find the remembered frames that have what some examples have in common."""

import functools

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.heads.memory import Memory
from plannable.heads.noise import Noise
from plannable.model.recipe import PLACES
from plannable.world.world_model import WorldModel


def nearest_places(
    model: WorldModel, latents: Float[Tensor, "n latent"], gaps: Float[Tensor, "n values"], mismatch: Float[Tensor, "n"]
) -> Float[Tensor, "places latent+1"]:
    """Take the latents of least mismatch, and move each by what a local linear fit says would close its `gaps`."""
    near = mismatch.topk(min(8 * PLACES, len(latents)), largest=False).indices
    around, gaps = latents[near], gaps[near]
    centred = gaps - gaps.mean(0)
    gram = centred.T @ centred / len(near)
    ridge = (1e-2 * gram.trace() / len(gram) + 1e-8) * torch.eye(len(gram), device=gram.device)
    moves = -gaps[:PLACES] @ torch.linalg.solve(gram + ridge, centred.T @ around / len(near))
    stride = model.heads[Noise].shape["stride"]
    shortfalls = model.action_block * moves.square().mean(1, keepdim=True).sqrt() / stride
    return torch.cat([around[:PLACES] + moves, shortfalls - shortfalls.min()], 1)


class Likeness:
    def __init__(self, model: WorldModel) -> None:
        self._model = model

    @functools.cached_property
    def latents(self) -> Tensor:
        return self._model.heads[Memory].latents.float()

    def places(self, examples: Tensor) -> Tensor:
        return torch.nn.functional.pad(examples, (0, 1))
