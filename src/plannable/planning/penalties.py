"""Pose a planning problem, with penalties that compose: a constraint, risk, hazard, novelty and infeasibility."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from plannable.heads.distances import Reach
from plannable.heads.noise import Noise
from plannable.heads.prior import ActionPrior
from plannable.heads.uncertainty import Uncertainty
from plannable.model.dynamics import State, join_time
from plannable.planning.problem import Candidates, Plans, Problem, within_reach
from plannable.tasks.observation import Cost, Costs, Latents
from plannable.world.rollouts import Predicate, holds, on_the_way
from plannable.world.world_model import WorldModel

Limits = tuple[Tensor, ...]
"""Each problem's last normalised action and the largest change from one to the next, or nothing if neither matters."""
Bounds = tuple[Float[Tensor, "width"], Float[Tensor, "width"]]


def search_bounds(model: WorldModel, tried_only: bool = False) -> Bounds:
    """Give those of one step of a candidate, in which a target is its change from the step before."""
    codec = model.codec
    low, high = model.heads[Uncertainty].tried_within(*codec.bounds()) if tried_only else codec.bounds()
    if not codec.has_targets:
        return low, high
    logged = low.new_tensor([x.max_change or math.inf for x in model.schema.actions] or math.inf) / codec.std
    largest = logged.minimum(high - low) / codec.step
    return low.where(codec.step == 0, -largest), high.where(codec.step == 0, largest)


def as_commands(model: WorldModel, candidates: Candidates, limits: Limits) -> Candidates:
    """Give the normalised chunks that would run."""
    return within_reach(model.codec.from_changes(candidates, limits[0][:, None]), *limits) if limits else candidates


def as_guess(model: WorldModel, plans: Plans, limits: Limits) -> Plans:
    """Give the candidates that stand for plans of normalised chunks."""
    return model.codec.to_changes(plans, limits[0]) if limits else plans


@dataclass(frozen=True)
class Imagined:
    """Candidates as they would run, and what the model predicts of them."""

    state: State
    goal: Float[Tensor, "problems width"]
    candidates: Candidates
    latents: Latents  # which under risk has an axis of sampled futures after that of the samples
    extra: tuple[Tensor, ...] = ()  # whatever else the caller gave each problem
    limits: Limits = ()

    @property
    def expected(self) -> Latents:
        return self.latents.mean(2) if self.latents.ndim == 5 else self.latents


Penalty = Callable[[Imagined], Costs]


def pose(
    model: WorldModel,
    state: State,
    goal: Tensor,
    cost: Cost,
    limits: Limits = (),
    penalties: Sequence[Penalty] = (),
    risk: "Risk | None" = None,
    extra: tuple[Tensor, ...] = (),
    bounds: Bounds | None = None,
) -> Problem:
    """Make the problem whose candidates are predicted as they would run under the `limits`."""
    size = len(state.tensors)

    def dynamics(start: tuple[Tensor, ...], candidates: Candidates) -> Tensor:
        state, limited = State(*start[:size]), as_commands(model, candidates, start[size : size + len(limits)])
        return model.heads[Noise].futures(model, state, limited, risk.normal) if risk else model.predict(state, limited)

    @torch.no_grad()
    def penalty(start: tuple[Tensor, ...], candidates: Candidates, latents: Latents) -> Costs:
        goal, *rest = start[size + len(limits) :]
        own = start[size : size + len(limits)]
        imagined = Imagined(State(*start[:size]), goal, as_commands(model, candidates, own), latents, tuple(rest), own)
        return reduce(torch.add, (each(imagined) for each in penalties))

    # The rows of one rollout are enough to fill a GPU, or few enough to stay in a CPU's cache.
    rows = 16_384 if goal.is_cuda else 320 if model.config.predictor.hidden > 512 else 1024
    if risk:
        cost, rows = CVaR(cost, risk.share), max(1, rows // len(risk.normal))
    start, codec = (*state.tensors, *limits, goal, *extra), model.codec
    shape = (*(bounds or search_bounds(model)), codec.block, bool(codec.space.choices), rows)
    return Problem(start, goal, dynamics, cost, *shape, penalty if penalties else None)


@dataclass(frozen=True)
class Risk:
    share: float
    normal: Float[
        Tensor, "futures horizon latent+rank"
    ]  # Every candidate meets this noise, so luck does not rank them.


@dataclass(frozen=True)
class CVaR:
    """The conditional value at risk (Rockafellar and Uryasev, 2000) is a cost's mean over the worst `share` of futures.

    A share of 1 is risk-neutral.
    """

    cost: Cost
    share: float

    def __call__(self, futures: Float[Tensor, "problems samples futures horizon latent"], goal: Tensor) -> Costs:
        costs = self.cost(futures.flatten(1, 2), goal).unflatten(1, futures.shape[1:3])
        return costs.topk(math.ceil(self.share * costs.shape[-1])).values.mean(-1)


def novelty(model: WorldModel, imagined: Imagined) -> Costs:
    """Among plans that are all out of distribution, the later and the milder that is, the better."""
    scores = model.ood_score(imagined.state, imagined.candidates, imagined.expected, observed=False)
    return model.recipe.planning.novelty_penalty * torch.where(scores > 1, 1 + scores.log(), 0).mean(-1)


def hazard(model: WorldModel, imagined: Imagined) -> Costs:
    """Charge for passing where the outcome of an action is far from certain."""
    before = imagined.state.path(imagined.expected)[:, :, :-1]
    return model.action_block * model.heads[Noise].hazard(before, imagined.candidates, model.recipe.planning).sum(-1)


def implausibility(model: WorldModel, weight: float, imagined: Imagined) -> Costs:
    """Charge for actions that the data would not have taken, since a search finds the model's errors there.

    The charge is how much less likely they are under the action prior than its best guess. It counts for as little as
    the logged behaviour was direct, so it holds a plan close to an expert's demonstrations and leaves it free where the
    data wandered. For absolute targets it always counts, and adds up over the joints, so that idle ones do not dilute
    it. That keeps their plans as smooth and as slow as the log.
    """
    prior, reach, state = model.heads[ActionPrior], model.heads[Reach], imagined.state
    before, goal, chunks = state.path(imagined.expected)[:, :, :-1], imagined.goal, imagined.candidates
    block, width, settings = model.action_block, model.config.action_width, model.recipe.planning
    elapsed = block * torch.arange(before.shape[2], device=goal.device)
    steps = reach(state.summary, goal, state.change)[:, None, None] - elapsed
    changes = join_time(state.change[:, None, None], before.diff(dim=2))
    last = imagined.limits[0] if imagined.limits else state.command(width)
    known = torch.stack([state.command(width, 2), last], 1)[:, None]
    commands = join_time(known, chunks.flatten(2).unflatten(2, (-1, width)))
    motion = prior.motion(model, before, changes, commands[:, :, 1:-1:block], commands[:, :, :-2:block])
    chunks = model.codec.to_changes(chunks, last[:, None])
    misfit = prior.misfit(
        prior(before, goal[:, None, None], steps.expand(before.shape[:3]), motion, block), chunks, excess=True
    )
    share = settings.each_target * width if model.codec.has_targets else reach.directness**settings.directness_power
    return weight * share * misfit.mean(-1)


def imprecision(model: WorldModel, weight: float, imagined: Imagined) -> Costs:
    """Charge for the latent distance from the goal, up to a chunk's movement. So near, a count of steps is too flat."""
    gaps = (imagined.expected - imagined.goal[:, None, None]).square().mean(-1).sqrt()
    return weight * model.action_block * (gaps / model.heads[Noise].shape["stride"]).tanh().mean(-1)


def infeasibility(model: WorldModel, imagined: Imagined) -> Costs:
    """Charge for predicted transitions that `reach` knows to take longer than a chunk, such as through a wall."""
    path, settings = imagined.state.path(imagined.expected), model.recipe.planning
    needed = model.heads[Reach](path[:, :, :-1], path[:, :, 1:])
    return settings.infeasible_penalty * (needed - settings.feasible * model.action_block).relu().sum(-1)


@dataclass(frozen=True)
class Constraint:
    """Keeps plans out of the latents that are `forbidden`."""

    model: WorldModel
    forbidden: Predicate
    is_absolute: Bool[Tensor, "action"]  # A hold repeats these values,
    rest: Float[Tensor, "chunk"]  # and sets the others to these.

    def __call__(self, imagined: Imagined) -> Costs:
        breaches = self.breaches(imagined)
        return self.model.recipe.planning.constraint_penalty * (breaches + (breaches > 0))

    def breaches(self, imagined: Imagined) -> Costs:
        """Measure the share of the points along each plan that break the constraint.

        The first chunk is the one that will run, so it is also followed step by step, by predicting each beginning of
        it with a hold after that. An agent that has strayed just inside may use its first step to back out, which for
        a goal that is a place means away from that.
        """
        model, goal, path = self.model, imagined.goal, imagined.state.path(imagined.latents)
        block, count, here = model.action_block, model.recipe.planning.constraint_points, path[..., :1, :]
        points = on_the_way(path[..., :-1, :], imagined.latents, count).flatten(-3, -2)
        broken = holds(self.forbidden, points.flatten(1, -2)[:, :, None]).view(points.shape[:-1])
        backs_out = holds(self.forbidden, here)
        if goal.shape[-1] == here.shape[-1]:
            towards = goal.view(len(goal), *[1] * (here.ndim - 2), -1) - here
            backs_out = backs_out & (((path[..., 1:2, :] - here) * towards).sum(-1) < 0)
        broken[..., : -(-count // block) - 1] &= ~backs_out
        shares = broken.flatten(2).float().mean(-1)
        if block == 1:
            return shares
        steps = imagined.candidates[:, :, 0].unflatten(-1, (block, -1))
        holding = torch.where(self.is_absolute, steps[:, :, :-1, None], self.rest.view(block, -1))
        has_run = torch.ones(block - 1, block, dtype=torch.bool, device=steps.device).tril()[..., None]
        stops = model.predict(
            imagined.state, torch.where(has_run, steps[:, :, None], holding).flatten(-2)[..., None, :]
        )
        stopped = holds(self.forbidden, stops.flatten(1, 2)).view(*stops.shape[:3])
        return (shares + stopped.float().mean(-1)) / 2
