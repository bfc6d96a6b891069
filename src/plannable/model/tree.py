"""Branching rollouts. The caller proposes and ranks the actions, so the model chooses none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from plannable.model.config import MAX_CHUNKS
from plannable.model.rollouts import HORIZON, STOPS, UNCERTAIN, Predicate, Trace
from plannable.model.state import State
from plannable.runtime.errors import require

MAX_NODES = 200_000

Propose = Callable[[State], Any]
"""From n states, raw action chunks with the best first: (n, options, block, A), or (options, block, A) for all."""


@dataclass(frozen=True)
class Tree:
    """A node is one predicted chunk. Nodes come in order of depth, and the start is not among them."""

    parent: Int[Tensor, "nodes"]  # -1 at depth 1
    depth: Int[Tensor, "nodes"]
    actions: Float[Tensor, "nodes block action"]
    latents: Float[Tensor, "nodes latent"]  # NaN where the model refuses
    epistemic: Float[Tensor, "nodes"]
    aleatoric: Float[Tensor, "nodes"]
    stop: np.ndarray  # why a leaf ends, and "" for a node that has children

    def __len__(self) -> int:
        return len(self.parent)

    def path(self, node: int) -> list[int]:
        """The nodes from depth 1 down to `node`."""
        return [] if node < 0 else [*self.path(int(self.parent[node])), node]


Expand = Callable[[State, int], tuple[Tensor, Trace, State]]
"""From n states at a depth: raw actions, their one-chunk trace and the states that follow, each for (n, k)."""


def grow(
    root: State, expand: Expand, depth: int, goal: Predicate | None, constraint: Predicate | None, ceiling: float
) -> Tree:
    frontier, device = State(root.latents[None], root.actions[None]), root.latents.device
    parents = torch.tensor([-1], device=device)
    inherited = torch.zeros(1, device=device)
    levels: list[tuple[Tensor, ...]] = []
    stops, total, depth = [], 0, min(depth, MAX_CHUNKS)
    for level in range(1, depth + 1):
        actions, trace, after = expand(frontier, level)
        events, k = trace.events(goal, constraint).flatten(), actions.shape[1]
        require(total + len(events) <= MAX_NODES, f"The tree would pass {MAX_NODES:,} nodes. Lower k or the depth.")
        doubt = torch.maximum(trace.doubt[..., 0], inherited[:, None]).flatten()
        refused = events == UNCERTAIN
        levels.append(
            (
                parents.repeat_interleave(k),
                torch.full_like(events, level),
                actions.flatten(0, 1),
                trace.latents.flatten(0, 2).masked_fill(refused[:, None], torch.nan),
                doubt * ceiling,
                trace.aleatoric.flatten().masked_fill(refused, torch.nan),
            )
        )
        growing = (events == HORIZON) & (level < depth)
        stops.append(np.where(growing.cpu().numpy(), "", STOPS[events.cpu().numpy()]))
        if not growing.any():
            break
        frontier = State(after.latents.flatten(0, 1)[growing], after.actions.flatten(0, 1)[growing])
        parents = total + growing.nonzero()[:, 0]
        inherited = doubt[growing]
        total = total + len(events)
    parent, depths, actions, latents, epistemic, aleatoric = map(torch.cat, zip(*levels, strict=True))
    return Tree(parent, depths, actions, latents, epistemic, aleatoric, np.concatenate(stops))
