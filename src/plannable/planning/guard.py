"""Check the networks, and any latent transform before the cost, before anything acts on them.

A map between the two can be invertible, keep N(0, I) exactly, move points very little, and still change which
plan wins. So the networks that will run are compared with the model's anchors, and a transform must keep distances.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.heads.anchors import Anchors, probe_points
from plannable.heads.memory import Memory
from plannable.model.layers import Latent
from plannable.runtime.errors import DistortedHandOff
from plannable.tasks.observation import Cost, Costs, Latents, residuals_of
from plannable.world.world_model import WorldModel

Chart = Callable[[Latent], Latent]
"""Whatever is done to latents between the model and the cost."""

# Shares of a latent's length by which a point may move.
EXACT, ROUNDED = 2e-3, 1e-2  # under a chart in float32 (which a GPU may compute in TF32), and in bfloat16
NETWORK = 0.08  # through a whole network, on another device and at another precision


@dataclass(frozen=True)
class Similarity:
    """The rotation, scale and shift that comes closest to undoing a chart."""

    matrix: Float[Tensor, "latent latent"]
    offset: Float[Tensor, "latent"]

    @classmethod
    def between(cls, moved: Float[Tensor, "n latent"], points: Float[Tensor, "n latent"]) -> "Similarity":
        y, x = moved.cpu().double(), points.cpu().double()
        left, values, right = torch.linalg.svd((y - y.mean(0)).T @ (x - x.mean(0)))
        matrix = left @ right * values.sum() / (y - y.mean(0)).square().sum().clamp_min(1e-30)
        return cls(matrix.to(points), (x.mean(0) - y.mean(0) @ matrix).to(points))

    def __call__(self, latents: Latent) -> Latent:
        return latents.float() @ self.matrix + self.offset


@dataclass(frozen=True)
class Charted:
    """A cost that is handed its latents through a chart."""

    cost: Cost
    chart: Chart

    def __call__(self, latents: Latents, goal: Float[Tensor, "problems latent"]) -> Costs:
        return self.cost(self.chart(latents).float(), self.chart(goal).float())

    def residuals(self, latents: Latents, goal: Tensor) -> Tensor:
        return residuals_of(self.cost, self.chart(latents).float(), self.chart(goal).float())


@torch.no_grad()
def check_networks(model: WorldModel) -> None:
    """Models of format version 1 have no anchors until they are fitted again."""
    if (anchors := model.heads.get(Anchors)) is None:
        return
    state = model.begin(anchors.latents)
    found = {
        "encoder": (model.encoder(*anchors.inputs, present=anchors.present), anchors.latents),
        "predictor": (model.predict(state, anchors.chunks[:, None])[:, 0], anchors.predictions),
    }
    for name, (latents, trusted) in found.items():
        moved = _movement(latents, trusted)
        if not moved.max() <= NETWORK:
            raise DistortedHandOff(
                f"The {name} is not the one that this model was fitted with: it moves {(~(moved <= NETWORK)).sum()} "
                f"of {len(moved)} anchors, by up to {moved.max():.0%} of a latent's length.",
                "Load the model again, or if the change is meant, save it and run `plannable fit MODEL DATA`.",
                "changed predictor" if name == "predictor" else "twisted hand-off",
            )


@torch.no_grad()
def checked_chart(model: WorldModel, chart: Chart) -> Chart:
    """Give the chart with its rotation, scale and shift undone, since learned costs know only the model's own axes."""
    points = probe_points(model.heads[Memory])
    moved = chart(points.clone())
    if moved.shape != points.shape or not moved.isfinite().all():
        raise DistortedHandOff(
            f"A chart must map latents (..., {points.shape[1]}) to finite ones of the same shape.", "Mend or remove it."
        )
    undo = Similarity.between(moved, points)
    left = _movement(undo(moved), points)
    tolerance = ROUNDED if torch.equal(moved.float(), moved.bfloat16().float()) or moved.itemsize < 4 else EXACT
    if left.max() <= tolerance:
        return lambda latents: undo(chart(latents))
    raise DistortedHandOff(
        f"The transform before the cost distorts latents: {_cause(points, moved.float(), left, tolerance)}. Distances "
        f"between anchors change, and {(left > tolerance).float().mean():.1%} of them move, by up to {left.max():.1%} "
        "of a latent's length.",
        "Remove the chart, or let `plannable.repair` realign it or refit the cost.",
    )


def _movement(found: Float[Tensor, "n latent"], trusted: Float[Tensor, "n latent"]) -> Float[Tensor, "n"]:
    lengths = trusted.norm(dim=1)
    return (found.float() - trusted).norm(dim=1) / lengths.clamp_min(lengths.median() + 1e-12)


def _cause(points: Tensor, moved: Tensor, left: Tensor, tolerance: float) -> str:
    shells = points.square().sum(1)
    if ((moved.norm(dim=1) - shells.sqrt()).abs() <= tolerance * shells.max().sqrt()).all():
        worst = shells[left >= left.max() / 2]
        return f"it is twisted radially, most where ‖z‖² lies between {worst.min():.3g} and {worst.max():.3g}"
    inputs = torch.cat([points, torch.ones_like(points[:, :1])], 1).cpu().double()
    linear = inputs @ torch.linalg.lstsq(inputs, moved.cpu().double(), driver="gelsd").solution
    is_linear = _movement(linear.to(moved), moved).max() <= tolerance
    return "it stretches some directions more than others" if is_linear else "it bends the latent space"
