"""The task of reaching an observation, and the costs that score trajectories against its latent. Lower is better."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from plannable.heads.distances import TRM, Reach, ShortTRM, ShuffledTRM, TaskDistance
from plannable.runtime.errors import require
from plannable.tasks.base import Task
from plannable.world.world_model import WorldModel

Latents = Float[Tensor, "problems samples horizon latent"]
Costs = Float[Tensor, "problems samples"]
Cost = Callable[[Latents, Float[Tensor, "problems latent"]], Costs]
Distance = Callable[[Float[Tensor, "*batch latent"], Float[Tensor, "*batch latent"]], Float[Tensor, "*batch"]]
Residuals = Float[Tensor, "problems samples residuals"]  # whose squares sum to a multiple of the cost

DISTANCES = {kind.name: kind for kind in (Reach, TRM, TaskDistance, ShuffledTRM, ShortTRM)}
COSTS = ("latent", "closest", "trm", "hybrid", "reach", "task", "trm_shuffled", "trm_short", "hybrid_shuffled")


@dataclass(frozen=True)
class GoalObservation(Task):
    """It is what `agent.reset(observation)` asks for. The goal is that observation's latent."""

    cost: Cost
    is_place = True

    def score(self, model: WorldModel, trajectories: Latents, goal: Float[Tensor, "problems latent"]) -> Costs:
        return self.cost(trajectories, goal)

    def is_met(self, model: WorldModel, summaries: Tensor, goal: Tensor) -> Bool[Tensor, "problems"]:
        return model.is_near(summaries, goal)


def squared_distance(latents: Tensor, goals: Tensor) -> Tensor:
    return (latents - goals).square().sum(-1)


@dataclass(frozen=True)
class Terminal:
    """It measures from where a plan ends."""

    distance: Distance

    def __call__(self, latents: Latents, goal: Float[Tensor, "problems latent"]) -> Costs:
        return self.distance(latents[:, :, -1], goal[:, None])

    def residuals(self, latents: Latents, goal: Tensor) -> Residuals:
        if self.distance is squared_distance and type(self) is Terminal:
            return latents[:, :, -1] - goal[:, None]
        return self(latents, goal).sqrt()[..., None]


@dataclass(frozen=True)
class AlongPlan:
    """It averages the distance over a plan, which rewards getting there early and staying."""

    distance: Distance

    def __call__(self, latents: Latents, goal: Float[Tensor, "problems latent"]) -> Costs:
        return self.distance(latents, goal[:, None, None]).mean(-1)

    def residuals(self, latents: Latents, goal: Tensor) -> Residuals:
        return self.distance(latents, goal[:, None, None]).sqrt()


@dataclass(frozen=True)
class Arrival:
    """It averages the fewest steps that have remained so far, since momentum may carry a system past its goal."""

    reach: Reach

    def __call__(self, latents: Latents, goal: Float[Tensor, "problems latent"]) -> Costs:
        return self.residuals(latents, goal).square().mean(-1)

    def residuals(self, latents: Latents, goal: Tensor) -> Residuals:
        changes = torch.nn.functional.pad(latents.diff(dim=2), (0, 0, 1, 0), value=torch.nan)
        return self.reach(latents, goal[:, None, None], changes).cummin(-1).values.sqrt()


class Closest(Terminal):
    """It measures at a plan's closest approach, since systems with momentum cannot rest on every goal."""

    def __call__(self, latents: Latents, goal: Float[Tensor, "problems latent"]) -> Costs:
        return self.distance(latents, goal[:, None, None]).amin(-1)


@dataclass(frozen=True)
class Hybrid:
    """It adds two costs, each z-scored within a problem's candidates."""

    first: Cost
    second: Cost
    weight: float = 1.0

    def __call__(self, latents: Latents, goal: Float[Tensor, "problems latent"]) -> Costs:
        return _z_score(self.first(latents, goal)) + self.weight * _z_score(self.second(latents, goal))

    def residuals(self, latents: Latents, goal: Tensor) -> Residuals:
        """Each cost is relative to its present value, since one plan has no z-score."""
        first, second = (cost(latents, goal).sqrt() for cost in (self.first, self.second))
        return torch.stack([first / first.detach(), self.weight**0.5 * second / second.detach()], -1)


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
    kind = DISTANCES[name]
    require(kind is not TaskDistance or kind in model.heads, "The cost 'task' needs `fit` on data that logs a state.")
    heads = (model.with_head(kind) if kind in (ShuffledTRM, ShortTRM) else model).heads  # controls are fitted on demand
    if kind is not Reach:
        return Terminal(heads[kind])
    return Arrival(heads[Reach]) if heads[Reach].sees_motion else AlongPlan(heads[Reach])
