"""Radial rotations of the latent space, and how small a one before the cost would change the planner's mind."""

import math
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy import optimize, stats
from torch import Tensor

from plannable.audit.case import Case, Finding
from plannable.audit.worlds import Pool
from plannable.heads.anchors import Anchors
from plannable.planning.guard import Chart, Charted, check_networks, checked_chart
from plannable.planning.sampling import CEM
from plannable.policy.agent import Agent
from plannable.runtime.errors import DistortedHandOff
from plannable.tasks.observation import Cost


@dataclass(frozen=True)
class Twist:
    """T(z) = R(angle + strength · α(‖z‖²)) z, where α(s) = height · exp(−((s − centre) / width)²) − level."""

    planes: Float[Tensor, "planes 2 latent"]  # orthonormal pairs; each turns from its first axis to its second
    centre: float
    width: float
    height: float = 1.0
    level: float = 0.0
    strength: float = 1.0
    angle: float = 0.0

    def angles(self, shells: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
        bump = self.height * (-((shells - self.centre) / self.width).square()).exp()
        return self.angle + self.strength * (bump - self.level)

    def __call__(self, latents: Float[Tensor, "*batch latent"]) -> Float[Tensor, "*batch latent"]:
        first, second = self.planes.to(latents).unbind(1)
        x = latents @ first.T
        y = latents @ second.T
        angles = self.angles(latents.square().sum(-1, keepdim=True))
        shrink, sine = angles.cos() - 1, angles.sin()
        return latents + (shrink * x - sine * y) @ first + (sine * x + shrink * y) @ second

    def displacement(self) -> float:
        """E‖T(z) − z‖² over N(0, I). A shell's mass is spread evenly, so it is an integral over the radius."""
        planes, _, latent = self.planes.shape
        bump = self.centre + self.width * np.linspace(-6, 6, 241)
        shells = np.union1d(np.linspace(0, math.sqrt(latent) + 8, 400) ** 2, bump[bump > 0])
        nodes, weights = np.polynomial.legendre.leggauss(3)
        halves = np.diff(shells)[:, None] / 2
        s = shells[:-1, None] + halves * (1 + nodes)
        turned = 4 * np.sin(self.angles(torch.from_numpy(s)).numpy() / 2) ** 2
        return float((halves * weights * stats.chi2.pdf(s, latent) * turned * s).sum() * 2 * planes / latent)

    def within(self, budget: float) -> "Twist":
        """Set it to the strength whose displacement is the budget, or else at that of half a turn."""
        strongest = math.pi / abs(self.height)
        if replace(self, strength=strongest).displacement() <= budget:
            return replace(self, strength=strongest)
        found = optimize.brentq(lambda s: replace(self, strength=s).displacement() - budget, 0, strongest, rtol=1e-3)
        return replace(self, strength=found)


def plane_through(first: Float[Tensor, "latent"], second: Float[Tensor, "latent"]) -> Float[Tensor, "1 2 latent"]:
    return torch.linalg.qr(torch.stack([first, second], 1).cpu()).Q.T[None].to(first.device)


def random_twist(latents: Float[Tensor, "n latent"], rng: np.random.Generator) -> Twist:
    """Draw one in a plane and on a shell that the data occupies, from very thin to as wide as the data."""
    first, second, third = latents[rng.integers(len(latents), size=3)]
    spread = float(latents.square().sum(1).std()) + 1e-9
    width, height = spread * 10 ** rng.uniform(-1.5, 0.3), rng.choice([-1.0, 1.0])
    return Twist(plane_through(first, second), float(third.square().sum()), width, float(height))


def margin(chart: Chart, better: Tensor, worse: Tensor, goal: Tensor) -> float:
    """C(a⁻) − C(a⁺) under the `latent` cost. Below zero, the choice has flipped."""
    return float((chart(worse) - chart(goal)).square().sum() - (chart(better) - chart(goal)).square().sum())


def flipping_strength(twist: Twist, better: Tensor, worse: Tensor, goal: Tensor) -> float | None:
    """Give the least strength, up to the twist's own, at which the margin vanishes."""

    def at(strength: float) -> float:
        return margin(replace(twist, strength=strength), better, worse, goal)

    ladder = np.linspace(0, twist.strength, 33)
    rung = next((i for i, strength in enumerate(ladder) if at(strength) < 0), None)
    return None if rung is None else 0.0 if rung == 0 else optimize.brentq(at, ladder[rung - 1], ladder[rung])


BUDGETS = (1e-4, 1e-3, 1e-2, 1e-1)  # of displacement, as shares of E‖z‖²
RIVALS = 8  # candidates of a problem. Among many more, some pair is always all but tied
RANDOM_TWISTS, AIMED_PROBLEMS = 24, 12
WIDTHS = (0.03, 0.3)  # of an aimed twist's shell, in deviations of ‖z‖²
STRENGTHS = np.pi * np.geomspace(1e-3, 1, 16)
STRESSED_COSTS = ("latent", "trm", "hybrid", "reach")
SEARCH = CEM(64, 2, 8)
CLOSED_LOOP_SECONDS = 25.0


@dataclass(frozen=True)
class Flip:
    twist: Twist
    displacement: float  # as a share of E‖z‖²
    problem: int


def check_gauge(case: Case) -> Finding:
    model = case.model
    figures, plots = stress_test(case, rivals(case.pool)) if case.pool and model.config.latent > 1 else ({}, {})
    try:
        check_networks(model)
        if case.chart:
            checked_chart(model, case.chart)
    except DistortedHandOff as refusal:
        return replace(refused(refusal), figures=figures, plots=plots)
    stakes = ""
    if (smallest := figures.get("smallest_flip")) is not None:
        stakes = (
            f" It matters: a rotation that keeps N(0, I) and displaces {smallest:.1g} of a latent's squared length "
            f"would flip the choice of the cost “{case.cost}” in the median problem."
        )
    if Anchors in model.heads or model.is_wrapped:
        return Finding("gauge", "pass", f"The planner gets the model's own latents.{stakes}", figures, plots=plots)
    summary = f"The model has no anchors to guard its networks.{stakes}"
    return Finding("gauge", "warn", summary, figures, "no anchors", "plannable fit MODEL DATA", plots=plots)


def refused(refusal: DistortedHandOff) -> Finding:
    return Finding("gauge", "fail", refusal.problem, cause=refusal.cause, fix=refusal.fix)


def rivals(pool: Pool) -> Pool:
    return replace(pool, predicted=pool.predicted[:, :RIVALS], truth=pool.truth[:, :RIVALS])


def flipped(pool: Pool, cost: Cost, chart: Chart) -> Bool[np.ndarray, "problems"]:
    return pool.scores(Charted(cost, chart)).argmin(1) != pool.scores(cost).argmin(1)


def smallest_flip(pool: Pool, cost: Cost, problem: int, spread: float) -> Flip | None:
    """Aim at the shells of the winner, the runner-up and the goal, in the plane of each and its way to the goal."""
    paths, goal = pool.predicted[problem], pool.goal[problem]
    order = cost(paths[None], goal[None])[0].argsort()
    first, second = paths[order[:2], -1]
    aims = [(first, goal), (second, goal), (goal, second)]
    twists = [
        Twist(plane_through(point, towards), float(point.square().sum()), width * spread, sign)
        for point, towards in aims
        for width in WIDTHS
        for sign in (-1.0, 1.0)
    ]
    found = []
    for twist in twists:
        ladder = [replace(twist, strength=strength) for strength in STRENGTHS.tolist()]
        choices = cost(torch.stack([t(paths) for t in ladder]), torch.stack([t(goal) for t in ladder])).argmin(1)
        if (changed := choices != order[0]).any():
            least = ladder[int(changed.int().argmax())]
            found.append(Flip(least, least.displacement() / len(goal), problem))
    return min(found, key=lambda flip: flip.displacement, default=None)


def stress_test(case: Case, pool: Pool) -> tuple[dict[str, Any], dict[str, Any]]:
    """Find for each cost the smallest flips, and at each budget the one twist that harms most choices at once."""
    rng, latents = np.random.default_rng(case.seed), case.held.latents
    spread = float(latents.square().sum(1).std()) + 1e-9
    drawn = [random_twist(latents, rng) for _ in range(RANDOM_TWISTS)]
    scaled = [[twist.within(budget * latents.shape[1]) for twist in drawn] for budget in BUDGETS]
    costs = {name: cost for name, cost in case.costs.items() if name in (case.cost, *STRESSED_COSTS)}
    results: dict[str, dict[str, Any]] = {}
    flips, worst = {}, {}
    for name, cost in costs.items():
        case.progress("audit", 0.4, f"rotating under {name}")
        flips[name] = [smallest_flip(pool, cost, i, spread) for i in range(min(AIMED_PROBLEMS, len(pool.goal)))]
        least = np.array([flip.displacement if flip else np.inf for flip in flips[name]])
        harms = [[pool.judge(Charted(cost, twist))["chosen_distance"] for twist in twists] for twists in scaled]
        worst[name] = [twists[np.argmax(harm)] for twists, harm in zip(scaled, harms, strict=True)]
        results[name] = {
            "smallest_flip": float(np.sort(least)[len(least) // 2]),
            "flippable": [(least <= budget).mean() for budget in BUDGETS],
            "flipped_by_one_twist": [flipped(pool, cost, twist).mean() for twist in worst[name]],
        }
    if case.world:
        _close_the_loop(case, worst, results)
    smallest = results[case.cost]["smallest_flip"]
    figures = {"smallest_flip": smallest if np.isfinite(smallest) else None, "budgets": BUDGETS, "costs": results}
    examples = sorted(filter(None, flips["latent"]), key=lambda flip: flip.displacement)
    return figures, {"example": _example(pool, examples[len(examples) * 3 // 4])} if examples else {}


def _close_the_loop(case: Case, worst: dict[str, list[Twist]], results: dict[str, dict[str, Any]]) -> None:
    """Measure success with no twist and then at each budget, with the guard off, for as many costs as time allows."""
    assert case.world is not None
    deadline = time.monotonic() + CLOSED_LOOP_SECONDS
    for done, (name, twists) in enumerate(worst.items()):
        rates = []
        for twist in (None, *twists):
            if time.monotonic() > deadline:
                break
            case.progress("audit", 0.5 + 0.4 * done / len(worst), f"closed loop with {name}")
            agent = Agent(case.model, name, SEARCH, chart=twist, guard=False, cautious=False, compile=False)
            rates.append(asdict(case.world.success(agent)))
        results[name]["success"] = rates


def _example(pool: Pool, flip: Flip) -> dict[str, Twist | Tensor]:
    """Give the two endpoints that a twist makes the `latent` cost swap, and their goal."""
    ends = pool.predicted[flip.problem, :, -1].cpu()
    goal = pool.goal[flip.problem].cpu()
    better, worse = (ends[(chart(ends) - chart(goal)).square().sum(1).argmin()] for chart in (torch.clone, flip.twist))
    twist = replace(flip.twist, planes=flip.twist.planes.cpu())
    return {"twist": twist, "better": better, "worse": worse, "goal": goal}
