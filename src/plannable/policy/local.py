"""The policy of a model in this process: from a state and a goal to a plan, its status, and whether to hold instead."""

import math
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from plannable.data.observations import Observation
from plannable.data.transitions import Trail
from plannable.model.rollouts import Predicate
from plannable.model.state import State
from plannable.model.tuned import compile_between_products, tuned
from plannable.model.world_model import WorldModel
from plannable.planning.checked_search import CheckedSearch
from plannable.planning.costs import Cost, Hybrid, make_cost
from plannable.planning.guard import Chart, Charted, check_networks, checked_chart
from plannable.planning.mcts import MCTS
from plannable.planning.planners import Planning, defaults, make_strategy
from plannable.planning.problem import Plans
from plannable.planning.sampling import SamplingPlanner
from plannable.policy.interface import Decision, Profile
from plannable.policy.safety import CommandLimits
from plannable.runtime.errors import require
from plannable.runtime.graphs import graphed

# An observation is far outside the data at so many times the ceiling, and at least this share of the latents' variance.
# Nearer than that, doubt is mild, and holding still could only keep it so for good.
FAR_OUTSIDE, FAR_SHARE = 10.0, 0.2


def profile_of(model: WorldModel) -> Profile:
    config = model.config
    return Profile(
        model.fingerprint(),
        list(config.modalities),
        config.latent,
        model.action_block,
        config.predictor.history,
        model.codec.space,
        model.inputs,
        model.is_reliable,
    )


def as_state(model: WorldModel, trail: Trail) -> State:
    latents, actions = (
        torch.tensor(x, dtype=torch.float32, device=model.device) for x in (trail.latents, trail.actions)
    )
    return State(latents, model.codec.to_chunks(actions.flatten(-3, -2)))


class LocalPolicy:
    def __init__(
        self,
        model: WorldModel,
        cost: str | Cost | None = None,
        planner: Planning = None,
        *,
        constraint: Predicate | None = None,
        risk: float | None = None,
        chart: Chart | None = None,
        guard: bool = True,
        cautious: bool = True,
        warm_start: bool = True,
        fast: bool = True,
        compile: bool = True,
        seed: int = 0,
        version: int = 0,
    ) -> None:
        """
        `constraint` says which latents to keep out of. `risk` scores a plan by that worst share of its
        sampled futures. `cautious=False` ignores refusals. `warm_start` begins each search from the rest
        of the last plan. `chart` is whatever your code does to latents on their way to the cost, and `guard=False`
        trusts it and the networks unchecked.
        `fast=False` keeps to the plain float32 model, and `compile=False` needs no compiler.
        """
        require(risk is None or 0 < risk <= 1, f"risk is the worst share of futures, from 0 to 1, not {risk}.")
        if risk and planner is None and make_strategy(None, model).subgoals:
            planner = "cem"  # a route is the shortest way, however risky
        self.model, self.profile, self.strategy = model, profile_of(model), make_strategy(planner, model)
        self._cautious, self._warm_start, self._seed, self._version = cautious, warm_start, seed, version
        self._can_doubt = cautious and "uncertainty" in model.fitted
        config = model.config  # before format version 3, a mere change of the frames' size looks far outside the data
        is_brittle = config.encoder == "conv" and not config.edges and "image" in map(config.kind, config.modalities)
        can_tell = self._can_doubt and not is_brittle
        self._far_outside = max(FAR_OUTSIDE, FAR_SHARE / model.ceiling) if can_tell else math.inf
        is_own = model.config.encoder != "custom"
        tunable = fast and is_own and isinstance(self.strategy.search, SamplingPlanner | MCTS | None)
        self.engine = engine = tuned(model) if tunable else model
        if guard:  # before compiling, which the anchors' shapes are not worth
            check_networks(engine)
            chart = chart and checked_chart(model, chart)
        if tunable and compile:
            compile_between_products(engine)
        cost = cost or defaults(model)[1]
        self.cost_name = cost if isinstance(cost, str) else "custom"
        scored = make_cost(cost, engine) if isinstance(cost, str) else cost
        require(
            not (isinstance(self.strategy.search, MCTS) and isinstance(scored, Hybrid)),
            "MCTS compares costs across batches, and `hybrid` is z-scored within one. Choose another cost.",
        )
        self.cost = Charted(scored, chart) if chart else scored
        self.limits = CommandLimits.of(model.codec.space, model.schema)
        self.generator = torch.Generator(model.device).manual_seed(seed)
        self._encoder = graphed(lambda *inputs: (engine.encoder(*inputs),), model.device) if is_own else None
        self._search = CheckedSearch(
            engine,
            self.strategy,
            self.cost,
            self.generator,
            constraint=constraint,
            risk=risk,
            cautious=self._can_doubt,
            is_users=bool(chart) or not isinstance(cost, str),
            is_absolute=self.limits.is_absolute.tolist(),
            rest=self.limits.rest.tolist(),
        )

    def reseed(self) -> None:
        self.generator.manual_seed(self._seed)

    def encode(self, observation: Observation) -> Trail:
        encoder = self._encoder
        latents = self.engine.encode(observation, encoder and (lambda *inputs: encoder(*inputs)[0])).latent
        require(latents.isfinite().all(), "The observation is so far out of range that its latent is NaN or infinite.")
        return self.profile.at(latents.cpu().numpy())

    @torch.no_grad()
    def plan(
        self,
        state: Trail,
        goal: Float[np.ndarray, "*batch latent"],
        committed: Float[np.ndarray, "*batch block action"] | None = None,
        previous: Float[np.ndarray, "*batch steps action"] | None = None,
        goal_is_whole: Any = True,
        last_action: Float[np.ndarray, "*batch action"] | None = None,
        max_change: Float[np.ndarray, "*#batch action"] | None = None,
    ) -> Decision:
        model, batch = self.model, state.latents.shape[:-2]
        count, width = math.prod(batch), len(self.profile.space.low)
        state = Trail(*(x.reshape(count, *x.shape[len(batch) :]) for x in (state.latents, state.actions)))
        start = as_state(model, state)
        target = torch.tensor(goal, dtype=torch.float32, device=model.device).view(count, -1)
        guess = None if previous is None else model.chunks(previous).view(count, -1, model.config.chunk)
        strays = self._unfamiliarity(target) * np.ravel(goal_is_whole)
        if committed is not None:
            chunk = model.chunks(committed).view(count, 1, -1)
            strays, last_action = (
                np.maximum(strays, self._unfamiliarity(start.latent)),
                np.reshape(committed, (count, -1, width))[:, -1],
            )
            start = start.after(chunk[:, 0], model.predict(start, chunk)[:, 0], self.profile.history)
        elif last_action is None and previous is not None:
            last_action = np.reshape(previous, (count, -1, width))[:, model.action_block - 1]
        elif last_action is None and state.actions.size:
            last_action = state.actions[:, -1, -1]
        told = self.limits.at_rest({}, count) if last_action is None else np.reshape(last_action, (count, width))
        last = self.estimated(told, start)
        limits = self.limits.tightened(None if max_change is None else np.reshape(max_change, (-1, width)))
        plans, statuses, own = self.search(start, target, guess, committed is None, self.normalised(limits, last))
        statuses[(statuses == "ok") & ((strays > 1) | (self._cautious and not self.profile.is_reliable))] = "uncertain"
        is_guessed = (np.isnan(told) & [x.sensor is not None for x in limits.dimensions]).any(1)
        statuses[(statuses == "ok") & is_guessed] = "uncertain"
        is_lost = (np.maximum(strays, own) > self._far_outside) & limits.can_rest
        hold = is_lost | (statuses == "constraint")
        actions = self.to_commands(plans, limits, last)
        if hold.any():  # an estimate from an unfamiliar observation is no place to hold at
            actions[hold] = limits.held(np.where(is_lost[:, None], told, last), actions.shape[1])[hold]
        status, holds = (x.reshape(batch) if batch else x.item() for x in (statuses, hold))
        return Decision(actions.reshape(*batch, -1, width), status, self._version, holds)

    @torch.no_grad()
    def search(
        self,
        state: State,
        goal: Tensor,
        previous: Plans | None = None,
        observed: bool = True,
        limits: tuple[Tensor, ...] = (),
    ) -> tuple[Plans, np.ndarray, np.ndarray]:
        """What `CheckedSearch` gives, for a batch of goal latents and states, which may be predicted ones."""
        horizon, block = self.strategy.horizon, self.model.action_block
        guess = state.latents.new_zeros(len(goal), horizon, self.model.config.chunk)
        is_warm = self._warm_start and previous is not None and previous.shape[1] == horizon
        if is_warm and previous is not None:
            guess[:, :-1] = previous[:, 1:]
        if limits:  # where nothing is planned yet, targets stay
            latest = previous[:, -1, -limits[0].shape[1] :] if is_warm and previous is not None else limits[0]
            guess[:, -1 if is_warm else 0 :] = (latest * latest.new_tensor(self.limits.is_absolute)).repeat(1, block)[
                :, None
            ]
        return self._search(state, goal, guess, observed, limits)

    def normalised(self, limits: CommandLimits, last: Float[np.ndarray, "n action"]) -> tuple[Tensor, ...]:
        """The last action and the largest change as a search takes them, or nothing if they cannot bind."""
        if not limits.can_bind(last):
            return ()
        codec = self.model.codec
        before, change = (
            torch.tensor(x, dtype=torch.float32).to(codec.std) for x in np.broadcast_arrays(last, limits.max_change)
        )
        return (before - codec.mean) / codec.std, change / codec.std

    def to_commands(self, plans: Plans, limits: CommandLimits, last: np.ndarray) -> Float[np.ndarray, "n steps action"]:
        """A robot that starts outside the bounds comes into them no faster than it may move."""
        return limits.followed(self.model.codec.to_raw(plans).cpu().numpy(), last)

    def _unfamiliarity(self, latents: Float[Tensor, "n latent"]) -> Float[np.ndarray, "n"]:
        return self.model.unfamiliarity(latents).cpu().numpy() if self._can_doubt else np.zeros(len(latents))

    def estimated(self, last: Float[np.ndarray, "n action"], state: State) -> Float[np.ndarray, "n action"]:
        """A target that no sensor tells is taken to be the one that was logged at the most similar remembered frame."""
        if not np.isnan(last).any():
            return last
        if "memory" not in self.model.fitted:
            return np.where(np.isnan(last), self.model.codec.mean.cpu().numpy(), last)
        memory = self.model.part("memory")
        logged = [memory.actions[memory.nearest(latent, 64)[0]] for latent in state.latent]
        nearest = torch.stack([rows[rows.any(1).int().argmax()] for rows in logged])  # a passive frame's are all zero
        return np.where(np.isnan(last), nearest.cpu().numpy(), last)
