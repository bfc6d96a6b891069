"""A twist that flips one of the model's choices, drawn in the plane that it turns."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from plannable.audit.finding import Finding
from plannable.audit.twists import Twist, flipping_strength, margin
from plannable.planning.guard import Chart
from plannable.report.page import BLUE, GREEN, GREY, ORANGE, Picture, Section, new_plot, picture

COLOURS = (BLUE, ORANGE, GREEN, GREY, "#8250df")
DESCENT_STEPS = 150


def gauge_section(finding: Finding) -> Section | None:
    if "costs" not in finding.figures:
        return None
    budgets, costs = finding.figures["budgets"], finding.figures["costs"]
    pictures = [_flips(budgets, costs)]
    if any(result.get("success") for result in costs.values()):
        pictures.append(_success(budgets, costs))
    if example := finding.plots.get("example"):
        pictures += [_grid(**example), _descent(**example), _margin(**example)]
    text = (
        "A twist turns each shell of latents by its own angle. It keeps N(0, I) exactly, so no training loss can "
        "see it. Displacement is the mean squared move over the mean squared length. Agents refuse such a hand-off "
        "by default."
    )
    return Section("Gauge", text, pictures, columns=2)


def _flips(budgets: tuple[float, ...], costs: dict[str, Any]) -> Picture:
    axes = new_plot()
    for (name, result), colour in zip(costs.items(), COLOURS, strict=False):
        axes.semilogx(budgets, 100 * np.array(result["flippable"]), "o-", color=colour, label=name)
        axes.semilogx(budgets, 100 * np.array(result["flipped_by_one_twist"]), ".:", color=colour)
    axes.set(xlabel="displacement budget", ylabel="choices flipped (%)", ylim=(-3, 103))
    axes.legend(frameon=False, fontsize=8)
    return picture(axes, "Flips by a twist aimed at each problem, and dotted by one twist for all")


def _success(budgets: tuple[float, ...], costs: dict[str, Any]) -> Picture:
    axes, labels = new_plot(), ["none", *(f"{budget:g}" for budget in budgets)]
    for index, (name, result) in enumerate(costs.items()):
        if rates := result.get("success"):
            value, low, high = 100 * np.array([list(rate.values()) for rate in rates]).T
            places = np.arange(len(rates)) + 0.06 * (index - 1.5)
            axes.errorbar(
                places, value, [value - low, high - value], fmt="o-", color=COLOURS[index], label=name, elinewidth=0.6
            )
    axes.set_xticks(range(len(labels)), labels)
    axes.set(xlabel="displacement budget", ylabel="goals reached (%)", ylim=(-3, 103))
    axes.legend(frameon=False, fontsize=8, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4)
    return picture(axes, "Closed-loop success of a small CEM under that one twist, with the guard off")


def _in_plane(twist: Twist, latents: Float[Tensor, "*batch latent"]) -> Float[np.ndarray, "2 *batch"]:
    return (latents @ twist.planes[0].T).movedim(-1, 0).numpy()


def _grid(twist: Twist, better: Tensor, worse: Tensor, goal: Tensor) -> Picture:
    axes = new_plot()
    centre = twist.planes[0, 0] * twist.centre**0.5
    reach = 0.4 * twist.centre**0.5
    lines = torch.linspace(-reach, reach, 11)[:, None, None]
    along = torch.linspace(-reach, reach, 1500)[:, None]
    centre = centre * torch.sign(centre @ better + 1e-9)
    for across, lengthwise in (twist.planes[0], twist.planes[0].flip(0)):
        x, y = _in_plane(twist, twist(centre + lines * across + along * lengthwise))
        axes.plot(x.T, y.T, color=BLUE, linewidth=0.7)
    axes.set(aspect="equal", xticks=[], yticks=[])
    return picture(axes, f"A straight grid after a twist of displacement {twist.displacement() / len(goal):.1g}")


def _descent(twist: Twist, better: Tensor, worse: Tensor, goal: Tensor) -> Picture:
    """From just outside the twisted shell, or just inside, whichever has to cross it."""
    axes, side = new_plot(), 1 if goal.square().sum() < twist.centre else -1
    start = better * (max(twist.centre + 3 * side * twist.width, 0) / better.square().sum()) ** 0.5
    for name, chart, colour in (("clean", torch.clone, BLUE), ("twisted", twist, ORANGE)):
        axes.plot(*_in_plane(twist, _descended(chart, start, goal)), ".-", color=colour, markersize=3, lw=1, label=name)
    axes.plot(*_in_plane(twist, goal), "*", color=GREEN, markersize=14, label="goal")
    axes.set(xticks=[], yticks=[])
    axes.legend(frameon=False)
    return picture(axes, "Gradient descent on the latent cost, from the same endpoint")


@torch.enable_grad()
def _descended(chart: Chart, start: Tensor, goal: Tensor) -> Float[Tensor, "steps latent"]:
    path, longest = [start], 0.03 * (start - goal).norm()
    for _ in range(DESCENT_STEPS):
        point = path[-1].clone().requires_grad_()
        step = 0.03 * torch.autograd.grad((chart(point) - chart(goal)).square().sum(), point)[0]
        path.append(path[-1] - step * (longest / (step.norm() + 1e-12)).clamp_max(1))
    return torch.stack(path)


def _margin(twist: Twist, better: Tensor, worse: Tensor, goal: Tensor) -> Picture:
    axes, strengths = new_plot(), np.linspace(0, 1.5 * twist.strength, 60)
    axes.plot(strengths, [margin(replace(twist, strength=s), better, worse, goal) for s in strengths], color=BLUE)
    axes.axhline(0, color=GREY, linewidth=1)
    if (flip := flipping_strength(twist, better, worse, goal)) is not None:
        axes.plot(flip, 0, "o", color=ORANGE)
    axes.set(xlabel="twist at its peak (radians)", ylabel="margin of the better plan")
    return picture(axes, "The margin: below zero, the worse plan wins")
