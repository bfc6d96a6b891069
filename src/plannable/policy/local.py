"""The policy of a model in this process. A whole decision reads from top to bottom, in `plan`, `search` and `_solve`.

It searches as if the model knew everything, and then checks the winner. Only if that plan is out of distribution
does it pay for a second, short search that checks every candidate.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from plannable.data.observations import Observation
from plannable.data.transitions import Trail
from plannable.heads.memory import Memory
from plannable.heads.noise import Noise
from plannable.heads.uncertainty import Uncertainty
from plannable.inference.folding import compile_between_products, optimised
from plannable.model.dynamics import State
from plannable.planning.guard import Chart, Charted, check_networks, checked_chart
from plannable.planning.mcts import MCTS
from plannable.planning.penalties import (
    Constraint,
    Imagined,
    Limits,
    Penalty,
    Risk,
    as_commands,
    as_guess,
    novelty,
    pose,
    search_bounds,
)
from plannable.planning.problem import Plans
from plannable.planning.sampling import SamplingPlanner
from plannable.planning.strategies import Planning, Strategy, defaults, make_strategy, propose
from plannable.policy.interface import Decision, Profile
from plannable.policy.safety import CommandLimits
from plannable.runtime.devices import drawing_random_numbers, graphed
from plannable.runtime.errors import require
from plannable.tasks.base import Task
from plannable.tasks.goals import Grounded, Rewarded
from plannable.tasks.grounding import Grounding
from plannable.tasks.observation import Cost, Costs, GoalObservation, Hybrid, make_cost
from plannable.tasks.returns import Return
from plannable.world.rollouts import Predicate
from plannable.world.world_model import WorldModel

STATUSES = np.array(["ok", "uncertain", "constraint"])


def profile_of(model: WorldModel) -> Profile:
    config = model.config
    shapes = list(config.modalities), config.latent, model.action_block, config.predictor.history, model.codec.space
    radius = float(model.heads[Uncertainty].goal_radius) if Uncertainty in model.heads else 0.0
    return Profile(model.fingerprint(), *shapes, model.inputs, model.is_reliable, model.recipe.safety, radius)


def as_state(model: WorldModel, trail: Trail) -> State:
    latents, actions = (
        torch.tensor(x, dtype=torch.float32, device=model.device) for x in (trail.latents, trail.actions)
    )
    return State(latents, model.codec.to_chunks(actions.flatten(-3, -2)))


def normalised(model: WorldModel, limits: CommandLimits, last: Float[np.ndarray, "n action"]) -> Limits:
    """Give the last action and the largest change as a search takes them, or nothing if it needs neither."""
    codec = model.codec
    if not (codec.has_targets or limits.can_bind(last)):
        return ()
    before, change = (
        torch.tensor(x, dtype=torch.float32).to(codec.std) for x in np.broadcast_arrays(last, limits.max_change)
    )
    return codec.normalised(before), change / codec.std


def estimated(model: WorldModel, last: Float[np.ndarray, "n action"], state: State) -> Float[np.ndarray, "n action"]:
    """A target that no sensor tells is taken to be the one that was logged at the most similar remembered frame."""
    if not np.isnan(last).any():
        return last
    if Memory not in model.heads:
        return np.where(np.isnan(last), model.codec.mean.cpu().numpy(), last)
    memory = model.heads[Memory]
    logged = [memory.actions[memory.nearest(latent, 64)[0]] for latent in state.summary]
    nearest = torch.stack([rows[rows.any(1).int().argmax()] for rows in logged])  # a passive frame's are all zero
    return np.where(np.isnan(last), nearest.cpu().numpy(), last)


def limits_in(model: WorldModel, state: State) -> Limits:
    """Give what a search for targets counts from, where only the state tells the command in force."""
    if not (codec := model.codec).has_targets:
        return ()
    last = (state.command(model.config.action_width) * codec.std + codec.mean).cpu().numpy()
    return normalised(model, CommandLimits.of(codec.space, model.schema), estimated(model, last, state))


def _unearned(task: Return, imagined: Imagined) -> Costs:
    return task.charge(imagined.state, imagined.candidates, imagined.expected)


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
        settings: Iterable[str] = (),
    ) -> None:
        """`constraint` says which latents to keep out of, and `risk` scores a plan by that worst share of its futures.

        `cautious=False` ignores refusals. `warm_start` begins each search from the rest of the last plan. `chart` is a
        latent transform that your code applies before the cost, and `guard=False` trusts it and the networks unchecked.
        `fast=False` keeps to the plain float32 model, and `compile=False` needs no compiler. `settings` change the
        recipe's planning and safety for this policy alone.
        """
        if settings:
            model = model.fork()
            model.recipe = model.recipe.with_settings(settings, ("planning", "safety"))
        require(risk is None or 0 < risk <= 1, f"risk is the worst share of futures, from 0 to 1, not {risk}.")
        self.model, self.profile, self.strategy = model, profile_of(model), make_strategy(planner, model)
        self._is_chosen = planner not in (None, "auto")
        self._cautious, self._warm_start, self._seed, self._version = cautious, warm_start, seed, version
        self._checks, self._risk, safety = cautious and Uncertainty in model.heads, risk, model.recipe.safety
        can_tell = self._checks and safety.far_outside
        self._far_outside = max(safety.far_outside or 0, safety.far_share / model.ceiling) if can_tell else math.inf
        is_fast = fast and not model.is_wrapped and isinstance(self.strategy.search, SamplingPlanner | MCTS | None)
        self.running = running = optimised(model) if is_fast else model  # the copy that searches call
        if guard:  # before compiling, which the anchors' shapes are not worth
            check_networks(running)
            chart = chart and checked_chart(model, chart)
        if is_fast and compile:
            compile_between_products(running)
        cost = cost or defaults(model)[1]
        self.cost_name = cost if isinstance(cost, str) else "custom"
        scored = make_cost(cost, running) if isinstance(cost, str) else cost
        require(
            not (isinstance(self.strategy.search, MCTS) and isinstance(scored, Hybrid)),
            "MCTS compares costs across batches, and `hybrid` is z-scored within one. Choose another cost.",
        )
        self.cost = Charted(scored, chart) if chart else scored
        self.task, self._has_users_cost = GoalObservation(self.cost), bool(chart) or not isinstance(cost, str)
        self.limits, device = CommandLimits.of(model.codec.space, model.schema), model.device
        rest = model.codec.to_chunks(torch.tensor(self.limits.rest, device=device).expand(model.action_block, -1))[0]
        self._constraint = constraint and Constraint(
            running, constraint, torch.tensor(self.limits.is_absolute, device=device), rest
        )
        self._bounds = search_bounds(model, tried_only=self._checks)
        # Most of a small model's decision is the overhead of calls, which this mode cuts. Others may need autograd.
        is_plain = is_fast and device.type == "cpu" and not (self._has_users_cost or constraint)
        self._mode: Callable[[], Any] = torch.inference_mode if is_plain else nullcontext
        self.grounding = Grounding(model)
        self._return: tuple[Tensor, Return] | None = None  # of the latest reward, with its embedding
        self.generator = torch.Generator(device).manual_seed(seed)
        self._encoder = None if model.is_wrapped else graphed(lambda *inputs: (running.encoder(*inputs),), device)
        # A user's code may wait for the device, which a CUDA graph cannot.
        is_own = not (self._has_users_cost or constraint or model.is_wrapped)
        can_capture = is_own and isinstance(self.strategy.search, SamplingPlanner | None)
        self._graphs = [graphed(x, device, self.generator) for x in (self._quick, self._careful) if can_capture]

    def reseed(self) -> None:
        self.generator.manual_seed(self._seed)

    def encode(self, observation: Observation) -> Trail:
        encoder = self._encoder
        latents = self.running.encode(observation, encoder and (lambda *inputs: encoder(*inputs)[0])).latent
        require(latents.isfinite().all(), "The observation is so far out of range that its latent is NaN or infinite.")
        return self.profile.at(latents.cpu().numpy())

    def ground(self, task: Grounded) -> Float[np.ndarray, "*batch width"]:
        with drawing_random_numbers():
            return self.grounding(task)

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
        task: Task | None = None,
    ) -> Decision:
        """Find where the robot will be, search from there, and give the plan or a hold, as `Policy.plan` says."""
        model, batch = self.model, state.latents.shape[:-2]
        count, width = math.prod(batch), len(self.profile.space.low)
        state = Trail(*(x.reshape(count, *x.shape[len(batch) :]) for x in (state.latents, state.actions)))
        start = as_state(model, state)
        target = torch.tensor(goal, dtype=torch.float32, device=model.device).view(count, goal.shape[-1])
        guess = None if previous is None else model.chunks(previous).view(count, -1, model.config.chunk)
        strays = np.zeros(count)
        if committed is not None or (model.config.novelty and state.latents[:, -1, -1].any()):
            strays = self._unfamiliarity(start.summary)
        start = State(model.without_novelty(start.latents), start.actions)
        if committed is not None:
            last_action = np.reshape(committed, (count, -1, width))[:, -1]
            start = model.advance(start, model.chunks(committed).view(count, -1))
        elif last_action is None and previous is not None:
            last_action = np.reshape(previous, (count, -1, width))[:, model.action_block - 1]
        elif last_action is None and state.actions.size:
            last_action = state.actions[:, -1, -1]
        if isinstance(task, Grounded):  # From here on, its goal is one place.
            target, task = task.destination(self.running, start, target), self._earning(task, target[0])
        if (task or self.task).is_place:
            if self._checks:
                doubts = np.where(
                    np.ravel(goal_is_whole), self._unfamiliarity(target), model.novelty(target).cpu().numpy()
                )
                strays = np.maximum(strays, doubts)
            target = model.without_novelty(target)
        told = self.limits.at_rest({}, count) if last_action is None else np.reshape(last_action, (count, width))
        last = estimated(model, told, start)
        limits = self.limits.tightened(None if max_change is None else np.reshape(max_change, (-1, width)))
        with self._mode() if task is None or isinstance(task, Return) else nullcontext():
            plans, statuses, own, remaining = self.search(
                start, target, guess, committed is None, normalised(model, limits, last), task
            )
        is_unproven = self._cautious and model.is_doubtful
        is_guessed = (np.isnan(told) & [x.sensor is not None for x in limits.dimensions]).any(1)
        statuses[(statuses == "ok") & ((strays > 1) | is_unproven | is_guessed)] = "uncertain"
        is_lost = np.maximum(strays, own) > self._far_outside
        if task and not task.is_place:
            statuses[(statuses == "ok") & task.is_met(model, start.summary, target).cpu().numpy()] = "reached"
        hold = is_lost | np.isin(statuses, ("constraint", "reached"))
        actions = self.to_commands(plans, limits, last)
        if hold.any() and limits.can_rest:  # an estimate from an unfamiliar observation is no place to hold at
            actions[hold] = limits.held(np.where(is_lost[:, None], told, last), actions.shape[1])[hold]
        status, holds, steps = (x.reshape(batch) if batch else x.item() for x in (statuses, hold, remaining))
        return Decision(actions.reshape(*batch, -1, width), status, self._version, holds, steps)

    @torch.no_grad()
    def search(
        self,
        state: State,
        goal: Tensor,
        previous: Plans | None = None,
        observed: bool = True,
        limits: Limits = (),
        task: Task | None = None,
    ) -> tuple[Plans, np.ndarray, np.ndarray, np.ndarray]:
        """Return plans, their statuses, their starts' OOD scores, and what remains to each goal if it is a place."""
        strategy, limits = self._strategy_for(task), limits or limits_in(self.model, state)
        horizon = strategy.horizon
        guess = goal.new_zeros(len(goal), horizon, self.model.config.chunk)
        warm = previous if self._warm_start and previous is not None and previous.shape[1] == horizon else None
        if warm is not None:
            guess[:, :-1] = warm[:, 1:]
        if limits:  # Where nothing is planned yet, targets stay.
            latest = limits[0] if warm is None else warm[:, -1, -limits[0].shape[1] :]
            staying = (latest * latest.new_tensor(self.limits.is_absolute)).repeat(1, self.model.action_block)
            guess[:, 0 if warm is None else -1 :] = staying[:, None]
        plain = [partial(self._solve, task, is_careful) for is_careful in (False, True)]
        quick, careful = self._graphs if self._graphs and task is None else plain
        is_place = (task or self.task).is_place
        aim, remaining = strategy.aim(self.running, state, goal) if is_place else (goal, goal.new_zeros(len(goal)))
        can_end = is_place and (not isinstance(task, Return) if task else self.cost_name != "custom")
        remaining = remaining if can_end else remaining * torch.nan
        inputs = (*state.tensors, goal.new_full((len(goal),), observed, dtype=torch.bool), aim)
        plans, verdicts, strays, mendable = quick(*inputs, guess, *limits)
        if mendable.any():
            some: Any = slice(None) if plans.is_cuda else mendable  # a graph keeps its shape
            mended = careful(*(x[some] for x in (*inputs, plans, *limits)))
            for whole, part in zip((plans, verdicts, strays), mended, strict=False):
                whole[mendable] = part[mendable[some]]
        require(not plans.isnan().any(), "The model or the cost gave NaN, so there is no plan. Check the observation.")
        return plans, STATUSES[verdicts.cpu().numpy()], strays.cpu().numpy(), remaining.cpu().numpy()

    def _solve(self, task: Task | None, careful: bool, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Propose, optimise and judge, with no wait for the device. A careful search avoids novelty."""
        model, strategy, settings = self.running, self._strategy_for(task), self.model.recipe.planning
        latents, actions, observed, goal, first, *rest = inputs
        state, limits, planner = State(latents, actions), tuple(rest), strategy.search
        cost = partial(task.score, model) if task else self.cost
        penalties: list[Penalty] = [self._constraint] if self._constraint else []
        penalties += strategy.penalties(model) + [partial(novelty, model)] * careful
        penalties += [partial(_unearned, task)] if isinstance(task, Return) else []
        draws = settings.futures, strategy.horizon
        risk = Risk(self._risk, model.heads[Noise].draw(draws, self.generator)) if self._risk else None
        problem = pose(model, state, goal, cost, limits, penalties, risk, bounds=self._bounds)
        plans = as_guess(model, first, limits)
        if careful and isinstance(planner, SamplingPlanner):
            planner = planner.at_most(settings.careful_samples, settings.careful_iterations)
        if strategy.proposals and not (careful and planner):
            former = plans if planner else None
            drawn, paths = propose(model, state, goal, strategy, self.generator, limits, former, self._bounds)
            plans = problem.best(drawn, None if limits or risk else paths)
            if strategy.scales and not problem.discrete:
                problem = replace(problem, unit=drawn[:, :, :1].std(1, keepdim=True).mean(-1, keepdim=True))
        plans = planner.plan(problem, self.generator, plans).actions if planner else plans
        plans = as_commands(model, plans[:, None], limits)[:, 0]
        plans = self._preferred(task, state, goal, cost, first, plans) if careful else plans
        return self._judged(state, goal, cost if task or self._has_users_cost else None, plans, observed)

    def _preferred(
        self, task: Task | None, state: State, goal: Tensor, cost: Cost, bold: Plans, careful: Plans
    ) -> Plans:
        """Standing still is always familiar, so a careful plan that gets nowhere loses to one that is mildly OOD."""
        both, settings = torch.stack([bold, careful], 1), self.model.recipe.planning
        paths = self.running.predict(state, both)
        with_rest = torch.cat([paths, state.summary[:, None, None].expand_as(paths[:, :1])], 1)
        costs = cost(with_rest, goal)
        if isinstance(task, Return):
            costs = costs + task.charge(state, both[:, [0, 1, 1]], with_rest)
        gains = costs[:, 2:] - costs[:, :2]
        is_mild = self.running.ood_score(state, bold, paths[:, 0], observed=False)[:, -1] < settings.mild
        keeps_bold = is_mild & (gains[:, 0] > 0) & (gains[:, 1] < settings.progress * gains[:, 0])
        if self._constraint:
            keeps_bold &= self._constraint.breaches(Imagined(state, goal, both[:, :1], paths[:, :1]))[:, 0] == 0
        return torch.where(keeps_bold[:, None, None], bold, careful)

    def _judged(
        self, state: State, goal: Tensor, users_cost: Cost | None, plans: Plans, observed: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the plans, their indices in STATUSES, their starts' OOD scores, and which are worth a new search."""
        checked = plans if self._constraint or users_cost else plans[:, : self.strategy.checked]
        path = self.running.predict(state, checked)
        verdicts, mendable, strays = (
            torch.zeros_like(observed, dtype=x) for x in (torch.long, torch.bool, torch.float32)
        )
        if self._checks:
            ratios = self.running.signal_ratios(state, checked, path)
            start, predicted = ratios[:, 0, 0].where(observed, 0), ratios[..., 1:]  # as `signal_ratios` orders them
            lost, strays = start > 1, torch.maximum(start, predicted[:, 0, 0])
            refused = (predicted > 1).flatten(1).any(1) | lost
            verdicts, mendable = refused.long(), refused & ~lost
        if self._constraint:
            verdicts[self._constraint.breaches(Imagined(state, goal, plans[:, None], path[:, None]))[:, 0] > 0] = 2
        is_void = path.isnan().flatten(1).any(1)
        if users_cost:
            is_void |= users_cost(path[:, None], goal)[:, 0].isnan()
        return plans.masked_fill(is_void[:, None, None], torch.nan), verdicts, strays, mendable & ~is_void

    def _quick(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._solve(None, False, *inputs)

    def _careful(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._solve(None, True, *inputs)

    def _strategy_for(self, task: Task | None) -> Strategy:
        """Routes and the prior lead only to places, so any other task gets a plain search."""
        if isinstance(task, Return):  # Other searches than by sampling see no cost of actions.
            is_chosen = self._is_chosen and isinstance(self.strategy.search, SamplingPlanner | None)
            return self.strategy if is_chosen else make_strategy("reward", self.model)
        is_guided = self.strategy.subgoals or self.strategy.proposals
        return make_strategy("cem", self.model) if task and not task.is_place and is_guided else self.strategy

    def _earning(self, task: Grounded, embedding: Tensor) -> Return | None:
        if not isinstance(task, Rewarded):
            return None
        if self._return is None or not torch.equal(self._return[0], embedding):
            self._return = embedding.clone(), Return.of(self.model, embedding)
        return self._return[1]

    def to_commands(self, plans: Plans, limits: CommandLimits, last: np.ndarray) -> Float[np.ndarray, "n steps action"]:
        """A robot that starts outside the bounds comes into them no faster than it may move."""
        return limits.followed(self.model.codec.to_raw(plans).cpu().numpy(), last)

    def _unfamiliarity(self, latents: Float[Tensor, "n latent"]) -> Float[np.ndarray, "n"]:
        return self.model.unfamiliarity(latents).cpu().numpy() if self._checks else np.zeros(len(latents))
