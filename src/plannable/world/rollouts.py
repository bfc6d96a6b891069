"""Rollouts and trees of them: where a predicted trajectory stops, and why. The caller chooses every action."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from plannable.heads.decoder import Readings
from plannable.model.dynamics import State
from plannable.model.layers import Latent, Trajectory
from plannable.model.recipe import MAX_CHUNKS
from plannable.runtime.errors import require

Predicate = Callable[[Latent], Bool[Tensor, "*batch"]]

STOPS = np.array(["horizon", "goal", "constraint", "uncertain"])  # where several hold, the last one counts
HORIZON, GOAL, CONSTRAINT, UNCERTAIN = range(4)


@dataclass(frozen=True)
class Rollout:
    """Past the chunks that are in distribution, `latents` and `aleatoric` are NaN."""

    latents: Trajectory
    epistemic: Float[Tensor, "*batch chunks"]  # never falls along a trajectory
    aleatoric: Float[Tensor, "*batch chunks"]  # the variance of each step's outcome, per latent dimension
    steps: Any  # chunks in distribution: an int, or for a batch a tensor
    stop: Any  # one of STOPS, or for a batch an array of them
    ceiling: float  # of `epistemic`
    illustrative: Float[Tensor, "*batch all_chunks latent"] | None = None  # on request: unmasked and unchecked


@dataclass(frozen=True)
class Trace:
    """Predictions before any masking."""

    before: Trajectory  # where each chunk begins
    latents: Trajectory
    ood_score: Float[Tensor, "*batch chunks"]  # epistemic uncertainty over its ceiling
    aleatoric: Float[Tensor, "*batch chunks"]
    points: int  # at which a constraint is checked along a chunk

    def events(self, goal: Predicate | None, constraint: Predicate | None) -> Int[Tensor, "*batch chunks"]:
        """Give what each chunk runs into, as an index of STOPS. HORIZON means nothing."""
        events = torch.zeros_like(self.ood_score, dtype=torch.long)
        if goal is not None:
            events.masked_fill_(holds(goal, self.latents), GOAL)
        if constraint is not None:
            points = on_the_way(self.before, self.latents, self.points)
            events.masked_fill_(holds(constraint, points.flatten(-3, -2)).view(points.shape[:-1]).any(-1), CONSTRAINT)
        return events.masked_fill_(self.ood_score > 1, UNCERTAIN)

    def cut(self, goal: Predicate | None, constraint: Predicate | None, ceiling: float) -> Rollout:
        """A goal or a constraint is met by a prediction in distribution, whereas a refused chunk is none."""
        events = self.events(goal, constraint)
        clear = (events == HORIZON).cumprod(-1).sum(-1)
        stop = events.gather(-1, clear.clamp_max(events.shape[-1] - 1)[..., None])[..., 0]
        steps = clear + ((stop == GOAL) | (stop == CONSTRAINT))
        hidden = torch.arange(events.shape[-1], device=events.device) >= steps[..., None]
        return Rollout(
            self.latents.masked_fill(hidden[..., None], torch.nan),
            self.ood_score * ceiling,
            self.aleatoric.masked_fill(hidden, torch.nan),
            steps if steps.ndim else int(steps),
            STOPS[stop.cpu().numpy()] if stop.ndim else str(STOPS[int(stop)]),
            ceiling,
        )


def on_the_way(before: Tensor, after: Latent, count: int) -> Float[Tensor, "*batch points latent"]:
    """Space points evenly along each chunk, with its end but not its start. The model predicts only the ends."""
    shares = torch.arange(1, count + 1, device=after.device)[:, None] / count
    return torch.lerp(before[..., None, :].to(after.dtype), after[..., None, :], shares.to(after.dtype))


def holds(predicate: Predicate, latents: Trajectory) -> Bool[Tensor, "*batch chunks"]:
    """Ask a user's predicate about one chunk of every trajectory at a time."""
    answers = [torch.as_tensor(predicate(step), device=latents.device) for step in latents.unbind(-2)]
    require(
        answers[0].shape == latents.shape[:-2] and answers[0].dtype == torch.bool,
        f"A goal or constraint must map latents (..., {latents.shape[-1]}) to booleans (...), but for the batch "
        f"{tuple(latents.shape[:-2])} it gave {answers[0].dtype} {tuple(answers[0].shape)}.",
    )
    return torch.stack(answers, -1)


@dataclass(frozen=True)
class Forecast:
    """By modality, per chunk, in the sensors' own units. Whatever the rollout refuses is NaN."""

    low: Readings
    median: Readings
    high: Readings
    rollout: Rollout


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
        """Give the nodes from depth 1 down to `node`."""
        return [] if node < 0 else [*self.path(int(self.parent[node])), node]


Expand = Callable[[State, int], tuple[Tensor, Trace, State]]
"""From n states at a depth: raw actions, their one-chunk trace and the states that follow, each for (n, k)."""


def grow(
    root: State, expand: Expand, depth: int, goal: Predicate | None, constraint: Predicate | None, ceiling: float
) -> Tree:
    frontier, device = root.map(lambda x: x[None]), root.summary.device
    parents = torch.tensor([-1], device=device)
    inherited = torch.zeros(1, device=device)
    levels: list[tuple[Tensor, ...]] = []
    stops, total, depth = [], 0, min(depth, MAX_CHUNKS)
    for level in range(1, depth + 1):
        actions, trace, after = expand(frontier, level)
        events, k = trace.events(goal, constraint).flatten(), actions.shape[1]
        require(total + len(events) <= MAX_NODES, f"The tree would pass {MAX_NODES:,} nodes. Lower k or the depth.")
        ood_score = torch.maximum(trace.ood_score[..., 0], inherited[:, None]).flatten()
        refused = events == UNCERTAIN
        latents = trace.latents.flatten(0, 2).masked_fill(refused[:, None], torch.nan)
        uncertainties = ood_score * ceiling, trace.aleatoric.flatten().masked_fill(refused, torch.nan)
        places = parents.repeat_interleave(k), torch.full_like(events, level)
        levels.append((*places, actions.flatten(0, 1), latents, *uncertainties))
        growing = (events == HORIZON) & (level < depth)
        stops.append(np.where(growing.cpu().numpy(), "", STOPS[events.cpu().numpy()]))
        if not growing.any():
            break
        frontier = after.map(lambda x: x.flatten(0, 1))[growing]
        parents = total + growing.nonzero()[:, 0]
        inherited = ood_score[growing]
        total = total + len(events)
    parent, depths, actions, latents, epistemic, aleatoric = map(torch.cat, zip(*levels, strict=True))
    return Tree(parent, depths, actions, latents, epistemic, aleatoric, np.concatenate(stops))
