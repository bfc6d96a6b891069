"""Costs score predicted trajectories against a goal latent. Lower is better."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.model.world_model import WorldModel
from plannable.planning.problem import Costs, Latents
from plannable.runtime.errors import require

Cost = Callable[[Latents, Float[Tensor, "problems latent"]], Costs]
Distance = Callable[[Float[Tensor, "*batch latent"], Float[Tensor, "*batch latent"]], Float[Tensor, "*batch"]]
Residuals = Float[Tensor, "problems samples residuals"]  # whose squares sum to a multiple of the cost

COSTS = ("latent", "closest", "trm", "hybrid", "reach", "task", "trm_shuffled", "trm_short", "hybrid_shuffled")


def squared_distance(latents: Tensor, goals: Tensor) -> Tensor:
    return (latents - goals).square().sum(-1)


@dataclass(frozen=True)
class Terminal:
    """The distance from where a plan ends."""

    distance: Distance

    def __call__(self, latents: Latents, goal: Float[Tensor, "problems latent"]) -> Costs:
        return self.distance(latents[:, :, -1], goal[:, None])

    def residuals(self, latents: Latents, goal: Tensor) -> Residuals:
        if self.distance is squared_distance:
            return latents[:, :, -1] - goal[:, None]
        return self(latents, goal).sqrt()[..., None]


@dataclass(frozen=True)
class AlongPlan:
    """The mean distance over a plan, which rewards getting there early and staying."""

    distance: Distance

    def __call__(self, latents: Latents, goal: Float[Tensor, "problems latent"]) -> Costs:
        return self.distance(latents, goal[:, None, None]).mean(-1)

    def residuals(self, latents: Latents, goal: Tensor) -> Residuals:
        return self.distance(latents, goal[:, None, None]).sqrt()


@dataclass(frozen=True)
class Closest:
    """The distance at a plan's closest approach, for systems with momentum, which cannot rest on every goal."""

    distance: Distance

    def __call__(self, latents: Latents, goal: Float[Tensor, "problems latent"]) -> Costs:
        return self.distance(latents, goal[:, None, None]).amin(-1)

    def residuals(self, latents: Latents, goal: Tensor) -> Residuals:
        return self(latents, goal).sqrt()[..., None]


@dataclass(frozen=True)
class Hybrid:
    """The sum of two costs, each z-scored within a problem's candidates."""

    first: Cost
    second: Cost
    weight: float = 1.0

    def __call__(self, latents: Latents, goal: Float[Tensor, "problems latent"]) -> Costs:
        return _z_score(self.first(latents, goal)) + self.weight * _z_score(self.second(latents, goal))

    def residuals(self, latents: Latents, goal: Tensor) -> Residuals:
        """Each cost relative to its present value, since one plan has no z-score."""
        first, second = (cost(latents, goal).sqrt() for cost in (self.first, self.second))
        return torch.stack([first / first.detach(), self.weight**0.5 * second / second.detach()], -1)


@dataclass(frozen=True)
class CVaR:
    """The mean of a cost over the worst `share` of each candidate's sampled futures. A share of 1 is risk-neutral."""

    cost: Cost
    share: float

    def __call__(self, futures: Float[Tensor, "problems samples futures horizon latent"], goal: Tensor) -> Costs:
        costs = self.cost(futures.flatten(1, 2), goal).unflatten(1, futures.shape[1:3])
        return costs.topk(math.ceil(self.share * costs.shape[-1])).values.mean(-1)


def residuals_of(cost: Cost, latents: Latents, goal: Tensor) -> Residuals:
    """A cost that offers none counts as one."""
    if hasattr(cost, "residuals"):
        return cost.residuals(latents, goal)
    return torch.nn.functional.softplus(cost(latents, goal)).sqrt()[..., None]


def _z_score(costs: Costs) -> Costs:
    fixed = costs.detach()  # through these statistics, the gradients of a batch would cancel
    return (costs - fixed.mean(1, keepdim=True)) / (fixed.std(1, keepdim=True, correction=0) + 1e-6)


def make_cost(name: str, model: WorldModel) -> Cost:
    require(name in COSTS, f"There is no cost '{name}'. Choose from {', '.join(COSTS)}.")
    if name in ("latent", "closest"):
        return (Terminal if name == "latent" else Closest)(squared_distance)
    if name.startswith("hybrid"):
        return Hybrid(make_cost("latent", model), make_cost(name.replace("hybrid", "trm"), model))
    require(name != "task" or name in model.fitted, "The cost 'task' needs `fit` on data that logs a state.")
    return (AlongPlan if name == "reach" else Terminal)(model.part(name))
