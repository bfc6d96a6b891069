"""A search whose winner the model has to vouch for.

It searches as if the model knew everything, and then checks the winner. Only if the model refuses
that plan does it pay for a second, short search that checks every candidate.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plannable.model.rollouts import Predicate, holds
from plannable.model.state import State, join_time
from plannable.model.world_model import WorldModel
from plannable.planning.costs import Cost, CVaR
from plannable.planning.planners import Strategy
from plannable.planning.policy import Plans, problem_of
from plannable.planning.problem import Candidates, Costs, Latents
from plannable.planning.proposals import propose
from plannable.planning.sampling import SamplingPlanner
from plannable.runtime.errors import require
from plannable.runtime.graphs import graphed

STATUSES = np.array(["ok", "uncertain", "constraint"])
CAREFUL_ITERATIONS, CAREFUL_SAMPLES = 2, 64
REFUSAL_PENALTY, VIOLATION_PENALTY = 1e3, 1e5  # far above any cost, so they rank first
LEAP, LEAP_PENALTY = 1.2, 2.0  # a chunk may cover this many times its steps by `reach`; the cost of each more
FUTURES = 12  # sampled per candidate by a risk-aware agent


class CheckedSearch:
    def __init__(
        self,
        engine: WorldModel,
        strategy: Strategy,
        cost: Cost,
        generator: torch.Generator,
        *,
        constraint: Predicate | None,
        risk: float | None,
        cautious: bool,
        is_users: bool,
    ) -> None:
        """`is_users` says that the cost runs a user's code, which may give NaN or wait for the device."""
        self._engine, self._strategy, self._cost, self._generator = engine, strategy, cost, generator
        self._constraint, self._risk, self._cautious, self._is_users = constraint, risk, cautious, is_users
        is_own = not (is_users or constraint or engine.config.encoder == "custom")
        capturable = is_own and isinstance(strategy.search, SamplingPlanner | None)
        searches = [partial(self._search, careful) for careful in (False, True)]
        self._quick, self._careful = (graphed(s, engine.device, generator) if capturable else s for s in searches)

    def __call__(self, state: State, goal: Tensor, guess: Plans, observed: bool) -> tuple[Plans, np.ndarray]:
        inputs = (state.latents, state.actions, torch.full_like(goal[:, 0], observed, dtype=torch.bool), goal)
        plans, verdicts, mendable = self._quick(*inputs, guess)
        if mendable.any():
            some: Any = slice(None) if plans.is_cuda else mendable  # a graph keeps its shape
            mended, after, _ = self._careful(*(x[some] for x in (*inputs, plans)))
            plans[mendable], verdicts[mendable] = mended[mendable[some]], after[mendable[some]]
        require(not plans.isnan().any(), "The model or the cost gave NaN, so there is no plan. Check the observation.")
        return plans, STATUSES[verdicts.cpu().numpy()]

    def _search(
        self, careful: bool, latents: Tensor, actions: Tensor, observed: Tensor, goal: Tensor, guess: Tensor
    ) -> tuple[Tensor, ...]:
        """Plans, their verdicts, and which of them a careful search might mend."""
        state, planner = State(latents, actions), self._strategy.search
        target = self._engine.part("routes")(state.latent, goal) if self._strategy.subgoals else goal
        problem = problem_of(self._engine, state, target, self._cost)
        if self._risk:
            normal = self._engine.draw_noise((FUTURES, self._strategy.horizon), self._generator)
            cost, rows = CVaR(self._cost, self._risk), problem.rows // FUTURES
            problem = replace(problem, dynamics=partial(self._futures, normal), cost=cost, rows=rows)
        if careful or self._constraint or self._strategy.avoids_leaps:
            problem = replace(problem, penalty=partial(self._penalty, careful))
        if careful and isinstance(planner, SamplingPlanner):
            samples = min(planner.samples, CAREFUL_SAMPLES)
            iterations = min(planner.iterations, CAREFUL_ITERATIONS)
            elites = min(planner.elites, samples // 8 + 1)
            planner = replace(planner, samples=samples, iterations=iterations, elites=elites)
        if self._strategy.proposals and not (careful and planner):
            drawn = propose(self._engine, state, target, self._strategy, self._generator)
            guess = problem.best(torch.cat([drawn, guess[:, None]], 1) if planner else drawn)
        plans = planner.plan(problem, self._generator, guess).actions if planner else guess
        return self._judged(state, target, plans, observed)

    def _judged(self, state: State, goal: Tensor, plans: Plans, observed: Tensor) -> tuple[Tensor, ...]:
        path = self._engine.predict(state, plans)
        verdicts = torch.zeros_like(goal[:, 0], dtype=torch.long)
        mendable = verdicts.bool()
        if self._cautious:
            beyond = self._engine.signal_ratios(state, plans, path) > 1
            lost = beyond[:, 0, 0] & observed
            refused = beyond[..., 1:].flatten(1).any(1) | lost
            verdicts, mendable = refused.long(), refused & ~lost
        if self._constraint:
            verdicts[holds(self._constraint, path).any(-1)] = 2
        is_void = path.isnan().flatten(1).any(1)
        if self._is_users:
            is_void |= self._cost(path[:, None], goal)[:, 0].isnan()
        return plans.masked_fill(is_void[:, None, None], torch.nan), verdicts, mendable & ~is_void

    def _futures(self, normal: Tensor, start: tuple[Tensor, ...], candidates: Candidates) -> Tensor:
        """Every candidate meets the same noise, so that luck does not rank them."""
        return self._engine.futures(State(*start), candidates, normal)

    @torch.no_grad()
    def _penalty(self, careful: bool, start: tuple[Tensor, ...], candidates: Candidates, latents: Latents) -> Costs:
        """Among plans that are all refused or all in breach, the later and the milder the better."""
        penalty = torch.zeros_like(candidates[:, :, 0, 0])
        if self._constraint:
            penalty += VIOLATION_PENALTY * holds(self._constraint, latents).flatten(2).float().mean(-1)
        expected = latents.mean(2) if self._risk else latents
        if self._strategy.avoids_leaps:
            path = join_time(start[0][:, None, -1:], expected)
            needed = self._engine.part("reach")(path[:, :, :-1], path[:, :, 1:])
            penalty += LEAP_PENALTY * (needed - LEAP * self._engine.action_block).relu().sum(-1)
        if careful:
            doubt = self._engine.doubt(State(*start), candidates, expected, observed=False)
            penalty += REFUSAL_PENALTY * torch.where(doubt > 1, 1 + doubt.log(), 0).mean(-1)
        return penalty
