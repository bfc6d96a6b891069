"""Routes over remembered frames, for goals that lie beyond any rollout, as in SoRB (Eysenbach et al., 2019).

Landmarks are real frames. An edge exists only where a logged chunk led from one landmark's
surroundings to another's, so a route never crosses a gap that the data did not.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.sparse.csgraph import dijkstra
from torch import Tensor

from plannable.heads.base import Fitting, Head
from plannable.heads.distances import Reach
from plannable.heads.memory import assign, k_means
from plannable.model.latent_model import LatentModel
from plannable.model.recipe import Options
from plannable.model.table import LatentTable


class Routes(Head):
    name = "routes"
    landmarks: Tensor
    steps: Tensor  # along the shortest route from one landmark to another, or infinity
    subgoals: Tensor  # the landmark to head for on that route, or -1 for the goal itself

    class Settings(Options):
        landmarks: int = 512
        frames_each: int = 20  # the fewest frames for each landmark
        leg: float = 2.5  # chunks to a subgoal
        last_resort: float = 200.0  # steps that an edge counts for if only former routes know of it

    def __init__(self, settings: Settings, landmarks: int, latent: int) -> None:
        super().__init__(settings, landmarks=landmarks, latent=latent)
        self.register_buffer("landmarks", torch.empty(landmarks, latent))
        self.register_buffer("steps", torch.empty(landmarks, landmarks, dtype=torch.float16))
        self.register_buffer("subgoals", torch.empty(landmarks, landmarks, dtype=torch.int16))

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self:
        former, block = fitting.previous.get(cls), model.action_block

        def steps(source: Tensor, target: Tensor) -> Tensor:
            """After an update, few reports leave `reach` optimistic, and routes would follow its errors."""
            return fitting.heads[Reach](source, target).clamp_min(block if former else 0)

        return cls.build(settings, table.latents, table.starts(1), block, steps, former)

    @classmethod
    @torch.no_grad()
    def build(
        cls,
        settings: Settings,
        latents: Float[Tensor, "frames latent"],
        starts: Int[Tensor, "n"],
        block: int,
        reach: Callable[[Tensor, Tensor], Tensor],
        former: "Routes | None" = None,
    ) -> Self:
        """`starts` are the rows that a whole chunk follows.

        After a change of the world few reports may pass a bottleneck, so `former` routes join what they leave apart.
        """
        sample = latents[:: len(latents) // 20_000 + 1]
        wanted, leg = max(1, min(settings.landmarks, len(latents) // settings.frames_each)), settings.leg * block
        landmarks = sample[assign(k_means(latents, wanted), sample).unique()]
        cells, count = assign(latents, landmarks), len(landmarks)
        pairs = (cells[starts] * count + cells[starts + block]).unique()
        source, target = pairs // count, pairs % count
        weights = np.zeros((count, count))
        if former is not None:
            before, after = assign(former.landmarks, landmarks)[(former.steps <= block).nonzero()].T.cpu()
            weights[before, after] = settings.last_resort
        weights[source.cpu(), target.cpu()] = reach(landmarks[source], landmarks[target]).clamp_min(1).cpu()
        # On the reversed graph, a predecessor is what follows: following[i, j] comes after i on the way to j.
        steps, following = (x.T for x in dijkstra(weights.T, return_predecessors=True))
        here, goal = np.indices(steps.shape)
        subgoals, far = here, np.isfinite(steps) & (steps > 1.5 * leg)
        while (short := far & (steps[here, subgoals] < leg)).any():
            subgoals = np.where(short, following[subgoals, goal], subgoals)
        routes = cls(settings, count, latents.shape[1]).to(latents.device)
        tables = {"steps": torch.tensor(steps), "subgoals": torch.tensor(np.where(far, subgoals, -1))}
        routes.load_state_dict({"landmarks": landmarks, **tables})
        return routes

    def forward(
        self, latents: Float[Tensor, "n latent"], goals: Float[Tensor, "n latent"]
    ) -> Float[Tensor, "n latent"]:
        """Find the next subgoal from where each agent really is, or the goal itself if it is near or has no route."""
        index = self.subgoals[assign(latents, self.landmarks), assign(goals, self.landmarks)].long()
        return torch.where(index[:, None] < 0, goals, self.landmarks[index])
