"""Plans drawn from the action prior, by following it in imagination."""

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.model.state import State
from plannable.model.world_model import WorldModel
from plannable.planning.planners import Strategy
from plannable.planning.problem import Candidates, one_hot_of

NOISE = 0.75  # of a mode's own deviation


def propose(
    model: WorldModel,
    state: State,
    goal: Float[Tensor, "problems latent"],
    strategy: Strategy,
    generator: torch.Generator,
) -> Candidates:
    """The first sample takes the likeliest mode at each step. The others draw one, and allow more or less time."""
    prior = model.part("prior")
    codec = model.codec
    goal = goal[:, None]
    state = state.unsqueeze()
    samples, horizon = strategy.proposals, strategy.horizon
    free = (torch.arange(samples, device=goal.device) > 0)[:, None]
    patience = 1 + (strategy.patience - 1) * torch.where(
        free[:, 0], torch.linspace(0, 1, samples, device=goal.device), 0.5
    )
    steps = model.part("reach")(state.latent, goal) * patience
    low, high = codec.bounds()
    chunks = []
    for _ in range(horizon):
        weights, means, spreads = prior(state.latent, goal, steps.clamp_min(codec.block))
        gumbel = -torch.empty_like(weights).exponential_(generator=generator).log()
        mode = (weights + free * gumbel).argmax(-1)[..., None, None]
        mean, spread = (x.take_along_dim(mode, -2).reshape(*steps.shape, codec.block, -1) for x in (means, spreads))
        noise = torch.randn((*steps.shape, 1, len(low)), generator=generator, device=goal.device)
        actions = mean + NOISE * spread * free[..., None] * noise
        chunks.append(one_hot_of(actions) if codec.space.choices else actions.clamp(low, high).flatten(-2))
        latent = model.predict(state, chunks[-1][..., None, :])[..., 0, :]
        state = state.after(chunks[-1], latent, model.config.predictor.history)
        steps = steps - codec.block
    return torch.stack(chunks, 2)
