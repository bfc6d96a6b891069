"""Pick a model's default planner and cost by trying them, in imagination, on goals from held-out episodes.

The model is both the planner and the judge, so a trial is weak evidence. The first candidate that
reaches nearly every goal is taken. Failing that, the search that keeps closest to the data stands,
unless another is clearly better on the same goals. With little data, a free search towards subgoals
exploits errors that the trial shares, so one that keeps to the prior takes its place.

A system with momentum skips the trial: the learned costs and the prior see one frame, and so no velocity.
"""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Bool
from scipy.special import bdtrc
from torch import Tensor
from torch.nn.functional import mse_loss

from plannable.heads.distances import TRM
from plannable.heads.memory import Memory, assign
from plannable.heads.prior import ActionPrior
from plannable.heads.routes import Routes
from plannable.heads.uncertainty import Uncertainty
from plannable.model.dynamics import State
from plannable.model.recipe import MAX_CHUNKS
from plannable.model.table import LatentTable
from plannable.policy.local import LocalPolicy
from plannable.runtime.progress import Budget, Progress
from plannable.world.world_model import WorldModel


@torch.no_grad()
def choose_planning(
    model: WorldModel, train: LatentTable, held: LatentTable, budget: Budget, progress: Progress
) -> dict[str, Any]:
    """`budget` counts one decision for one goal as a step."""
    rules = model.recipe.trial
    fallback, can_try = rules.candidates[0], all(kind in model.heads for kind in (Routes, ActionPrior, Uncertainty))
    if (has_momentum := _has_momentum(model, held)) or len(train) < rules.fewest_frames or not can_try:
        planner, cost = rules.with_momentum if has_momentum else fallback if can_try else ("cem", "latent")
        return {"planner": planner, "cost": cost, "imagined_success": {}}
    may_decide = budget.meter()
    state, goals, chunks = _tasks(model, held)
    candidates = ((rules.routed[len(train.acted) >= rules.little_data], "reach"), *rules.candidates)
    candidates = tuple(each for each in candidates if TRM in model.heads or each[1] not in ("trm", "hybrid"))
    trials, chosen = {}, fallback
    for index, (planner, cost) in enumerate(candidates):
        progress("choose planner", index / len(candidates), f"{planner} with {cost}")
        policy = LocalPolicy(model, cost, planner, cautious=False, guard=False, compile=False)
        reached = _trial(policy, state, goals, chunks, may_decide)
        if reached is None:
            break
        trials[planner, cost] = reached
        if reached.float().mean() >= rules.good_enough:
            chosen = planner, cost
            break
    if chosen == fallback and fallback in trials:
        best = max(trials, key=lambda candidate: int(trials[candidate].sum()))
        chosen = best if _clearly_better(trials[best], trials[fallback], rules.significance) else fallback
    progress("choose planner", 1.0, " with ".join(chosen))
    rates = {" with ".join(candidate): reached.float().mean().item() for candidate, reached in trials.items()}
    return {"planner": chosen[0], "cost": chosen[1], "imagined_success": rates}


@torch.no_grad()
def imagined_success(model: WorldModel, held: LatentTable) -> Tensor:
    """Measure that of the model's default agent, on later frames of held-out episodes."""
    rows = held.windows(held.most_chunks(5) + 1, model.recipe.trial.goals)
    budgets = torch.full_like(rows[:, 0], 2 * rows.shape[1])
    policy = LocalPolicy(model, cautious=False, compile=False)
    reached = _trial(policy, held.state(rows[:, :1]), held.latents[rows[:, -1]], budgets, Budget().meter())
    assert reached is not None
    return reached.float().mean()


def _has_momentum(model: WorldModel, held: LatentTable) -> bool:
    """Say whether the frames before the present one at least halve the error of a rollout."""
    known = model.config.predictor.history
    if known == 1 or held.most_chunks(known + 2) < known + 2:
        return False
    rows = held.windows(known + 3, 256)
    chunks, future = held.chunks(rows[:, known - 1 : -1]), held.latents[rows[:, known:]]
    full, single = (
        mse_loss(model.predict(held.state(rows[:, first:known]), chunks), future) for first in (0, known - 1)
    )
    return bool(full < single / 2)


def _tasks(model: WorldModel, held: LatentTable) -> tuple[State, Tensor, Tensor]:
    """Make starts, goals, and budgets of twice the known way there, in chunks.

    A goal is a later frame of its episode, unless memory knows of routes that no rollout spans. Then half are such.
    """
    ahead, routes = held.most_chunks(10), model.heads[Routes]
    rows = held.windows(ahead + 1, model.recipe.trial.goals)
    starts, goals = held.latents[rows[:, 0]], held.latents[rows[:, -1]]
    budgets = torch.full((len(rows),), 2 * ahead, device=rows.device)
    pool = held.latents[:: len(held) // 256 + 1]
    lengths = routes.steps[assign(starts, routes.landmarks)][:, assign(pool, routes.landmarks)].float()
    longest, which = (lengths.nan_to_num(posinf=0) / model.action_block).max(1)
    far = (longest > 0.6 * MAX_CHUNKS) & (torch.arange(len(rows), device=rows.device) % 2 == 0)
    goals = torch.where(far[:, None], pool[which], goals)
    budgets = torch.where(far, 2 * longest.long(), budgets)
    return held.state(rows[:, :1]), goals, budgets.clamp_max(4 * MAX_CHUNKS)


def _trial(
    policy: LocalPolicy, state: State, goals: Tensor, budgets: Tensor, may_decide: Callable[[int], bool]
) -> Bool[Tensor, "goals"] | None:
    """Say which goals are reached, or `None` if the budget runs out.

    Each prediction is moved to the nearest remembered frame, so that errors cannot add up to an unreal state.
    """
    model = policy.model
    reached = torch.zeros_like(budgets, dtype=torch.bool)
    live = torch.arange(len(goals), device=goals.device)
    plans = None
    while len(live):
        if not may_decide(len(live)):
            return None
        plans = policy.search(state, goals[live], plans)[0]
        predicted = model.predict(state, plans[:, :1])
        around = model.heads[Memory].nearby(predicted[:, 0])[0]
        latents = around[range(len(live)), (around - predicted).square().sum(-1).argmin(1)]
        state = model.advance(state, plans[:, 0], latents)
        reached[live] = policy.task.is_met(model, state.summary, goals[live])
        budgets = budgets - 1
        going = ~reached[live] & (budgets[live] > 0)
        live, state, plans = live[going], state[going], plans[going]
    return reached


def _clearly_better(first: Bool[Tensor, "goals"], second: Bool[Tensor, "goals"], significance: float) -> bool:
    """Apply the sign test, on the goals where they differ. A trial that mostly fails is no evidence."""
    wins, differing = int((first & ~second).sum()), int((first ^ second).sum())
    return first.float().mean().item() > 0.5 and differing > 0 and bdtrc(wins - 1, differing, 0.5) < significance
