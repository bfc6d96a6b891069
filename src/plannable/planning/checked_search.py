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

from plannable.model.rollouts import POINTS, Predicate, holds, on_the_way
from plannable.model.state import State, join_time
from plannable.model.world_model import WorldModel
from plannable.planning.costs import Cost, CVaR
from plannable.planning.planners import Strategy
from plannable.planning.problem import Candidates, Costs, Latents, Plans, problem_of, within_reach
from plannable.planning.proposals import propose
from plannable.planning.sampling import SamplingPlanner
from plannable.runtime.errors import require
from plannable.runtime.graphs import graphed

STATUSES = np.array(["ok", "uncertain", "constraint"])
CAREFUL_ITERATIONS, CAREFUL_SAMPLES = 2, 64
REFUSAL_PENALTY, VIOLATION_PENALTY = 1e3, 1e5  # far above any cost, so they rank first
LEAP, LEAP_PENALTY = 1.2, 2.0  # a chunk may cover this many times its steps by `reach`; the cost of each more
MILD, PROGRESS = 10.0, 0.5  # a doubt below the first is mild; a careful plan then has to keep this share of the gain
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
        is_absolute: list[bool],
        rest: list[float],
    ) -> None:
        """`is_users` says that the cost runs a user's code, which may give NaN or wait for the device.

        A hold repeats the dimensions that are `is_absolute`, and sets the others to `rest`.
        """
        self._engine, self._strategy, self._cost, self._generator = engine, strategy, cost, generator
        self._constraint, self._risk, self._cautious, self._is_users = constraint, risk, cautious, is_users
        is_own = not (is_users or constraint or engine.config.encoder == "custom")
        capturable = is_own and isinstance(strategy.search, SamplingPlanner | None)
        self._searches = (
            [graphed(search, engine.device, generator) for search in (self._quick, self._careful)] if capturable else []
        )
        self._is_absolute = torch.tensor(is_absolute, device=engine.device)
        self._rest = engine.codec.to_chunks(torch.tensor(rest, device=engine.device).expand(engine.action_block, -1))[0]

    def __call__(
        self, state: State, goal: Tensor, guess: Plans, observed: bool, limits: tuple[Tensor, ...] = ()
    ) -> tuple[Plans, np.ndarray, np.ndarray]:
        """Plans, their statuses, and how far from the data each start and its first prediction lie, over the ceiling.

        `limits` are each problem's last normalised action and the largest change from one to the next, if those can
        bind.
        """
        quick, careful = self._searches or (self._quick, self._careful)
        inputs = (state.latents, state.actions, torch.full_like(goal[:, 0], observed, dtype=torch.bool), goal)
        plans, verdicts, strays, mendable = quick(*inputs, guess, *limits)
        if mendable.any():
            some: Any = slice(None) if plans.is_cuda else mendable  # a graph keeps its shape
            mended = careful(*(x[some] for x in (*inputs, plans, *limits)))
            for whole, part in zip((plans, verdicts, strays), mended, strict=False):
                whole[mendable] = part[mendable[some]]
        require(not plans.isnan().any(), "The model or the cost gave NaN, so there is no plan. Check the observation.")
        return plans, STATUSES[verdicts.cpu().numpy()], strays.cpu().numpy()

    def _quick(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._search(False, *inputs)

    def _careful(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._search(True, *inputs)

    def _search(
        self,
        careful: bool,
        latents: Tensor,
        actions: Tensor,
        observed: Tensor,
        goal: Tensor,
        guess: Tensor,
        *limits: Tensor,
    ) -> tuple[Tensor, ...]:
        """Plans, their verdicts, how far they stray, and which of them a careful search might mend."""
        state, planner, first = State(latents, actions), self._strategy.search, guess
        target = self._engine.part("routes")(state.latent, goal) if self._strategy.subgoals else goal
        problem = problem_of(self._engine, state, target, self._cost, limits)
        if self._risk:
            normal = self._engine.draw_noise((FUTURES, self._strategy.horizon), self._generator)
            cost, rows = CVaR(self._cost, self._risk), problem.rows // FUTURES
            problem = replace(problem, dynamics=partial(self._futures, normal), cost=cost, rows=rows)
        if careful or self._constraint or self._strategy.avoids_leaps:
            problem = replace(problem, start=(*problem.start, target), penalty=partial(self._penalty, careful))
        if careful and isinstance(planner, SamplingPlanner):
            samples = min(planner.samples, CAREFUL_SAMPLES)
            iterations = min(planner.iterations, CAREFUL_ITERATIONS)
            elites = min(planner.elites, samples // 8 + 1)
            planner = replace(planner, samples=samples, iterations=iterations, elites=elites)
        if self._strategy.proposals and not (careful and planner):
            drawn = propose(self._engine, state, target, self._strategy, self._generator)
            guess = problem.best(torch.cat([drawn, guess[:, None]], 1) if planner else drawn)
        plans = planner.plan(problem, self._generator, guess).actions if planner else guess
        plans = within_reach(plans[:, None], *limits)[:, 0]
        return self._judged(state, target, self._preferred(state, target, first, plans) if careful else plans, observed)

    def _preferred(self, state: State, goal: Tensor, bold: Plans, careful: Plans) -> Plans:
        """Standing still is always familiar.

        So a careful plan that gets nowhere loses to one that is only mildly doubted.
        """
        both = torch.stack([bold, careful], 1)
        paths = self._engine.predict(state, both)
        costs = self._cost(torch.cat([paths, state.latent[:, None, None].expand_as(paths[:, :1])], 1), goal)
        gains = costs[:, 2:] - costs[:, :2]
        is_mild = self._engine.doubt(state, bold, paths[:, 0], observed=False)[:, -1] < MILD
        keeps_bold = is_mild & (gains[:, 0] > 0) & (gains[:, 1] < PROGRESS * gains[:, 0])
        if self._constraint:
            keeps_bold &= self._breaches(state, goal, both[:, :1], paths[:, :1])[:, 0] == 0
        return torch.where(keeps_bold[:, None, None], bold, careful)

    def _judged(self, state: State, goal: Tensor, plans: Plans, observed: Tensor) -> tuple[Tensor, ...]:
        path = self._engine.predict(state, plans)
        verdicts = torch.zeros_like(goal[:, 0], dtype=torch.long)
        mendable, strays = verdicts.bool(), torch.zeros_like(goal[:, 0])
        if self._cautious:
            ratios = self._engine.signal_ratios(state, plans, path)
            beyond, strays = ratios > 1, torch.maximum(ratios[:, 0, 0].where(observed, 0), ratios[:, 0, 1])
            lost = beyond[:, 0, 0] & observed
            refused = beyond[..., 1:].flatten(1).any(1) | lost
            verdicts, mendable = refused.long(), refused & ~lost
        if self._constraint:
            verdicts[self._breaches(state, goal, plans[:, None], path[:, None])[:, 0] > 0] = 2
        is_void = path.isnan().flatten(1).any(1)
        if self._is_users:
            is_void |= self._cost(path[:, None], goal)[:, 0].isnan()
        return plans.masked_fill(is_void[:, None, None], torch.nan), verdicts, strays, mendable & ~is_void

    def _futures(self, normal: Tensor, start: tuple[Tensor, ...], candidates: Candidates) -> Tensor:
        """Every candidate meets the same noise, so that luck does not rank them."""
        return self._engine.futures(
            State(*start[:2]), within_reach(candidates, *start[2 : len(start) // 2 * 2]), normal
        )

    @torch.no_grad()
    def _penalty(self, careful: bool, start: tuple[Tensor, ...], candidates: Candidates, latents: Latents) -> Costs:
        """Among plans that are all refused or all in breach, the later and the milder the better."""
        penalty = torch.zeros_like(candidates[:, :, 0, 0])
        state, candidates = State(*start[:2]), within_reach(candidates, *start[2 : len(start) // 2 * 2])
        if self._constraint:
            breaches = self._breaches(state, start[-1], candidates, latents)
            penalty += VIOLATION_PENALTY * (breaches + (breaches > 0))
        expected = latents.mean(2) if self._risk else latents
        if self._strategy.avoids_leaps:
            path = join_time(start[0][:, None, -1:], expected)
            needed = self._engine.part("reach")(path[:, :, :-1], path[:, :, 1:])
            penalty += LEAP_PENALTY * (needed - LEAP * self._engine.action_block).relu().sum(-1)
        if careful:
            doubt = self._engine.doubt(state, candidates, expected, observed=False)
            penalty += REFUSAL_PENALTY * torch.where(doubt > 1, 1 + doubt.log(), 0).mean(-1)
        return penalty

    def _breaches(self, state: State, goal: Tensor, candidates: Candidates, latents: Latents) -> Costs:
        """The share of the points along each plan that break the constraint.

        The first chunk is the one that will run, so it is also followed step by step, by predicting each beginning of
        it with a hold after that. An agent that has strayed just inside may use its first step to back out.
        """
        assert self._constraint is not None
        block, here = self._engine.action_block, state.unsqueeze(latents.ndim - 3).latents[..., -1:, :]
        points = on_the_way(join_time(here, latents[..., :-1, :]), latents).flatten(-3, -2)
        broken = holds(self._constraint, points.flatten(1, -2)[:, :, None]).view(points.shape[:-1])
        towards = goal.view(len(goal), *[1] * (here.ndim - 2), -1) - here
        backs_out = holds(self._constraint, here) & (((latents[..., :1, :] - here) * towards).sum(-1) < 0)
        broken[..., : -(-POINTS // block) - 1] &= ~backs_out
        shares = broken.flatten(2).float().mean(-1)
        if block == 1:
            return shares
        steps = candidates[:, :, 0].unflatten(-1, (block, -1))
        holding = torch.where(self._is_absolute, steps[:, :, :-1, None], self._rest.view(block, -1))
        has_run = torch.ones(block - 1, block, dtype=torch.bool, device=steps.device).tril()[..., None]
        stops = self._engine.predict(state, torch.where(has_run, steps[:, :, None], holding).flatten(-2)[..., None, :])
        stopped = holds(self._constraint, stops.flatten(1, 2)).view(*stops.shape[:3])
        return (shares + stopped.float().mean(-1)) / 2
