"""The agent that reaches goal observations.

It searches as if the model knew everything, and then checks the winner. Only if the model refuses
that plan does it pay for a second, short search that checks every candidate.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plannable.data.transitions import Sink
from plannable.model.checkpoint import load
from plannable.model.inputs import Observation, checked_observation
from plannable.model.rollouts import Predicate, holds
from plannable.model.state import State, join_time
from plannable.model.tuned import compile_between_products, tuned
from plannable.model.world_model import WorldModel
from plannable.planning.costs import Cost, CVaR, Hybrid, make_cost
from plannable.planning.guard import Chart, Charted, check_networks, checked_chart
from plannable.planning.mcts import MCTS
from plannable.planning.planners import Planning, defaults, make_strategy
from plannable.planning.policy import ChunkedPolicy, Plans
from plannable.planning.problem import Candidates, Costs, Latents
from plannable.planning.proposals import propose
from plannable.planning.reporting import Reporter
from plannable.planning.sampling import SamplingPlanner
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath
from plannable.runtime.graphs import graphed

STATUSES = np.array(["ok", "uncertain", "constraint"])
CAREFUL_ITERATIONS, CAREFUL_SAMPLES = 2, 64
REFUSAL_PENALTY, VIOLATION_PENALTY = 1e3, 1e5  # far above any cost, so they rank first
LEAP, LEAP_PENALTY = 1.2, 2.0  # a chunk may cover this many times its steps by `reach`; the cost of each more
FUTURES = 12  # sampled per candidate by a risk-aware agent


class Agent(ChunkedPolicy):
    status: Any
    """The verdict on the plan being followed, or for a batch an array of them.

    "idle" before the first decision, then "ok". "uncertain": it found no plan that the model vouches
    for, and follows the least doubtful. "constraint": every plan that it found breaks the constraint.
    """

    def __init__(
        self,
        model: WorldModel,
        cost: str | Cost | None = None,
        planner: Planning = None,
        *,
        constraint: Predicate | None = None,
        risk: float | None = None,
        ledger: Sink | None = None,
        keep_observations: bool = False,
        chart: Chart | None = None,
        guard: bool = True,
        cautious: bool = True,
        warm_start: bool = True,
        fast: bool = True,
        compile: bool = True,
        seed: int = 0,
    ) -> None:
        """
        `constraint` says which latents to keep out of. `risk` scores a plan by that worst share of its
        sampled futures. `cautious=False` ignores refusals. `warm_start` begins each search from the rest
        of the last plan. `chart` is whatever your code does to latents on their way to the cost, and `guard=False`
        trusts it and the networks unchecked.
        `ledger` is a ledger, a fleet or a client, which is told of every chunk.
        `fast=False` keeps to the plain float32 model, and `compile=False` needs no compiler.
        """
        require(risk is None or 0 < risk <= 1, f"risk is the worst share of futures, from 0 to 1, not {risk}.")
        if risk and planner is None and make_strategy(None, model).subgoals:
            planner = "cem"  # a route is the shortest way, however risky
        self.strategy, self.constraint, self.risk = make_strategy(planner, model), constraint, risk
        self.cautious, self.warm_start = cautious, warm_start
        sampling = isinstance(self.strategy.search, SamplingPlanner | None)
        needs_no_gradients = sampling or isinstance(self.strategy.search, MCTS)
        tunable = fast and needs_no_gradients and model.config.encoder != "custom"
        reporter = None if ledger is None else Reporter(model, ledger, keep_observations)
        super().__init__(model, tuned(model, compile=False) if tunable else model, seed, reporter)
        if guard:
            check_networks(self._engine)
            chart = chart and checked_chart(model, chart)
        if tunable and compile:
            compile_between_products(self._engine)
        cost = cost or defaults(model)[1]
        self.cost_name = cost if isinstance(cost, str) else "custom"
        self.cost = make_cost(cost, self._engine) if isinstance(cost, str) else cost
        require(
            not (isinstance(self.strategy.search, MCTS) and isinstance(self.cost, Hybrid)),
            "MCTS compares costs across batches, and `hybrid` is z-scored within one. Choose another cost.",
        )
        self.cost = Charted(self.cost, chart) if chart else self.cost
        # A user's callables may wait for the device, which a CUDA graph cannot hold.
        capturable = (
            isinstance(cost, str) and sampling and not (constraint or chart or model.config.encoder == "custom")
        )
        searches = [partial(self._search, careful) for careful in (False, True)]
        self._quick, self._careful = (graphed(s, model.device, self._generator) if capturable else s for s in searches)
        self._goal: Tensor | None = None
        self._aimless: np.ndarray | None = None  # which goals lie far from the data
        self.status = "idle"

    @classmethod
    def load(
        cls,
        path: StrPath,
        cost: str | Cost | None = None,
        planner: Planning = None,
        *,
        device: str = "auto",
        **options: Any,
    ) -> "Agent":
        return cls(load(path, device), cost, planner, **options)

    @torch.no_grad()
    def reset(self, goal: Observation) -> None:
        """Forget the past, and head for the observation `goal`."""
        flat, batch = checked_observation(goal, self.model.config)
        self._goal = self._encode(flat)
        # A goal that leaves modalities out stands for many states, and need not lie near any one of them.
        self._goal_is_whole = len(flat) == len(self.model.config.modalities)
        self._aimless = None
        self._restart(batch)
        self.status = "idle"

    def narrow(self, keep: np.ndarray) -> None:
        super().narrow(keep)
        self._goal = None if self._goal is None else self._goal[torch.from_numpy(keep)]
        self._aimless = None if self._aimless is None else self._aimless[keep]

    @torch.no_grad()
    def plan(
        self, state: State, goal: Tensor, previous: Plans | None = None, observed: bool = True
    ) -> tuple[Plans, np.ndarray]:
        """Normalised plans and their statuses, for a batch of goal latents and states, which may be predicted ones."""
        guess = state.latents.new_zeros(len(goal), self.strategy.horizon, self.model.config.chunk)
        if self.warm_start and previous is not None:
            guess[:, :-1] = previous[:, 1:]
        inputs = (state.latents, state.actions, torch.full_like(goal[:, 0], observed, dtype=torch.bool), goal)
        plans, verdicts, mendable = self._quick(*inputs, guess)
        if mendable.any():
            some: Any = slice(None) if plans.is_cuda else mendable  # a graph keeps its shape
            mended, after, _ = self._careful(*(x[some] for x in (*inputs, plans)))
            plans[mendable], verdicts[mendable] = mended[mendable[some]], after[mendable[some]]
        require(not plans.isnan().any(), "The model or the cost gave NaN, so there is no plan. Check the observation.")
        return plans, STATUSES[verdicts.cpu().numpy()]

    def _decide(self, state: State) -> Plans:
        require(self._goal is not None, "The agent has no goal. Call agent.reset(goal_observation) first.")
        assert self._goal is not None
        plans, statuses = self.plan(state, self._goal, self._plans)
        if self._aimless is None:
            checked = self.cautious and self._goal_is_whole
            self._aimless = (
                self.model.is_unfamiliar(self._goal).cpu().numpy() if checked else np.zeros(len(plans), bool)
            )
        statuses[self._aimless & (statuses == "ok")] = "uncertain"
        self.status = statuses.reshape(self._batch) if self._batch else str(statuses[0])
        return plans

    def _search(
        self, careful: bool, latents: Tensor, actions: Tensor, observed: Tensor, goal: Tensor, guess: Tensor
    ) -> tuple[Tensor, ...]:
        """Plans, their verdicts, and which of them a careful search might mend."""
        state, planner = State(latents, actions), self.strategy.search
        target = self.model.part("routes")(state.latent, goal) if self.strategy.subgoals else goal
        problem = self._problem(state, target, self.cost)
        if self.risk:
            normal = self._engine.draw_noise((FUTURES, self.strategy.horizon), self._generator)
            cost, rows = CVaR(self.cost, self.risk), problem.rows // FUTURES
            problem = replace(problem, dynamics=partial(self._futures, normal), cost=cost, rows=rows)
        if careful or self.constraint or self.strategy.avoids_leaps:
            problem = replace(problem, penalty=partial(self._penalty, careful))
        if careful and isinstance(planner, SamplingPlanner):
            samples, iterations = min(planner.samples, CAREFUL_SAMPLES), min(planner.iterations, CAREFUL_ITERATIONS)
            planner = replace(
                planner, samples=samples, iterations=iterations, elites=min(planner.elites, samples // 8 + 1)
            )
        if self.strategy.proposals and not (careful and planner):
            drawn = propose(self._engine, state, target, self.strategy, self._generator)
            guess = problem.best(torch.cat([drawn, guess[:, None]], 1) if planner else drawn)
        plans = planner.plan(problem, self._generator, guess).actions if planner else guess
        path = self._engine.predict(state, plans)
        verdicts = torch.zeros_like(goal[:, 0], dtype=torch.long)
        mendable = verdicts.bool()
        if self.cautious:
            beyond = self._engine.signal_ratios(state, plans, path) > 1
            lost = beyond[:, 0, 0] & observed
            refused = beyond[..., 1:].flatten(1).any(1) | lost
            verdicts, mendable = refused.long(), refused & ~lost
        if self.constraint:
            verdicts[holds(self.constraint, path).any(-1)] = 2
        is_void = path.isnan().flatten(1).any(1)
        if self.cost_name == "custom":
            is_void |= self.cost(path[:, None], target)[:, 0].isnan()
        return plans.masked_fill(is_void[:, None, None], torch.nan), verdicts, mendable & ~is_void

    def _futures(self, normal: Tensor, start: tuple[Tensor, ...], candidates: Candidates) -> Tensor:
        """Every candidate meets the same noise, so that luck does not rank them."""
        return self._engine.futures(State(*start), candidates, normal)

    @torch.no_grad()
    def _penalty(self, careful: bool, start: tuple[Tensor, ...], candidates: Candidates, latents: Latents) -> Costs:
        """Among plans that are all refused or all in breach, the later and the milder the better."""
        penalty = torch.zeros_like(candidates[:, :, 0, 0])
        if self.constraint:
            penalty += VIOLATION_PENALTY * holds(self.constraint, latents).flatten(2).float().mean(-1)
        if self.strategy.avoids_leaps:
            path = join_time(start[0][:, None, -1:], latents.mean(2) if self.risk else latents)
            needed = self._engine.part("reach")(path[:, :, :-1], path[:, :, 1:])
            penalty += LEAP_PENALTY * (needed - LEAP * self.codec.block).relu().sum(-1)
        if careful:
            doubt = self._engine.doubt(
                State(*start), candidates, latents.mean(2) if self.risk else latents, observed=False
            )
            penalty += REFUSAL_PENALTY * torch.where(doubt > 1, 1 + doubt.log(), 0).mean(-1)
        return penalty
