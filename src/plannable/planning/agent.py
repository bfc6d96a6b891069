"""The agent that reaches goal observations."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from plannable.data.transitions import Sink
from plannable.model.checkpoint import load
from plannable.model.inputs import Observation, checked_observation
from plannable.model.rollouts import Predicate
from plannable.model.state import State
from plannable.model.tuned import compile_between_products, tuned
from plannable.model.world_model import WorldModel
from plannable.planning.checked_search import CheckedSearch
from plannable.planning.costs import Cost, Hybrid, make_cost
from plannable.planning.guard import Chart, Charted, check_networks, checked_chart
from plannable.planning.mcts import MCTS
from plannable.planning.planners import Planning, defaults, make_strategy
from plannable.planning.policy import ChunkedPolicy, Plans
from plannable.planning.reporting import Reporter
from plannable.planning.sampling import SamplingPlanner
from plannable.runtime.errors import require, required
from plannable.runtime.files import StrPath


@dataclass(frozen=True)
class _Goal:
    latents: Float[Tensor, "problems latent"]
    is_doubted: Bool[np.ndarray, "problems"]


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
        self.strategy = make_strategy(planner, model)
        self.cautious = cautious
        self.warm_start = warm_start
        needs_no_gradients = isinstance(self.strategy.search, SamplingPlanner | MCTS | None)
        tunable = fast and needs_no_gradients and model.config.encoder != "custom"
        engine = tuned(model) if tunable else model
        super().__init__(model, engine, seed, None if ledger is None else Reporter(model, ledger, keep_observations))
        if guard:  # before compiling, which the anchors' shapes are not worth
            check_networks(engine)
            chart = chart and checked_chart(model, chart)
        if tunable and compile:
            compile_between_products(engine)
        cost = cost or defaults(model)[1]
        self.cost_name = cost if isinstance(cost, str) else "custom"
        self.cost = make_cost(cost, engine) if isinstance(cost, str) else cost
        require(
            not (isinstance(self.strategy.search, MCTS) and isinstance(self.cost, Hybrid)),
            "MCTS compares costs across batches, and `hybrid` is z-scored within one. Choose another cost.",
        )
        self.cost = Charted(self.cost, chart) if chart else self.cost
        self._search = CheckedSearch(
            engine,
            self.strategy,
            self.cost,
            self._generator,
            constraint=constraint,
            risk=risk,
            cautious=cautious,
            is_users=bool(chart) or not isinstance(cost, str),
        )
        self._goal: _Goal | None = None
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
        latents = self._encode(flat)
        # A goal that leaves modalities out stands for many states, and need not lie near any one of them.
        is_whole = len(flat) == len(self.model.config.modalities)
        self._goal, self.status = _Goal(latents, self.doubts(latents) & is_whole), "idle"
        self._restart(batch)

    def narrow(self, keep: np.ndarray) -> None:
        super().narrow(keep)
        if self._goal:
            self._goal = _Goal(self._goal.latents[torch.from_numpy(keep)], self._goal.is_doubted[keep])

    def doubts(self, latents: Float[Tensor, "problems latent"]) -> Bool[np.ndarray, "problems"]:
        """Which encoded observations lie too far from the data for it to trust a plan from or to them."""
        return self.model.is_unfamiliar(latents).cpu().numpy() if self.cautious else np.zeros(len(latents), bool)

    @torch.no_grad()
    def plan(
        self, state: State, goal: Tensor, previous: Plans | None = None, observed: bool = True
    ) -> tuple[Plans, np.ndarray]:
        """Normalised plans and their statuses, for a batch of goal latents and states, which may be predicted ones."""
        guess = state.latents.new_zeros(len(goal), self.strategy.horizon, self.model.config.chunk)
        if self.warm_start and previous is not None:
            guess[:, :-1] = previous[:, 1:]
        return self._search(state, goal, guess, observed)

    def _decide(self, state: State) -> Plans:
        goal = required(self._goal, "The agent has no goal. Call agent.reset(goal_observation) first.")
        plans, statuses = self.plan(state, goal.latents, self._plans)
        statuses[goal.is_doubted & (statuses == "ok")] = "uncertain"
        self.status = statuses.reshape(self._batch) if self._batch else str(statuses[0])
        return plans
