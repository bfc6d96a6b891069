"""What planners take and return. They see tensors and callables, and nothing of pixels or files."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.model.config import MAX_CHUNKS
from plannable.runtime.errors import require, require_positive

Candidates = Float[Tensor, "problems samples horizon chunk"]
Latents = Float[Tensor, "problems samples horizon latent"]
Costs = Float[Tensor, "problems samples"]


@dataclass(frozen=True)
class Problem:
    """A batch of planning problems. A chunk is `block` actions, each within `low` and `high`."""

    start: tuple[Tensor, ...]  # whatever `dynamics` starts from, each with the problems on its first axis
    goal: Float[Tensor, "problems latent"]
    dynamics: Callable[[tuple[Tensor, ...], Candidates], Latents]
    cost: Callable[[Latents, Float[Tensor, "problems latent"]], Costs]
    low: Float[Tensor, "action"]
    high: Float[Tensor, "action"]
    block: int = 1
    discrete: bool = False  # each action is then one-hot
    rows: int = 4096  # candidates that are rolled out at once, which bounds memory

    @property
    def bounds(self) -> tuple[Float[Tensor, "chunk"], Float[Tensor, "chunk"]]:
        return self.low.repeat(self.block), self.high.repeat(self.block)

    def predict(self, candidates: Candidates) -> Latents:
        problems, samples = candidates.shape[:2]
        if problems * samples <= self.rows:
            return self.dynamics(self.start, candidates)
        group, pieces = max(1, self.rows // samples), -(-samples // self.rows)
        return torch.cat(
            [
                torch.cat([self.dynamics(tuple(start), piece) for piece in some.chunk(pieces, 1)], 1)
                for some, *start in zip(*(x.split(group) for x in (candidates, *self.start)), strict=True)
            ]
        )

    def score(self, candidates: Candidates) -> Costs:
        """A candidate whose cost is not a number ranks last."""
        return self.cost(self.predict(candidates), self.goal).nan_to_num(torch.inf, torch.inf)


@dataclass(frozen=True)
class Plan:
    actions: Float[Tensor, "problems horizon chunk"]


class Planner(Protocol):
    @property
    def horizon(self) -> int:
        """Chunks in a plan."""

    def plan(
        self,
        problem: Problem,
        generator: torch.Generator | None = None,
        guess: Float[Tensor, "problems horizon chunk"] | None = None,
    ) -> Plan:
        """Search, starting from `guess` if there is one."""


def check_settings(horizon: int, **positive: float) -> None:
    require_positive(horizon=horizon, **positive)
    require(horizon <= MAX_CHUNKS, f"The horizon is {horizon} chunks, but no planner looks past {MAX_CHUNKS}.")
