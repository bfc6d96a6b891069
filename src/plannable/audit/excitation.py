"""Which directions of action the data never tried: there it cannot identify the dynamics."""

from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from plannable.audit.case import Case, Finding
from plannable.model.metrics import LinearProbe
from plannable.model.table import LatentTable

UNTRIED = 1e-3  # of the largest variance, with each dimension in units of its range
FEATURES = 256  # random ones, which let the state explain a policy that is not linear


def check_excitation(case: Case) -> Finding:
    space = case.corpus.action_space
    train, train_states = _logged(case.train)
    held, held_states = _logged(case.held)
    if space.choices:
        counts = torch.bincount(torch.cat([train, held])[:, 0].long(), minlength=space.choices)
        return _discrete((counts / counts.sum()).numpy())
    ranges = torch.tensor(space.high) - torch.tensor(space.low)
    free = (ranges > 0).nonzero()[:, 0]
    names = case.model.schema.action_names or [f"a{index}" for index in range(len(ranges))]
    pinned = (ranges == 0).nonzero()[:, 0].tolist()
    if not len(free):
        return Finding("excitation", "fail", "No action ever changes.", {}, "unexcited actions", "Log varied actions.")
    train, held = (actions[:, free] / ranges[free] for actions in (train, held))
    features = partial(_features, train_states, torch.randn(train_states.shape[1] + 1, FEATURES))
    unexplained = held - LinearProbe(features(train_states), train)(features(held_states))
    raw, raw_axes = _spectrum(torch.cat([train, held]))
    own, own_axes = _spectrum(unexplained)
    raw, own = raw / (raw[-1] + 1e-30), own / (raw[-1] + 1e-30)
    never, implied = (
        [_named(axis, [names[i] for i in free]) for axis in axes.T[x < UNTRIED]]
        for x, axes in ((raw, raw_axes), (own, own_axes))
    )
    figures = {"weakest": raw[0], "weakest_given_state": own[0], "raw": raw, "given_state": own}
    figures |= {"untried": never, "set_by_state": implied, "constant_dimensions": pinned}
    finding = partial(Finding, "excitation", figures=figures, plots={"raw": raw[::-1], "given the state": own[::-1]})
    fix = "Log episodes that also move that way. In a simulator, add noise to the actions, or collect --explore MODEL."
    if never:
        summary = (
            f"The data never tries {len(never)} direction(s) of action: {'; '.join(never[:4])}. Their effect is "
            "unknown."
        )
        return finding("fail", summary, cause="unexcited actions", fix=fix)
    if pinned:
        summary = (
            f"The data never moves {', '.join(names[i] for i in pinned)}. Its effect is unknown, and agents leave "
            "it still."
        )
        return finding("fail" if len(pinned) >= len(free) else "warn", summary, cause="unexcited actions", fix=fix)
    if implied:
        summary = (
            f"In {len(implied)} direction(s) the state all but fixes the action: {'; '.join(implied[:4])}. The data "
            "cannot tell the action's effect there from the state's."
        )
        assumes = "that a plan would depart from the logging policy"
        return finding("warn", summary, cause="unexcited actions", fix=fix, evidence="conditional", assumes=assumes)
    return finding(
        "pass",
        f"Every direction of action is tried. The weakest has {raw[0]:.2g} of the variance of the strongest, and "
        f"{own[0]:.2g} once the state is regressed out.",
    )


def _discrete(shares: np.ndarray) -> Finding:
    never = np.flatnonzero(shares == 0).tolist()
    figures = {"rarest": shares.min(), "shares": shares}
    if never:
        fix = "Log episodes that take every choice."
        return Finding(
            "excitation", "fail", f"The data never takes the choice(s) {never}.", figures, "unexcited actions", fix
        )
    return Finding(
        "excitation", "pass", f"Every choice is tried, and the rarest in {shares.min():.1%} of steps.", figures
    )


def _logged(table: LatentTable) -> tuple[Float[Tensor, "n action"], Float[Tensor, "n state"]]:
    """Give raw actions, and the logged state or else the latent that each left."""
    rows = table.windows(2, 20_000)[:, 0]
    return table.actions[rows].cpu(), (table.latents if table.states is None else table.states)[rows].cpu()


def _features(sample: Tensor, weights: Tensor, states: Tensor) -> Float[Tensor, "n features"]:
    scaled = (states - sample.mean(0)) / (sample.std(0) + 1e-9)
    return torch.cat([scaled, (scaled @ weights[1:] / len(weights) ** 0.5 + weights[0]).relu()], 1)


def _spectrum(actions: Float[Tensor, "n action"]) -> tuple[np.ndarray, np.ndarray]:
    values, axes = np.linalg.eigh(np.atleast_2d(np.cov(actions.double().numpy().T)))
    return values.clip(0), axes


def _named(axis: np.ndarray, names: list[str]) -> str:
    """Such as "0.71 a0 − 0.71 a1"."""
    main = np.sort(np.argsort(-np.abs(axis))[:3])
    main = main[np.abs(axis[main]) > 0.3 * np.abs(axis).max()]
    terms = (f"{weight:+.2f} {names[i]}" for i, weight in zip(main, axis[main] * np.sign(axis[main[0]]), strict=True))
    return " ".join(terms).removeprefix("+").replace(" +", " + ").replace(" -", " − ")
