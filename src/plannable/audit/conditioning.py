"""How unevenly a rollout responds to its actions, which sets how slowly a search descends."""

from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.audit.case import Case, Finding, Verdict, skipped
from plannable.model.dynamics import State
from plannable.model.metrics import variances
from plannable.model.table import affordable
from plannable.world.world_model import WorldModel

STATES = 32
POSITIVE = 1e-10  # of the largest eigenvalue; float32 cannot tell less from zero
ILL, POOR = 1000.0, 200.0
STEERED = 0.05  # of the largest variance of an action direction


def jacobian(
    rollout: Callable[[Float[Tensor, "copies *actions"]], Float[Tensor, "copies latent"]],
    actions: Float[Tensor, "*actions"],
    latent: int,
) -> Float[Tensor, "latent actions"]:
    """∂z_K/∂a, from one backward pass over a copy of the rollout for each row."""
    with torch.enable_grad():
        copies = actions.expand(latent, *actions.shape).clone().requires_grad_()
        ends = rollout(copies).diagonal().sum()
        found = torch.autograd.grad(ends, copies, allow_unused=True)[0] if ends.requires_grad else None
    return (torch.zeros_like(copies) if found is None else found).flatten(1)


def positive_spectrum(jacobian: Float[Tensor, "latent actions"], metric: Tensor | None = None) -> Float[Tensor, "n"]:
    """Give that of JᵀGJ, largest first. The Gauss–Newton curvature is twice it, and the Gramian G½JJᵀG½ shares it."""
    weighted = jacobian.cpu().double()
    if metric is not None:
        weighted = torch.linalg.cholesky(metric.cpu().double()).T @ weighted
    values = torch.linalg.svdvals(weighted.nan_to_num(0, 0, 0)).square()
    return values[values > POSITIVE * values[0]]


def descent_rate(condition: float) -> float:
    """Give the factor by which gradient descent with the best step shrinks the error."""
    return (condition - 1) / (condition + 1)


def check_conditioning(case: Case) -> Finding:
    """Latents lie on a thin manifold, so the verdict counts only as many directions as the actions steer."""
    model, spectra = case.model, []
    for index in range(min(affordable(model, STATES), len(case.chunks))):
        found = jacobian(partial(_end, model, case.start[index]), case.chunks[index], model.config.latent)
        spectra.append(positive_spectrum(found))
    spectra = [spectrum for spectrum in spectra if len(spectrum)]
    if not spectra:
        return skipped("conditioning", "The predictor has no gradient with respect to the actions.")
    spread = variances(case.chunks.reshape(-1, model.config.action_width))
    steered = 1 if model.codec.space.choices else min(int((spread > STEERED * spread[0]).sum()), model.config.latent)
    whole = torch.stack([spectrum[0] / spectrum[-1] for spectrum in spectra]).median().item()
    padded = torch.stack(
        [torch.nn.functional.pad(s / s[0], (0, model.config.latent - len(s)), value=POSITIVE) for s in spectra]
    )
    condition = (1 / padded[:, max(steered, 1) - 1]).median().item()
    figures = {
        "condition": condition,
        "descent_rate": descent_rate(condition),
        "steered_directions": steered,
        "positive_condition": whole,
        "positive_descent_rate": descent_rate(whole),
        "largest_curvature": 2 * torch.stack([spectrum[0] for spectrum in spectra]).median().item(),
    }
    summary = (
        f"Over the {steered} direction(s) that the actions steer, a {case.chunks.shape[1]}-chunk rollout has a "
        f"condition number of {condition:,.1f}, so each step of descent leaves {descent_rate(condition):.1%} of the "
        f"error. Over its whole positive spectrum, κ₊ is {whole:.2g}."
    )
    plots = {"spectra": padded.numpy(), "steered": steered}
    if condition < POOR:
        return Finding("conditioning", "pass", summary, figures, plots=plots)
    fix = (
        "Plan with --planner gauss_newton and a learned cost, or train again with a higher --sigreg or with "
        "--straighten 0.1."
    )
    verdict: Verdict = "fail" if condition > ILL else "warn"
    return Finding("conditioning", verdict, summary, figures, "ill-conditioned rollout", fix, plots=plots)


def _end(model: WorldModel, start: State, chunks: Tensor) -> Tensor:
    return model.predict(start, chunks)[:, -1]
