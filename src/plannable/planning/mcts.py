"""Monte Carlo tree search over chunks, by UCT (Kocsis and Szepesvári, 2006), batched over problems.

A node is a prefix of a plan. Expanding it proposes children, completes each with a tail, and
predicts and scores those plans as any other planner would. The model is deterministic, so a node's
value is the best cost found below it, not the mean.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from plannable.planning.problem import Candidates, Plan, Plans, Problem, check_settings, one_hot_of


@dataclass(frozen=True)
class MCTS:
    simulations: int = 12  # expansions
    children: int = 16  # per expansion
    horizon: int = 3
    exploration: float = 0.15  # the weight of the UCT bonus, against values scaled to [0, 1]

    def __post_init__(self) -> None:
        check_settings(self.horizon, simulations=self.simulations, children=self.children)

    def plan(self, problem: Problem, generator: torch.Generator | None = None, guess: Tensor | None = None) -> Plan:
        guess = problem.first_guess(self.horizon, guess)
        count = len(guess)
        size = 1 + self.simulations * self.children
        device = guess.device
        each = torch.arange(count, device=device)
        plans = guess[:, None].repeat(1, size, 1, 1)  # the best plan through each node
        values = torch.full((count, size), torch.inf, device=device)
        visits = torch.ones(count, size, device=device)
        parents = torch.full((count, size), -1, device=device)
        depths = torch.zeros(count, size, dtype=torch.long, device=device)
        widths = torch.zeros_like(visits)  # how often each node has been expanded
        for first in range(1, size, self.children):
            path = self._descend(values, visits, parents, widths)
            node, new = path[-1], slice(first, first + self.children)
            depth = depths[each, node]
            candidates = self._propose(problem, plans[each, node], depth, widths[each, node], generator)
            plans[:, new], values[:, new] = candidates, problem.score(candidates)
            parents[:, new], depths[:, new] = node[:, None], depth[:, None] + 1
            widths[each, node] += 1
            value, best = values[:, new].min(1)
            on_path = torch.zeros_like(parents, dtype=torch.bool).scatter_(1, torch.stack(path, 1), True)
            improved = on_path & (value[:, None] <= values)
            plans = torch.where(improved[..., None, None], candidates[each, best, None], plans)
            values, visits = torch.where(improved, value[:, None], values), visits + on_path
        return Plan(plans[:, 0])

    def _descend(
        self, values: Tensor, visits: Tensor, parents: Tensor, widths: Tensor
    ) -> list[Int[Tensor, "problems"]]:
        """Follow UCT from the root, and stop where progressive widening allows more children."""
        finite = values.masked_fill(values.isinf(), torch.nan)
        best = values[:, :1]
        scaled = ((values - best) / (finite.nanmedian(1, keepdim=True).values - best + 1e-12)).nan_to_num(1e9, 1e9)
        node = torch.zeros_like(parents[:, :1])
        path = [node[:, 0]]
        for _ in range(self.horizon - 1):
            seen = visits.gather(1, node)
            bonus = self.exploration * (seen.log() / visits).sqrt()
            child = (scaled - bonus).masked_fill(parents != node, torch.inf).argmin(1, keepdim=True)
            node = torch.where(widths.gather(1, node).square() < seen, node, child)
            path.append(node[:, 0])
        return path

    def _propose(
        self, problem: Problem, best: Plans, depth: Tensor, width: Tensor, generator: torch.Generator | None
    ) -> Candidates:
        """Keep the prefix and vary the next chunk. Half of the children carry that change on through the tail."""
        shape = (len(best), self.children, 2, problem.block, len(problem.low))
        common, own = torch.randn(shape, generator=generator, device=best.device).unbind(2)
        noise = (common[:, :, :1] + 0.3 * own)[:, :, None]
        step = (torch.arange(self.horizon, device=best.device) - depth[:, None])[:, None]
        carries = torch.arange(self.children, device=best.device)[:, None] % 2 == 1
        changed = ((step == 0) | ((step > 0) & carries))[..., None]
        if problem.discrete:
            settled = one_hot_of(best.unflatten(-1, (problem.block, -1)))
            return torch.where(changed, one_hot_of(noise), settled[:, None])
        # The first child repeats the best plan. The others range from fine to coarse, and grow finer with visits.
        scales = torch.linspace(0, 1.6, self.children, device=best.device) / (1 + width[:, None] / 2)
        return (best[:, None] + changed * noise.flatten(-2) * scales[..., None, None]).clamp(*problem.bounds)
