"""How straight latent paths are, and what bends them."""

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.audit.case import Case, Finding, skipped
from plannable.model.metrics import LinearProbe, straightness

ZIGZAG = -0.2


def turning_sources(
    latents: Float[Tensor, "n frames latent"], chunks: Float[Tensor, "n frames-1 chunk"]
) -> dict[str, float]:
    """With z′ = Az + Ba + ξ fitted, the change of velocity is (A − I)v + BΔa + Δξ. The three shares sum to 1."""
    inputs = torch.cat([latents[:, :-1], chunks], -1)
    fit = LinearProbe(inputs.flatten(0, 1), latents[:, 1:].flatten(0, 1))
    width = latents.shape[-1]
    velocity, turn = latents.diff(dim=1)[:, :-1], latents.diff(n=2, dim=1)
    sources = {
        "dynamics": velocity @ fit.weight[:width] - velocity,
        "actions": chunks.diff(dim=1) @ fit.weight[width:],
        "residual": (latents[:, 1:] - fit(inputs)).diff(dim=1),
    }
    return {name: float((source * turn).sum() / (turn.square().sum() + 1e-30)) for name, source in sources.items()}


def check_straightness(case: Case) -> Finding:
    latents = case.held.latents[case.windows]
    cosine = float(straightness(latents))
    shares = turning_sources(latents, case.held.chunks(case.windows[:, :-1]))
    if not any(shares.values()):
        return skipped("straightness", "The latents never turn, or never move.")
    before = case.model.record.get("curve", [{}])[0].get("straightness")
    figures = {"straightness": cosine, "before_training": before, "turning_shares": shares}
    summary = (
        f"Successive latent velocities have a mean cosine of {cosine:.2f}"
        + ("" if before is None else f", against {before:.2f} before training")
        + f". Of the turning, {shares['dynamics']:.0%} comes from linear dynamics, {shares['actions']:.0%} from "
        f"changes of action, and {shares['residual']:.0%} from what a linear model misses."
    )
    if cosine >= ZIGZAG:
        return Finding("straightness", "pass", summary, figures)
    fix = "Train with a lower --action-block, or with --straighten 0.1."
    return Finding("straightness", "warn", summary, figures, "zigzag paths", fix)
