"""Where a predicted trajectory stops, and why. Open-loop rollouts, trees and planners all ask here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from plannable.runtime.errors import require

Predicate = Callable[[Float[Tensor, "*batch latent"]], Bool[Tensor, "*batch"]]

STOPS = np.array(["horizon", "goal", "constraint", "uncertain"])  # where several hold, the last one counts
HORIZON, GOAL, CONSTRAINT, UNCERTAIN = range(4)
POINTS = 10  # at which a constraint is checked along a chunk


@dataclass(frozen=True)
class Rollout:
    """Past the chunks that the model vouches for, `latents` and `aleatoric` are NaN."""

    latents: Float[Tensor, "*batch chunks latent"]
    epistemic: Float[Tensor, "*batch chunks"]  # never falls along a trajectory
    aleatoric: Float[Tensor, "*batch chunks"]  # the variance of each step's outcome, per latent dimension
    steps: Any  # chunks that it vouches for: an int, or for a batch a tensor
    stop: Any  # one of STOPS, or for a batch an array of them
    ceiling: float  # of `epistemic`
    illustrative: Float[Tensor, "*batch all_chunks latent"] | None = None  # on request: unmasked, unvouched for


@dataclass(frozen=True)
class Trace:
    """Predictions before any masking."""

    before: Float[Tensor, "*batch chunks latent"]  # where each chunk begins
    latents: Float[Tensor, "*batch chunks latent"]
    doubt: Float[Tensor, "*batch chunks"]  # epistemic uncertainty over its ceiling
    aleatoric: Float[Tensor, "*batch chunks"]

    def events(self, goal: Predicate | None, constraint: Predicate | None) -> Int[Tensor, "*batch chunks"]:
        """What each chunk runs into, as an index of STOPS. HORIZON means nothing."""
        events = torch.zeros_like(self.doubt, dtype=torch.long)
        if goal is not None:
            events.masked_fill_(holds(goal, self.latents), GOAL)
        if constraint is not None:
            points = on_the_way(self.before, self.latents)
            events.masked_fill_(holds(constraint, points.flatten(-3, -2)).view(points.shape[:-1]).any(-1), CONSTRAINT)
        return events.masked_fill_(self.doubt > 1, UNCERTAIN)

    def cut(self, goal: Predicate | None, constraint: Predicate | None, ceiling: float) -> Rollout:
        """A goal or a constraint is met by a vouched prediction, whereas a refused chunk is none."""
        events = self.events(goal, constraint)
        clear = (events == HORIZON).cumprod(-1).sum(-1)
        stop = events.gather(-1, clear.clamp_max(events.shape[-1] - 1)[..., None])[..., 0]
        steps = clear + ((stop == GOAL) | (stop == CONSTRAINT))
        hidden = torch.arange(events.shape[-1], device=events.device) >= steps[..., None]
        return Rollout(
            self.latents.masked_fill(hidden[..., None], torch.nan),
            self.doubt * ceiling,
            self.aleatoric.masked_fill(hidden, torch.nan),
            steps if steps.ndim else int(steps),
            STOPS[stop.cpu().numpy()] if stop.ndim else str(STOPS[int(stop)]),
            ceiling,
        )


def on_the_way(before: Tensor, after: Float[Tensor, "*batch latent"]) -> Float[Tensor, "*batch points latent"]:
    """Evenly spaced points along each chunk, with its end but without its start. The model predicts only the ends."""
    shares = torch.arange(1, POINTS + 1, device=after.device)[:, None] / POINTS
    return torch.lerp(before[..., None, :].to(after.dtype), after[..., None, :], shares.to(after.dtype))


def holds(predicate: Predicate, latents: Float[Tensor, "*batch chunks latent"]) -> Bool[Tensor, "*batch chunks"]:
    """Ask a user's predicate about one chunk of every trajectory at a time."""
    answers = [torch.as_tensor(predicate(step), device=latents.device) for step in latents.unbind(-2)]
    require(
        answers[0].shape == latents.shape[:-2] and answers[0].dtype == torch.bool,
        f"A goal or constraint must map latents (..., {latents.shape[-1]}) to booleans (...), but for the batch "
        f"{tuple(latents.shape[:-2])} it gave {answers[0].dtype} {tuple(answers[0].shape)}.",
    )
    return torch.stack(answers, -1)
