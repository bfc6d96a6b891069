"""Epistemic uncertainty: how far a prediction strays from what the model has seen.

No one signal suffices. Dropout is *more* confident on unseen states, and distance in latent space
is blind to actions. So each signal is divided by its own limit from held-out episodes, and the
largest of those ratios counts. Above 1, the model refuses.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from plannable.model.memory import Memory
from plannable.model.noise import NoiseHead

SIGNALS = ("observed state", "predicted state", "action in this state", "dropout", "action range")
QUERY_VALUES = 4 << 20  # remembered numbers that one block of queries may read


class Uncertainty(nn.Module):
    limits: Tensor  # by signal
    radius: Tensor  # the squared distance at which a state is as foreign as an action one deviation away
    tried_range: Tensor  # the lowest and highest normalised action in the data
    roughest: Tensor  # the largest variance within a chunk in the data
    goal_radius: Tensor  # the squared distance within which a rollout has reached a goal

    def __init__(self, block: int, width: int) -> None:
        super().__init__()
        self.spec, self.block = {"block": block, "width": width}, block
        for name, shape in (
            ("limits", len(SIGNALS)),
            ("radius", ()),
            ("tried_range", (2, width)),
            ("roughest", ()),
            ("goal_radius", ()),
        ):
            self.register_buffer(name, torch.ones(shape))

    @property
    def ceiling(self) -> Float[Tensor, ""]:
        """Ratios are reported in the first signal's unit: squared distance per dimension from remembered data."""
        return self.limits[0]

    def steps(self, chunks: Float[Tensor, "*batch chunk"]) -> Float[Tensor, "*batch block width"]:
        return chunks.unflatten(-1, (self.block, -1))

    def roughness(self, chunks: Float[Tensor, "*batch chunk"]) -> Float[Tensor, "*batch"]:
        steps = self.steps(chunks)
        return (steps - steps.mean(-2, keepdim=True)).square().mean((-2, -1))

    def gaps(
        self,
        latents: Float[Tensor, "n q latent"],
        actions: Float[Tensor, "n q width"],
        around: Float[Tensor, "n m latent"],
        tried: Float[Tensor, "n m width"],
    ) -> Float[Tensor, "n q 2"]:
        """To the closest known state, and to the closest known pair of a state and a mean action."""
        states = _distances(latents, around)
        return torch.stack([states.amin(-1), (states / self.radius + _distances(actions, tried)).amin(-1)], -1)

    def remembered_gaps(
        self, memory: Memory, latents: Float[Tensor, "*batch latent"], actions: Tensor
    ) -> Float[Tensor, "*batch 2"]:
        size = max(1, QUERY_VALUES * (32 if latents.is_cuda else 1) // (200 * latents.shape[-1]))
        blocks = zip(*(x.reshape(-1, x.shape[-1]).split(size) for x in (latents, actions)), strict=True)
        gaps = [self.gaps(z[:, None], a[:, None], *memory.nearby(z)) for z, a in blocks]
        return torch.cat(gaps).reshape(*latents.shape[:-1], 2)

    def signals(
        self,
        memory: Memory,
        noise: NoiseHead,
        path: Float[Tensor, "*batch chunks+1 latent"],
        chunks: Float[Tensor, "*batch chunks chunk"],
    ) -> Float[Tensor, "*batch chunks signals"]:
        """`path` is the latent before the first chunk, then the prediction after each."""
        steps = self.steps(chunks)
        actions = steps.mean(-2)
        state, action = self.remembered_gaps(memory, path, torch.cat([actions, actions[..., -1:, :]], -2)).unbind(-1)
        beyond = (steps - steps.clamp(*self.tried_range)).square().amax((-2, -1))
        beyond = beyond + (self.roughness(chunks) - self.roughest).relu()
        dropout = noise.disagreement(noise(path[..., :-1, :], chunks))
        return torch.stack([state[..., :1].expand_as(beyond), state[..., 1:], action[..., :-1], dropout, beyond], -1)


def _distances(queries: Float[Tensor, "n q d"], keys: Float[Tensor, "n m d"]) -> Float[Tensor, "n q m"]:
    """Squared, per dimension."""
    if queries.shape[1] == 1:
        return torch.linalg.vector_norm(keys - queries, dim=-1)[:, None].square() / keys.shape[-1]
    return torch.cdist(queries, keys).square() / keys.shape[-1]
