"""The latent space in its two leading directions: the cloud, spectra, and what each cost makes of it."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from plannable.audit.case import Case
from plannable.audit.running import Audit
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
    """Over the logged state if that is a plane, and otherwise over the latents."""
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
