"""Ways to plan, by the names that a recipe gives them, and the proposals from the action prior that start a search."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plannable.heads.distances import Reach
from plannable.heads.noise import Noise
from plannable.heads.prior import ActionPrior
from plannable.heads.routes import Routes
from plannable.model.dynamics import State
from plannable.model.recipe import MAX_CHUNKS, changed
from plannable.planning.gradients import GaussNewton, GradientDescent
from plannable.planning.mcts import MCTS
from plannable.planning.penalties import (
    Bounds,
    Limits,
    Penalty,
    hazard,
    implausibility,
    imprecision,
    infeasibility,
    search_bounds,
)
from plannable.planning.problem import Candidates, Planner, Plans, one_hot_of
from plannable.planning.sampling import CEM, ICEM, MPPI
from plannable.runtime.errors import require
from plannable.tasks.observation import Latents
from plannable.world.world_model import WorldModel


@dataclass(frozen=True)
class Strategy:
    """It names a search, and what it starts from and aims at."""

    search: Planner | None  # None follows the best proposal as it is
    proposals: int = 0  # plans drawn from the action prior, the best of which starts the search
    subgoals: bool = False  # aim at the next landmark on a remembered route, rather than at the goal
    avoids_leaps: bool = False  # penalise infeasible transitions
    patience: float = 2.5  # the horizon slack: the longest time that a proposal allows, over what `reach` needs
    adapts: bool = False  # take routes where they know better than `reach`, and go round noisy places
    scales: bool = False  # take the deviation among the proposals as the unit of the search's spread
    trust: float = 0.0  # the steps that a nat of implausibility costs, for each value of a chunk
    precision: float = 0.0  # the chunks that it costs to stay a chunk or more from the goal in latent distance
    checked: int = MAX_CHUNKS  # the first chunks of a plan, which have to be in distribution

    def __post_init__(self) -> None:
        require(self.proposals >= (self.search is None), "A strategy needs a search or at least one proposal.")

    @property
    def horizon(self) -> int:
        return self.search.horizon if self.search else 1

    def aim(self, model: WorldModel, state: State, goal: Tensor) -> tuple[Tensor, Tensor]:
        """Give the next subgoal or the goal itself, and the steps to the goal, or with no `reach` its distance."""
        direct = model.heads[Reach](state.summary, goal, state.change) if Reach in model.heads else None
        if (self.adapts and Routes in model.heads) or self.subgoals:
            aim, steps = model.heads[Routes].ahead(state, goal, direct if self.adapts else None)
            return aim, steps.where(steps.isfinite(), torch.nan if direct is None else direct)
        return goal, (state.summary - goal).norm(dim=1) if direct is None else direct

    def penalties(self, model: WorldModel) -> list[Penalty]:
        knows_noise = Noise in model.heads
        wanted: list[tuple[Any, Penalty]] = [
            (self.avoids_leaps, partial(infeasibility, model)),
            (self.adapts and knows_noise, partial(hazard, model)),
            (self.trust, partial(implausibility, model, self.trust)),
            (self.precision and knows_noise, partial(imprecision, model, self.precision)),
        ]
        return [penalty for is_wanted, penalty in wanted if is_wanted]


SEARCHES = dict(cem=CEM, icem=ICEM, mppi=MPPI, mcts=MCTS, gradient=GradientDescent, gauss_newton=GaussNewton)
Planning = str | Planner | Strategy | None


def defaults(model: WorldModel) -> tuple[str, str]:
    """Name the model's default planner and cost. One of format version 2 keeps its own until it is fitted again."""
    settings, chosen = model.recipe.planning, model.record.get("planning", {}) if Reach in model.heads else {}
    planner = chosen.get("planner", "auto" if Reach in model.heads and ActionPrior in model.heads else "cem")
    return settings.planner or planner, settings.cost or chosen.get(
        "cost", "reach" if Reach in model.heads else "latent"
    )


def make_strategy(planner: Planning, model: WorldModel) -> Strategy:
    planner = planner or defaults(model)[0]
    if not isinstance(planner, str):
        return planner if isinstance(planner, Strategy) else Strategy(planner)
    name, known = planner.lower().replace("-", "_"), model.recipe.planning.strategies
    require(name in known, f"There is no planner '{planner}'. Choose from {', '.join(known)}.")
    kind, path = known[name].get("search", "cem"), f".planning.strategies.{name}"
    require(kind is None or kind in SEARCHES, f"There is no search '{kind}'. Choose from {list(SEARCHES)}.")
    own = {key: x for key, x in known[name].items() if key in Strategy.__annotations__ and key != "search"}
    search = kind and changed(
        SEARCHES[kind](), {k: x for k, x in known[name].items() if k not in (*own, "search")}, path
    )
    # Passive episodes show what cannot be done, such as crossing a wall, but not what trying it does.
    return Strategy(search, **{"avoids_leaps": model.config.predictor.null_action and Reach in model.heads, **own})


def propose(
    model: WorldModel,
    state: State,
    goal: Tensor,
    strategy: Strategy,
    generator: torch.Generator,
    limits: Limits = (),
    former: Plans | None = None,
    bounds: Bounds | None = None,
) -> tuple[Candidates, Latents]:
    """Follow the action prior in imagination, and give the candidates with their predictions. `former` ones join them.

    The first sample takes the likeliest mode at each step. The others draw one, and allow more or less time.
    """
    prior, codec, goal, state = model.heads[ActionPrior], model.codec, goal[:, None], state.unsqueeze()
    samples, horizon = strategy.proposals + (former is not None), strategy.horizon
    free = (torch.arange(samples, device=goal.device) > 0)[:, None]
    slack = torch.linspace(1, strategy.patience, samples, device=goal.device)
    steps = model.heads[Reach](state.summary, goal, state.change) * slack
    low, high = bounds or search_bounds(model)
    last = limits[0][:, None] if limits else state.command(len(low))
    chunks, latents = [], []
    for time in range(horizon):
        motion = prior.motion_in(model, state, last)
        weights, means, spreads = prior(state.summary, goal, steps, motion, codec.block)
        gumbel = -torch.empty_like(weights).exponential_(generator=generator).log()
        mode = (weights + free * gumbel).argmax(-1)[..., None, None]
        mean, spread = (x.take_along_dim(mode, -2).reshape(*steps.shape, codec.block, -1) for x in (means, spreads))
        noise = torch.randn((*steps.shape, 1, len(low)), generator=generator, device=goal.device)
        actions = mean + model.recipe.planning.proposal_noise * spread * free[..., None] * noise
        chunks.append(one_hot_of(actions) if codec.space.choices else actions.clamp(low, high).flatten(-2))
        if former is not None:
            chunks[-1][:, -1] = former[:, time]
        chunk = codec.from_changes(chunks[-1][:, :, None], last)[:, :, 0]
        state, steps, last = model.advance(state, chunk), steps - codec.block, chunk[..., -len(low) :]
        latents.append(state.latent)
    return torch.stack(chunks, 2), torch.stack(latents, 2)
