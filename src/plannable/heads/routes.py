"""Routes over remembered frames, for goals that lie beyond any rollout, as in SoRB (Eysenbach et al., 2019).

Landmarks are real frames, spread evenly over all that the data visited, so that their number grows with its
dimensions. An edge exists only where a logged chunk led from one landmark's surroundings to another's, so a route
never crosses a gap that the data did not. The shortest routes to a goal are found when it is first asked for.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from torch import Tensor

from plannable.heads.base import Fitting, Head
from plannable.heads.distances import Reach
from plannable.heads.memory import assign
from plannable.heads.noise import Noise
from plannable.model.dynamics import State
from plannable.model.latent_model import LatentModel
from plannable.model.recipe import Options
from plannable.model.table import LatentTable

KEPT_GOALS = 1024
Ways = tuple[Float[np.ndarray, "landmarks"], Int[np.ndarray, "landmarks"]]
"""For each landmark, the steps to one goal or infinity, and the next landmark on the way or a negative number."""


class Routes(Head):
    name = "routes"
    landmarks: Tensor  # latents, and for a model with a history their changes over the chunk before
    edges: Tensor  # from one landmark to another
    steps: Tensor  # that an edge counts for
    spacing: Tensor  # the least distance between landmarks
    coarseness: Tensor  # the steps from a held-out frame to its landmark and back

    class Settings(Options):
        landmarks: int = 12_000  # at most
        frames_each: int = 10  # the fewest frames for each landmark
        transitions: int = 120_000
        spacing: float = 0.35  # of a typical chunk's movement
        leg: float = 2.5  # chunks to a subgoal
        last_resort: float = 200.0  # steps that an edge counts for if only former routes know of it
        tolerance: float = 2.0  # median errors of the predictor, beyond which a transition is in doubt
        doubt: float = 30.0  # chunks that it is charged for each typical movement that it is off by
        quantile: float = 0.95  # of those steps

    def __init__(self, settings: Settings, landmarks: int, width: int, latent: int, edges: int, block: int) -> None:
        super().__init__(settings, landmarks=landmarks, width=width, latent=latent, edges=edges, block=block)
        self.register_buffer("landmarks", torch.empty(landmarks, width))
        self.register_buffer("edges", torch.empty(2, edges, dtype=torch.int32))
        self.register_buffer("steps", torch.empty(edges))
        self.register_buffer("spacing", torch.zeros(()))
        self.register_buffer("coarseness", torch.zeros(()))
        self._graph: csr_array | None = None
        self._ways: dict[int, Ways] = {}

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self:
        former, block, reach = fitting.previous.get(cls), model.action_block, fitting.heads[Reach]
        latent, frames = model.config.latent, 1 + (reach.sees_motion and table.most_chunks(2) > 1)
        rows = table.windows(frames + 1, settings.transitions)
        before, after = (_points(table.state(rows[:, x : x + frames]), frames * latent) for x in (0, 1))
        chunks, charges = table.chunks(rows[:, -2]), _unexplained(model, table, rows, settings)
        noise, hazards = fitting.heads.get(Noise), torch.zeros_like(charges)
        if noise is not None:
            hazards = block * noise.hazard(before[:, :latent], chunks, model.recipe.planning).nan_to_num(0)

        def steps(source: Tensor, target: Tensor) -> Tensor:
            """After an update, few reports leave `reach` optimistic, and routes would follow its errors."""
            change = source[:, latent:] if frames > 1 else None
            return reach(source[:, :latent], target[:, :latent], change).clamp_min(block if former else 1)

        routes = cls.build(settings, before, after, latent, block, steps, former, hazards, charges)
        fresh = fitting.held.latents[fitting.held.windows(1, 2048)[:, 0]]
        nearest = routes.landmarks[assign(fresh, routes.landmarks[:, :latent]), :latent]
        routes.coarseness.copy_((reach(fresh, nearest) + reach(nearest, fresh)).quantile(settings.quantile))
        routes.figures = {"route_coarseness": float(routes.coarseness)}
        return routes

    @classmethod
    @torch.no_grad()
    def build(
        cls,
        settings: Settings,
        before: Float[Tensor, "n width"],
        after: Float[Tensor, "n width"],
        latent: int,
        block: int,
        steps: Callable[[Tensor, Tensor], Tensor],
        former: "Routes | None" = None,
        hazards: Float[Tensor, "n"] | None = None,
        charges: Float[Tensor, "n"] | None = None,
    ) -> Self:
        """Join transitions, which come in a random order.

        An edge counts for its `steps`, the mean of the `hazards` at its start and the least of its own `charges`.
        After a change of the world few reports may pass a bottleneck, so `former` routes join what they leave apart.
        """
        spacing = settings.spacing * (after - before).square().sum(1).mean().sqrt()
        landmarks = _spread(before, spacing, max(1, min(settings.landmarks, len(before) // settings.frames_each)))
        sources, count = assign(before, landmarks), len(landmarks)
        pairs, which = (sources * count + assign(after, landmarks)).unique(return_inverse=True)
        edges = torch.stack([pairs // count, pairs % count])
        weights = torch.cat([steps(*landmarks[some]) for some in edges.split(8192, 1)])
        if charges is not None:
            weights += weights.scatter_reduce(0, which, charges, "amin", include_self=False)
        if hazards is not None:
            weights += (hazards.new_zeros(count).index_add(0, sources, hazards) / sources.bincount(minlength=count))[
                edges[0]
            ]
        if former is not None and former.landmarks.shape[1] == landmarks.shape[1]:
            old = assign(former.landmarks, landmarks)[former.edges[:, former.steps <= 2 * block].long()].unique(dim=1)
            old = old[:, ~torch.isin(old[0] * count + old[1], pairs)]
            edges = torch.cat([edges, old], 1)
            weights = torch.cat([weights, weights.new_full(old.shape[1:], settings.last_resort)])
        routes = cls(settings, count, landmarks.shape[1], latent, len(weights), block).to(landmarks.device)
        routes.load_state_dict({"landmarks": landmarks, "edges": edges, "steps": weights, "spacing": spacing}, False)
        return routes

    @classmethod
    def from_table(cls, tensors: Mapping[str, Tensor], block: int) -> Self:
        """Up to format version 2, a model held the steps between every two landmarks. The short ones make the edges."""
        landmarks, table = tensors["landmarks"], tensors["steps"].float().fill_diagonal_(torch.inf)
        via = torch.stack([(row[:, None] + table).amin(0) for row in table])
        edges = (table.isfinite() & ((table <= 2 * block) | (table < 1.002 * via))).nonzero().T
        routes = cls(cls.Settings(), len(landmarks), landmarks.shape[1], landmarks.shape[1], edges.shape[1], block)
        routes.load_state_dict({"landmarks": landmarks, "edges": edges, "steps": table[*edges]}, False)
        return routes

    def ahead(
        self, state: State, goals: Float[Tensor, "n latent"], direct: Float[Tensor, "n"] | None = None
    ) -> tuple[Float[Tensor, "n latent"], Float[Tensor, "n"]]:
        """Find the next subgoal and the route's steps, or the goal and infinity if it is near or has no route.

        `direct` is an estimate of the steps to the goal. Where landmarks are coarse, each leg of a route is a detour,
        so one is taken only if it is longer than those detours can explain, and the estimate must be wrong.
        """
        leg, coarseness, chosen = self.settings.leg * self.shape["block"], float(self.coarseness), []
        totals = []
        estimates = [0.0] * len(goals) if direct is None else direct.tolist()
        starts = assign(_points(state, self.landmarks.shape[1]), self.landmarks).tolist()
        ends = assign(goals, self.landmarks[:, : goals.shape[1]]).tolist()
        places = self.landmarks[:, : goals.shape[1]].cpu().numpy()
        stride = float(self.spacing) / self.settings.spacing
        for here, there, estimate in zip(starts, ends, estimates, strict=True):
            steps, following = self.towards(there)
            total, aim = float(steps[here]), here
            if not max(1.5 * leg, (estimate + leg) * (coarseness / leg) ** 2) < total < np.inf:
                aim = -1
            # A route that first doubles back would leave an agent at rest heading for where it already is.
            while aim >= 0 and (total - steps[aim] < leg or np.linalg.norm(places[aim] - places[here]) < stride):
                aim = following[aim]
            chosen.append(max(aim, -1))
            totals.append(total if aim >= 0 else np.inf)
        index = torch.tensor(chosen, dtype=torch.long, device=goals.device)
        return torch.where(index[:, None] < 0, goals, self.landmarks[index, : goals.shape[1]]), goals.new_tensor(totals)

    def towards(self, landmark: int) -> Ways:
        """A goal shows no motion, so it is reached at any landmark that differs from this one in little else."""
        if (ways := self._ways.get(landmark)) is None:
            if self._graph is None:  # It is reversed, so a predecessor in it is what follows.
                shape = (len(self.landmarks),) * 2
                self._graph = csr_array((self.steps.cpu().double().numpy(), self.edges.flip(0).cpu().numpy()), shape)
            places = self.landmarks[:, : self.shape["latent"]]
            ends = ((places - places[landmark]).norm(dim=1) <= self.spacing).nonzero()[:, 0].cpu().numpy()
            steps, following, _ = dijkstra(self._graph, indices=ends, return_predecessors=True, min_only=True)
            if len(self._ways) >= KEPT_GOALS:
                self._ways = {}
            self._ways[landmark] = ways = steps.astype(np.float32), following
        return ways


def _unexplained(model: LatentModel, table: LatentTable, rows: Int[Tensor, "n frames"], settings: Any) -> Tensor:
    """Where something is hidden for a moment, its latent jumps. Routes would take that for a way through a wall."""
    predicted = [model.predict(table.state(x[:, :-1]), table.chunks(x[:, -2:-1]))[:, 0] for x in rows.split(2048)]
    before, after = table.latents[rows[:, -2]], table.latents[rows[:, -1]]
    errors, is_passive = (torch.cat(predicted) - after).norm(dim=1), table.is_passive[rows[:, 0]]
    usual = (
        errors.where(is_passive, torch.nan)
        .nanmedian()
        .where(is_passive, errors.where(~is_passive, torch.nan).nanmedian())
    )
    movement = (after - before).square().sum(1).mean().sqrt() + 1e-9
    return settings.doubt * table.block * (errors - settings.tolerance * usual).relu() / movement


def _points(state: State, width: int) -> Float[Tensor, "n width"]:
    """A state with no history is taken to be at rest."""
    return torch.cat([state.summary, state.change.nan_to_num(0)], -1)[:, :width]


def _spread(points: Float[Tensor, "n width"], spacing: Tensor, most: int) -> Float[Tensor, "landmarks width"]:
    """Take each point that lies at least `spacing` from those before it, until there are enough."""
    kept = points[:1]
    for block in points.split(512):
        block = block[(block - kept[assign(block, kept)]).norm(dim=1) > spacing]
        kept = torch.cat([kept, block[~(torch.cdist(block, block) <= spacing).tril(-1).any(1)]])
        if len(kept) >= most:
            break
    return kept[:most]
