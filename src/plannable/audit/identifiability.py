"""How close latents are to a rotation of the true state, and whether theory gives reason to expect that."""

import numpy as np
from jaxtyping import Float
from numpy.polynomial.hermite_e import hermeval

from plannable.audit.case import Case, Evidence, Finding, skipped
from plannable.model.metrics import r_squared

ORDERS = (1, 2, 3)
DECODABLE = 0.8
GAUSSIAN = 0.1  # the largest gap between a mode's lag correlation and ρᵏ
NO_STATE = "The data logs no state.", "Import it with --state COLUMN."


def alignment_residual(latents: Float[np.ndarray, "n latent"], whitened: Float[np.ndarray, "n state"]) -> float:
    """Give the mean squared error, per dimension of the state, of the best orthogonal map from the latents."""
    centred = latents - latents.mean(0)
    left, _, right = np.linalg.svd(centred.T @ whitened, full_matrices=False)
    return float(np.square(centred @ left @ right - whitened).mean())


def hermite_correlations(
    now: Float[np.ndarray, "n state"], later: Float[np.ndarray, "n state"]
) -> Float[np.ndarray, "orders state"]:
    """For a stationary Gaussian process, that of order k is ρᵏ."""
    modes = [[hermeval(x, [0] * order + [1]) for x in (now, later)] for order in ORDERS]
    return np.array([((a - a.mean(0)) * (b - b.mean(0))).mean(0) / (a.std(0) * b.std(0) + 1e-12) for a, b in modes])


def check_identifiability(case: Case) -> Finding:
    held = case.held
    if case.probe is None or held.states is None:
        return skipped("identifiability", *NO_STATE)
    fits = r_squared(case.probe(held.latents), held.states)
    states = held.states.cpu().double().numpy()
    if not (varying := [fit for fit in fits if fit is not None]):
        return skipped("identifiability", "The logged state never changes.")
    scaled = (states - states.mean(0)) / (states.std(0) + 1e-9)
    values, axes = np.linalg.eigh(np.atleast_2d(np.cov(scaled.T)))
    kept = values > 1e-6 * values[-1]
    whitened = scaled @ axes[:, kept] / np.sqrt(values[kept])
    rows = held.starts(1).cpu().numpy()
    lagged = hermite_correlations(whitened[rows], whitened[rows + held.block])
    expected = lagged[0] ** np.array(ORDERS)[:, None]
    kurtosis = float(np.abs((np.concatenate([whitened, scaled[:, scaled.std(0) > 0.5]], 1) ** 4).mean(0) - 3).max())
    is_gaussian = np.abs(lagged - expected).max() < GAUSSIAN and kurtosis < 0.5
    figures = {
        "mean_probe_r2": float(np.mean(varying)),
        "probe_r2": fits,
        "alignment_residual": alignment_residual(held.latents.cpu().double().numpy(), whitened),
        "hermite_lag_correlation": lagged.mean(1),
        "rho_to_the_k": expected.mean(1),
        "excess_kurtosis": kurtosis,
    }
    summary = (
        f"A linear probe reads the state with a mean R² of {np.mean(varying):.2f}, and {min(varying):.2f} at worst. "
        f"The best orthogonal map to the whitened state leaves an error of {figures['alignment_residual']:.2f}. "
        + ("The data looks Gaussian." if is_gaussian else "The data is not Gaussian, so theory promises no rotation.")
    )
    if held.observes_state():
        summary += " The model also observes that state, so the probe shows only that it keeps its own input."
    assumes = "Gaussian, predictable data, and training that reached its optimum"
    if np.mean(varying) >= DECODABLE:
        return Finding("identifiability", "pass", summary, figures, evidence="conditional", assumes=assumes)
    fix = "Angles and velocities are not linear in a frame's latent. If planning needs the others, raise --reconstruct."
    evidence: Evidence = "conditional" if is_gaussian else "undecidable"
    return Finding("identifiability", "warn", summary, figures, "state not linear", fix, evidence, assumes)
