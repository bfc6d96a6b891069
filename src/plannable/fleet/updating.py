"""Retrain the predictor on a ledger, with the encoder frozen, and judge the result on held-out transitions.

Every update starts again from the original model, so that a version depends on nothing but the ledger.
"""

import copy
import math
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import torch

from plannable.data.transitions import ANOMALOUS
from plannable.fleet.ledger import Log
from plannable.fleet.verification import Curated, Partition, curate, squared_errors, surprises
from plannable.heads.base import fit_heads
from plannable.heads.memory import Memory
from plannable.heads.surprise import Surprise
from plannable.model.table import Experience, LatentTable
from plannable.model.trainer import Losses, Objective, Trainer
from plannable.policy.local import LocalPolicy
from plannable.runtime.progress import Budget, Progress, silent
from plannable.training.objectives import RolloutObjective
from plannable.world.world_model import WorldModel


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    limit: float  # which the value must not exceed

    @property
    def passed(self) -> bool:
        return self.value <= self.limit

    def __str__(self) -> str:
        return f"{self.name} is {self.value:.3g}, against a limit of {self.limit:.3g}"


@dataclass(frozen=True)
class Update:
    model: WorldModel | None  # the candidate, if it passed
    reason: str
    checks: list[Check] = field(default_factory=list)
    superseded: list[int] = field(default_factory=list)
    suspects: list[str] = field(default_factory=list)
    contributors: list[str] = field(default_factory=list)  # whose transitions it learned from


def update(
    base: WorldModel,
    current: WorldModel,
    log: Log,
    trusted: Collection[str] = (),
    steps: int = 1500,
    progress: Progress = silent,
) -> Update:
    """A candidate has to beat `current`, which is `base` or an earlier update of it."""
    partition = Partition(base)
    data = curate(base, current, partition, log, trusted)
    if min(len(data.held), len(data.train)) < base.recipe.updating.fewest:
        left_out = f" Those of {data.suspects} diverge where no one else bears them out." if data.suspects else ""
        return Update(None, f"There are too few usable transitions.{left_out}", suspects=data.suspects)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        old, old_held = _still_valid(base, partition, data.superseded)
        candidate = base.fork()
        candidate.predictor = copy.deepcopy(base.predictor).requires_grad_()
        mixed = _Mixed(candidate, data, old)
        rate, decay = base.recipe.updating.learning_rate, base.recipe.updating.weight_decay
        Trainer(mixed, rate, decay, 0, base.recipe.optimiser).finish(Budget(steps), "update predictor", progress)
        candidate.eval().requires_grad_(False)
        checks = _prediction_checks(candidate, current, partition, data, old_held)
        if all(check.passed for check in checks):
            checks.append(_refresh(candidate, current, data, old, old_held, steps, progress))
    failed = [check for check in checks if not check.passed]
    reason = f"Not promoted: {failed[0]}." if failed else "Every held-out check passed."
    contributors = sorted({*data.train.contributors, *data.held.contributors})
    return Update(None if failed else candidate, reason, checks, data.superseded, data.suspects, contributors)


def _still_valid(base: WorldModel, partition: Partition, superseded: list[int]) -> tuple[Experience, Experience]:
    """Give the remembered frames outside those regions, to train on and to hold out.

    A change does not end at a region's edge, so the regions beside them cannot show that a candidate is wrong.
    """
    old, block = base.heads[Memory].experience(), base.action_block
    regions, owners = partition.locate(old.latents), old.owners()
    valid, held = ~np.isin(regions, superseded), owners % 10 == 0
    crosses = (valid[1:] != valid[:-1]) & (owners[1:] == owners[:-1])
    apart = valid & ~np.isin(regions, [regions[:-1][crosses], regions[1:][crosses]])
    judging = old.only(apart & held, block + 1)
    return old.only(valid & ~held, block + 1), judging if judging.is_active.any() else old.only(valid & held, block + 1)


class _Mixed(Objective):
    """Reported transitions by priority, single and in runs, beside rollouts of old data."""

    def __init__(self, model: WorldModel, data: Curated, old: Experience) -> None:
        super().__init__()
        new, batch = _as_experience(data.train, model.device).table(model), model.recipe.updating.batch
        priority = torch.zeros(len(new), device=model.device)
        priority[new.starts(1)] = torch.tensor(data.priority, dtype=torch.float32, device=model.device)
        parts = {"single": RolloutObjective(model.predictor, new, batch, 1, priority)}
        parts["runs"] = RolloutObjective(model.predictor, new, batch // 2, 3, priority)
        if old.is_active.any():
            parts["old"] = RolloutObjective(model.predictor, old.table(model), batch, 3)
        self.parts = torch.nn.ModuleDict(parts)

    def forward(self) -> Losses:
        return {name: torch.stack(list(part().values())).mean() for name, part in self.parts.items()}


def _prediction_checks(
    candidate: WorldModel, current: WorldModel, partition: Partition, data: Curated, old: Experience
) -> list[Check]:
    held, rules = data.held, current.recipe.updating
    after, before = squared_errors(candidate, held), squared_errors(current, held)
    ratios = {
        name: float(after[own].mean() / (before[own].mean() + 1e-12))
        for name in sorted(set(held.contributors))
        if (own := held.contributors == name).sum() >= min(rules.fewest, len(held) // 10)
    }
    typical = float(np.median([*ratios.values()] or [math.inf]))
    checks = [Check("the error on reported transitions, over the present one", typical, rules.gain)]
    checks += [Check(f"that ratio for the contributor '{name}'", ratio, rules.harm) for name, ratio in ratios.items()]
    if old.is_active.any():
        table = old.table(candidate).acted
        (*_, ours), (*_, changes, theirs) = (table.transitions(model, 4096) for model in (candidate, current))
        present = max(float(theirs.square().mean()), rules.negligible * float(changes.square().mean()), 1e-12)
        checks.append(
            Check("that ratio on old data that still holds", float(ours.square().mean()) / present, rules.harm)
        )
    if data.superseded:
        new = np.isin(partition.locate(held.before), data.superseded)
        still = np.square(held.after - held.before)[new].mean() if new.any() else 0.0
        error = float(after[new].mean() / still) if still else math.inf
        checks.append(
            Check("the error where old data is superseded, over that of “nothing changes”", error, rules.learned)
        )
    return checks


def _refresh(
    candidate: WorldModel,
    current: WorldModel,
    data: Curated,
    old: Experience,
    old_held: Experience,
    steps: int,
    progress: Progress,
) -> Check:
    """Costs and routes would take a teleport for a short cut, so they learn only what the new predictor explains."""

    def table(remembered: Experience, log: Log) -> LatentTable:
        return (remembered + _as_experience(log, candidate.device)).table(candidate)

    held = table(old_held, data.held).acted
    before = candidate.heads
    candidate.heads = fit_heads(candidate, held, held, steps, [Surprise.name], heads=before)
    explained = data.train[surprises(candidate, data.train) < ANOMALOUS - 0.5]
    train = table(old, explained)
    candidate.heads = fit_heads(candidate, train, held, steps, heads=before, previous=before, progress=progress)
    reached = [imagined_success(model, held) for model in (current, candidate)]
    lost, limit = float(reached[0] - reached[1]), current.recipe.updating.lost_goals
    return Check("the share of held-out goals that is lost in imagination", lost, limit)


@torch.no_grad()
def imagined_success(model: WorldModel, held: LatentTable) -> float:
    """Measure that of the default agent, on later frames of held-out episodes. It can only show a broken update.

    Each prediction is moved to the nearest remembered frame, so that errors cannot add up to an unreal state.
    """
    rows = held.windows(held.most_chunks(5) + 1, model.recipe.updating.goals)
    policy, state, goals, plans = (
        LocalPolicy(model, cautious=False, compile=False),
        held.state(rows[:, :1]),
        held.latents[rows[:, -1]],
        None,
    )
    for _ in range(2 * rows.shape[1]):
        plans = policy.search(state, goals, plans)[0]
        predicted = model.predict(state, plans[:, :1])
        around = model.heads[Memory].nearby(predicted[:, 0])[0]
        state = model.advance(
            state, plans[:, 0], around[range(len(goals)), (around - predicted).square().sum(-1).argmin(1)]
        )
        going = ~policy.task.is_met(model, state.summary, goals)
        state, goals, plans = state[going], goals[going], plans[going]
        if not len(goals):
            break
    return 1 - len(goals) / len(rows)


def _as_experience(log: Log, device: torch.device) -> Experience:
    """A ledger has no latents within a chunk, so those are interpolated."""
    block, begins = log.actions.shape[1], log.predecessors() == 0
    shares = np.arange(block + 1, dtype=np.float32)[:, None] / block
    latents = log.before[:, None] * (1 - shares) + log.after[:, None] * shares
    actions = np.concatenate([log.actions, log.actions[:, -1:]], 1)
    kept = np.ones(latents.shape[:2], bool)
    kept[:, -1] = np.roll(begins, -1)  # elsewhere, the next transition begins with that frame
    is_exact = np.broadcast_to(np.arange(block + 1) % block == 0, kept.shape)
    lengths = np.diff([*np.flatnonzero(begins), len(log)]).astype(int) * block + 1
    frames, taken, exact = (torch.from_numpy(x[kept]).to(device) for x in (latents, actions, is_exact))
    return Experience(frames, taken, exact, lengths, np.ones(len(lengths), bool), np.full(len(lengths), -1))
