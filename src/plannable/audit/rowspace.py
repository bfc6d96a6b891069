"""How much of latent distance concerns the state, and whether that part ranks candidates better than the whole."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.audit.case import Case, Finding, skipped
from plannable.audit.identifiability import NO_STATE
from plannable.model.metrics import LinearProbe
from plannable.tasks.observation import Terminal

CLEARLY = 0.1  # of Spearman's correlation


@dataclass(frozen=True)
class Projected:
    """The squared distance within a subspace."""

    projector: Float[Tensor, "latent latent"]

    def __call__(self, latents: Tensor, goals: Tensor) -> Tensor:
        return ((latents - goals) @ self.projector).square().sum(-1)


def split_by_probe(probe: LinearProbe) -> dict[str, Projected]:
    weight = probe.weight.cpu().double()
    weight = weight / weight.norm(dim=0).clamp_min(1e-30)
    inside = (weight @ torch.linalg.pinv(weight, rtol=1e-4)).to(probe.weight)
    return {"rowspace": Projected(inside), "remainder": Projected(torch.eye(len(inside)).to(inside) - inside)}


def check_rowspace(case: Case) -> Finding:
    if case.probe is None:
        return skipped("rowspace", *NO_STATE)
    parts = split_by_probe(case.probe)
    sample = case.held.latents[case.held.windows(1, 2048)[:, 0]]
    inside, outside = (float(part(sample, sample.roll(1, 0)).mean()) for part in parts.values())
    figures = {"share": inside / (inside + outside + 1e-30)}
    summary = f"{figures['share']:.1%} of the squared latent distance to a goal lies where the probe reads the state."
    if case.pool is None:
        return Finding("rowspace", "pass", summary, figures)
    costs = {name: Terminal(part) for name, part in parts.items()} | {"whole": case.costs["latent"]}
    figures |= {f"{name}_spearman": case.pool.judge(cost)["spearman"] for name, cost in costs.items()}
    part, rest, whole = (figures[f"{name}_spearman"] for name in costs)
    summary += (
        f" Against true outcomes, that part ranks candidates at {part:.2f}, the rest at {rest:.2f}, and the whole "
        f"at {whole:.2f}."
    )
    if part > whole + CLEARLY and case.cost in ("latent", "closest", "hybrid"):
        fix = "Plan with a learned cost: --cost reach."
        return Finding("rowspace", "warn", summary, figures, "distance drowns the state", fix)
    return Finding("rowspace", "pass", summary, figures)
