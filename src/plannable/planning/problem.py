"""What planners take and return. They see tensors and callables, and nothing of pixels or files."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.model.recipe import MAX_CHUNKS
from plannable.runtime.errors import require, require_positive
from plannable.tasks.observation import Costs, Latents

Candidates = Float[Tensor, "problems samples horizon chunk"]
Plans = Float[Tensor, "problems horizon chunk"]
Dynamics = Callable[[tuple[Tensor, ...], Candidates], Latents]


@dataclass(frozen=True)
class Problem:
    """A batch of planning problems. A chunk is `block` actions, each within `low` and `high`."""

    start: tuple[Tensor, ...]  # whatever `dynamics` starts from, each with the problems on its first axis
    goal: Float[Tensor, "problems latent"]
    dynamics: Dynamics
    cost: Callable[[Latents, Float[Tensor, "problems latent"]], Costs]
    low: Float[Tensor, "action"]
    high: Float[Tensor, "action"]
    block: int = 1
    discrete: bool = False  # each action is then one-hot
    rows: int = 4096  # candidates that are rolled out at once, which bounds memory
    penalty: Callable[[tuple[Tensor, ...], Candidates, Latents], Costs] | None = None  # added to the cost
    unit: Float[Tensor, "problems 1 1 1"] | float = 1.0  # of a sampling planner's first deviation

    @property
    def bounds(self) -> tuple[Float[Tensor, "chunk"], Float[Tensor, "chunk"]]:
        return self.low.repeat(self.block), self.high.repeat(self.block)

    def first_guess(self, horizon: int, guess: Tensor | None) -> Plans:
        return self.goal.new_zeros(len(self.goal), horizon, self.block * len(self.low)) if guess is None else guess

    def groups(self, rows_each: int) -> Iterator[tuple[slice, "Problem"]]:
        """Give the problems, as many at a time as fit in `rows`."""
        size = max(1, self.rows // rows_each)
        size = math.ceil(len(self.goal) / math.ceil(len(self.goal) / size))  # even sizes share their kernels
        for first in range(0, len(self.goal), size):
            some = slice(first, first + size)
            yield some, replace(self, start=tuple(x[some] for x in self.start), goal=self.goal[some])

    def predict(self, candidates: Candidates) -> Latents:
        pieces = candidates.chunk(math.ceil(candidates.shape[:2].numel() / self.rows), 1)
        return concatenate([self.dynamics(self.start, piece) for piece in pieces], 1)

    def score(self, candidates: Candidates, latents: Latents | None = None) -> Costs:
        """A candidate whose cost is not a number ranks last. `latents` are their predictions, if those are known."""
        groups = self.groups(candidates.shape[1])
        costs = [group._total(candidates[some], None if latents is None else latents[some]) for some, group in groups]
        return concatenate(costs, 0).nan_to_num(torch.inf, torch.inf)

    def best(self, candidates: Candidates, latents: Latents | None = None) -> Plans:
        return candidates.take_along_dim(self.score(candidates, latents).argmin(1)[:, None, None, None], 1)[:, 0]

    def _total(self, candidates: Candidates, latents: Latents | None) -> Costs:
        latents = self.predict(candidates) if latents is None else latents
        costs = self.cost(latents, self.goal)
        return costs + self.penalty(self.start, candidates, latents) if self.penalty else costs


def within_reach(
    candidates: Candidates,
    last: Float[Tensor, "problems action"] | None = None,
    max_change: Float[Tensor, "problems action"] | None = None,
) -> Candidates:
    """Follow each candidate from the `last` action, changing by at most `max_change` a step. Gradients pass through."""
    if last is None or max_change is None:
        return candidates
    steps, last, max_change = [], last[:, None], max_change[:, None]
    for wanted in candidates.detach().flatten(2).unflatten(2, (-1, last.shape[-1])).unbind(2):
        steps.append(last := wanted.clamp(last - max_change, last + max_change))
    limited = torch.stack(steps, 2).view_as(candidates)
    return limited + (candidates - candidates.detach()) if candidates.requires_grad else limited


def one_hot_of(scores: Float[Tensor, "*batch block choices"]) -> Float[Tensor, "*batch chunk"]:
    """Give the chunk that takes each step's highest-scoring choice."""
    return torch.zeros_like(scores).scatter_(-1, scores.argmax(-1, keepdim=True), 1).flatten(-2)


def concatenate(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


@dataclass(frozen=True)
class Plan:
    actions: Float[Tensor, "problems horizon chunk"]


class Planner(Protocol):
    @property
    def horizon(self) -> int:
        """Chunks in a plan."""

    def plan(self, problem: Problem, generator: torch.Generator | None = None, guess: Plans | None = None) -> Plan:
        """Search, starting from `guess` if there is one."""


def check_settings(horizon: int, **positive: float) -> None:
    require_positive(horizon=horizon, **positive)
    require(horizon <= MAX_CHUNKS, f"The horizon is {horizon} chunks, but no planner looks past {MAX_CHUNKS}.")
