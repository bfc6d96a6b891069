"""Planners that differentiate through the rollout. Discrete actions are relaxed, then rounded."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.planning.problem import Candidates, Plan, Plans, Problem, check_settings, concatenate, one_hot_of
from plannable.tasks.observation import residuals_of


@dataclass(frozen=True)
class GradientDescent:
    """It runs projected Adam (Kingma and Ba, 2015) from several starts at once."""

    samples: int = 8
    iterations: int = 20
    horizon: int = 3
    learning_rate: float = 0.4  # at first; it falls linearly

    def __post_init__(self) -> None:
        check_settings(self.horizon, samples=self.samples, iterations=self.iterations, rate=self.learning_rate)

    def plan(self, problem: Problem, generator: torch.Generator | None = None, guess: Plans | None = None) -> Plan:
        guess = problem.first_guess(self.horizon, guess)
        shape = (len(guess), self.samples, self.horizon, 1, len(problem.low))
        noise = torch.randn(shape, generator=generator, device=guess.device).repeat(1, 1, 1, problem.block, 1)
        noise[:, 0] = 0
        candidates = _project(problem, guess[:, None] + noise.flatten(-2))
        optimiser = torch.optim.Adam([candidates], betas=(0.8, 0.9))
        for step in range(self.iterations):
            groups = problem.groups(self.samples)
            candidates.grad = concatenate([_gradient(group, candidates[some]) for some, group in groups], 0)
            optimiser.param_groups[0]["lr"] = self.learning_rate * (1 - step / self.iterations)
            optimiser.step()
            candidates.copy_(_project(problem, candidates))
        return Plan(problem.best(_rounded(problem, candidates)))


@dataclass(frozen=True)
class GaussNewton:
    """It runs Gauss–Newton with the damping of Levenberg (1944), and keeps the best of a ladder of dampings.

    It needs the cost as a sum of squares, from the cost's `residuals`. Any other cost counts as one residual.
    """

    iterations: int = 6
    horizon: int = 3
    dampings: tuple[float, ...] = (1e-4, 1e-3, 1e-2, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)  # times the mean curvature

    def __post_init__(self) -> None:
        check_settings(self.horizon, iterations=self.iterations, damping=min(self.dampings))

    def plan(self, problem: Problem, generator: torch.Generator | None = None, guess: Plans | None = None) -> Plan:
        current = _project(problem, problem.first_guess(self.horizon, guess)[:, None])
        width = _residuals(next(problem.groups(problem.rows))[1], current[:1]).shape[-1]
        for _ in range(self.iterations):
            steps = [self._steps(group, current[some], width) for some, group in problem.groups(width)]
            trials = _project(problem, current + concatenate(steps, 0))
            current = problem.best(torch.cat([current, trials], 1))[:, None]
        return Plan(_rounded(problem, current)[:, 0])

    def _steps(self, problem: Problem, current: Candidates, width: int) -> Candidates:
        with torch.enable_grad():  # a copy of the plan per residual gives the Jacobian in one backward pass
            copies = current.repeat(1, width, 1, 1).requires_grad_()
            residuals = _residuals(problem, copies).diagonal(dim1=1, dim2=2)
            jacobian = torch.autograd.grad(residuals.sum(), copies)[0].nan_to_num(0, 0, 0).flatten(2)
        slope = (residuals.detach()[:, None] @ jacobian).view_as(current)
        low, high = problem.bounds
        free = ~(((current <= low) & (slope > 0)) | ((current >= high) & (slope < 0))).flatten(2)
        curvature = (jacobian * free).mT @ (jacobian * free)
        scale = curvature.diagonal(dim1=1, dim2=2).mean(1, keepdim=True) + 1e-12
        damping = (scale * scale.new_tensor(self.dampings))[..., None].expand(-1, -1, free.shape[-1])
        target = -(slope.flatten(2) * free)[..., None]
        steps = torch.linalg.solve_ex(curvature[:, None] + damping.diag_embed(), target).result
        return steps.nan_to_num(0, 0, 0).reshape(len(current), -1, *current.shape[2:])


def _residuals(problem: Problem, candidates: Candidates) -> Float[Tensor, "problems samples residuals"]:
    return residuals_of(problem.cost, problem.predict(candidates), problem.goal)


@torch.enable_grad()
def _gradient(problem: Problem, candidates: Candidates) -> Candidates:
    candidates = candidates.detach().requires_grad_()
    return torch.autograd.grad(problem.score(candidates).sum(), candidates)[0].nan_to_num(0, 0, 0)


def _project(problem: Problem, candidates: Candidates) -> Candidates:
    if not problem.discrete:
        return candidates.clamp(*problem.bounds)
    values = candidates.unflatten(-1, (problem.block, -1))  # onto the simplex
    counts = torch.arange(1, values.shape[-1] + 1, device=values.device)
    level = ((values.sort(descending=True).values.cumsum(-1) - 1) / counts).amax(-1, keepdim=True)
    return (values - level).relu().flatten(-2)


def _rounded(problem: Problem, candidates: Candidates) -> Candidates:
    return one_hot_of(candidates.unflatten(-1, (problem.block, -1))) if problem.discrete else candidates
