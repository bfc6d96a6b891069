"""An agent that plans well through a distorted chart which cannot be removed."""

import copy
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from plannable.heads.anchors import probe_points
from plannable.heads.distances import DistanceHead
from plannable.heads.memory import Memory
from plannable.model.layers import mlp
from plannable.model.trainer import Losses, Objective, Trainer
from plannable.planning.guard import Chart, Similarity, check_networks
from plannable.planning.strategies import Planning, defaults
from plannable.policy.agent import Agent
from plannable.runtime.errors import DistortedHandOff, require
from plannable.runtime.progress import Budget, silent
from plannable.tasks.observation import make_cost
from plannable.world.world_model import WorldModel

STEPS, BATCH, ANCHORS = 1500, 1024, 32_768
SHELLS = 256
JITTER = 0.03  # of a latent's deviation, since predictions stray from remembered frames
UNEXPLAINED = 0.05  # the most of the variance that a repair may leave


class _Reader(nn.Module):
    """Reads charted latents. It knows which shell each lies on, since that is all that a twist depends on."""

    def __init__(self, moved: Float[Tensor, "n latent"], points: Float[Tensor, "n latent"]) -> None:
        super().__init__()
        self.undo, latent = Similarity.between(moved, points), points.shape[1]
        self.edges = moved.norm(dim=1).quantile(torch.linspace(0, 1, SHELLS + 1, device=moved.device)[1:-1])
        self.unit = float(points.std())
        self.shells = nn.Embedding(SHELLS, 256)
        self.embed = nn.Linear(latent, 256)
        self.layers = mlp(256, 256, latent)
        for parameter in (self.shells.weight, *self.layers[-1].parameters()):
            nn.init.zeros_(parameter)

    def forward(self, moved: Float[Tensor, "*batch latent"]) -> Float[Tensor, "*batch latent"]:
        with torch.autocast(moved.device.type, enabled=False):
            guess = self.undo(moved)
            shell = self.shells(torch.bucketize(moved.norm(dim=-1), self.edges))
            return guess + self.unit * self.layers(F.silu(self.embed(guess / self.unit) * (1 + shell)))


class _Realign(Objective):
    def __init__(self, chart: Chart, points: Float[Tensor, "n latent"]) -> None:
        super().__init__()
        self.points = points + JITTER * points.std() * torch.randn_like(points)
        self.moved = chart(self.points).float()
        self.reader = _Reader(self.moved, self.points).to(points.device)

    def pick(self) -> tuple[Tensor, Tensor]:
        rows = torch.randint(len(self.points), (BATCH,), device=self.points.device)
        return self.reader(self.moved[rows]), self.points[rows]

    def forward(self) -> Losses:
        return {"unexplained": F.mse_loss(*self.pick()) / self.points.var(0).mean()}


class _Refit(_Realign):
    """Train the cost's own input layer, and its heads if it has any, to give the trusted costs between anchors."""

    def __init__(self, chart: Chart, points: Tensor, model: WorldModel, cost: str) -> None:
        super().__init__(chart, points)
        copies: dict[int, Any] = {}
        self.trusted = make_cost(cost, model)
        self.cost = copy.deepcopy(self.trusted, copies)
        self.heads = nn.ModuleList(x for x in copies.values() if isinstance(x, DistanceHead)).requires_grad_()

    def forward(self) -> Losses:
        read, points = (x.view(32, -1, 1, x.shape[1]) for x in self.pick())
        with torch.no_grad():
            wanted = self.trusted(points[:, 1:], points[:, 0, 0])
        missed = F.mse_loss(self.cost(read[:, 1:], read[:, 0, 0]), wanted) / wanted.var()
        return {"unexplained": missed, "anchors": F.mse_loss(read, points) / self.points.var(0).mean()}


def repair(
    model: WorldModel,
    chart: Chart,
    method: Literal["realign", "refit"] = "realign",
    cost: str | None = None,
    planner: Planning = None,
    **options: Any,
) -> Agent:
    """`realign` learns the way back from the chart to the anchors. `refit` trains the cost in the chart as well."""
    require(method in ("realign", "refit"), f"There is no repair '{method}'. Choose realign or refit.")
    check_networks(model)
    cost = cost or defaults(model)[1]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        with torch.no_grad():
            points = probe_points(model.heads[Memory], ANCHORS)[: ANCHORS + ANCHORS // 8]
            objective = _Realign(chart, points) if method == "realign" else _Refit(chart, points, model, cost)
        Trainer(objective, 3e-3, 0.0, 0).finish(Budget(STEPS), method, silent)
        left = float(objective.requires_grad_(False)()["unexplained"])
    if not left < UNEXPLAINED:
        raise DistortedHandOff(
            f"The chart loses too much for a repair: {left:.0%} of the variance stays unexplained.", "Remove it."
        )
    repaired = objective.cost if isinstance(objective, _Refit) else cost
    return Agent(model, repaired, planner, chart=lambda z: objective.reader(chart(z).float()), guard=False, **options)
