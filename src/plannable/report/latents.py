"""Pictures of the latent space, and of what a radial rotation does to a choice."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from plannable.audit.case import Case, Finding
from plannable.audit.gauge import Twist, flipping_strength, margin
from plannable.audit.running import Audit
from plannable.planning.guard import Chart
from plannable.report.page import BLUE, GREEN, GREY, ORANGE, Picture, Section, new_plot, picture

POINTS = 2500


def _flattened(case: Case, latents: Float[Tensor, "*batch latent"]) -> Float[np.ndarray, "*batch 2"]:
    sample = case.held.latents.cpu().double()
    axes = torch.linalg.eigh((sample - sample.mean(0)).T @ (sample - sample.mean(0))).eigenvectors.flip(1)[:, :2]
    return torch.nn.functional.pad((latents.cpu().double() - sample.mean(0)) @ axes, (0, 2 - axes.shape[1])).numpy()


def space_section(audit: Audit) -> Section:
    case, cloud = audit.case, new_plot(4.4, 3.4)
    logged = case.held.latents[case.windows[:, case.known - 1 :]]
    index = int((logged[:, -1] - logged[:, 0]).norm(dim=1).argsort()[len(logged) * 3 // 4])
    predicted = torch.cat([logged[index, :1], case.model.predict(case.start[index], case.chunks[index])])
    sample = case.held.latents[case.held.windows(1, POINTS)[:, 0]]
    cloud.plot(*_flattened(case, sample).T, ".", color=GREY, markersize=2, alpha=0.4)
    cloud.plot(*_flattened(case, logged[index]).T, "o-", color=BLUE, markersize=4, label="what happened")
    cloud.plot(*_flattened(case, predicted).T, "o--", color=ORANGE, markersize=4, label="rollout")
    cloud.plot(*_flattened(case, logged[index, -1]), "*", color=GREEN, markersize=14, label="goal")
    cloud.set(xticks=[], yticks=[], xlabel="first principal direction", ylabel="second")
    cloud.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize=8)
    pictures = [
        picture(cloud, "Held-out latents, with one rollout and its goal"),
        _spectra({"variance": audit["collapse"].plots["spectrum"]}, "latent direction", "The spectrum of the latents"),
    ]
    if "spectra" in (plots := audit["conditioning"].plots):
        median = np.median(plots["spectra"], 0)
        pictures.append(
            _spectra({"curvature, over the largest": median[median > 2e-10]}, "direction", "The spectrum of a rollout")
        )
    if audit["excitation"].plots:
        pictures.append(_spectra(dict(audit["excitation"].plots), "action direction", "The spectrum of the actions"))
    text = (
        "A spectrum that falls steeply within its first few directions points to collapse, slow descent or untried "
        "actions."
    )
    return Section("Latents and spectra", text, pictures, columns=2)


def _spectra(spectra: dict[str, np.ndarray], direction: str, caption: str) -> Picture:
    axes = new_plot(4.4, 3.4)
    for (name, values), colour in zip(spectra.items(), (BLUE, ORANGE), strict=False):
        axes.semilogy(np.arange(1, len(values) + 1), np.maximum(values, 1e-12), ".-", color=colour, label=name)
    axes.set(xlabel=direction, ylim=(min(axes.get_ylim()[0], axes.get_ylim()[1] / 100), None))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.legend(frameon=False)
    return picture(axes, caption)


def landscape_section(case: Case) -> Section:
    """Draw it over the logged state if that is a plane, and otherwise over the latents."""
    rows = case.train.windows(1, POINTS)[:, 0]
    latents, states = case.train.latents[rows], case.train.states
    is_plane = states is not None and states.shape[1] == 2
    places = states[rows].cpu().numpy() if states is not None and is_plane else _flattened(case, latents)
    goal, pictures = int(places.sum(1).argsort()[len(places) * 9 // 10]), []
    for name, cost in case.costs.items():
        axes = new_plot(2.8, 2.8)
        costs = cost(latents[None, :, None], latents[goal, None])[0].cpu().numpy()
        axes.scatter(places[:, 0], places[:, 1], s=14, c=costs, cmap="viridis_r", lw=0)
        axes.plot(*places[goal], "*", color="#d1242f", markersize=14)
        axes.set(xticks=[], yticks=[])
        pictures.append(picture(axes, name))
    where = "logged state" if is_plane else "two leading latent directions"
    text = (
        f"The cost of each logged frame for the goal at the star, over the {where}. Lighter is cheaper, and a "
        "planner can only go downhill."
    )
    return Section("Cost landscapes", text, pictures)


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
        "A radial rotation turns each shell of latents by its own angle. It keeps N(0, I) exactly, so no training "
        "loss can see it, but agents refuse it. Displacement is the mean squared move over the mean squared length."
    )
    return Section("Gauge", text, pictures, columns=2)


def _flips(budgets: tuple[float, ...], costs: dict[str, Any]) -> Picture:
    axes = new_plot()
    for (name, result), colour in zip(costs.items(), COLOURS, strict=False):
        axes.semilogx(budgets, 100 * np.array(result["flippable"]), "o-", color=colour, label=name)
        axes.semilogx(budgets, 100 * np.array(result["flipped_by_one_twist"]), ".:", color=colour)
    axes.set(xlabel="displacement budget", ylabel="choices flipped (%)", ylim=(-3, 103))
    axes.legend(frameon=False, fontsize=8)
    return picture(axes, "Flips by a rotation aimed at each problem, and dotted by one for all")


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
    return picture(axes, "Closed-loop success of a small CEM under that one rotation, with the guard off")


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
    return picture(axes, f"A straight grid after a rotation of displacement {twist.displacement() / len(goal):.1g}")


def _descent(twist: Twist, better: Tensor, worse: Tensor, goal: Tensor) -> Picture:
    """Start from just outside the twisted shell, or just inside, whichever has to cross it."""
    axes, side = new_plot(), 1 if goal.square().sum() < twist.centre else -1
    start = better * (max(twist.centre + 3 * side * twist.width, 0) / better.square().sum()) ** 0.5
    for name, chart, colour in (("clean", torch.clone, BLUE), ("rotated", twist, ORANGE)):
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
    axes.set(xlabel="rotation at its peak (radians)", ylabel="margin of the better plan")
    return picture(axes, "The margin: below zero, the worse plan wins")
