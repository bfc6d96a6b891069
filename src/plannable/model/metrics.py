"""How good a model's predictions are, on windows of encoded frames."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from plannable.model.dynamics import Predictor


@torch.no_grad()
def prediction_errors(
    predictor: Predictor,
    latents: Float[Tensor, "n frames latent"],
    chunks: Float[Tensor, "n frames-1 chunk"],
    probe: "LinearProbe | None" = None,
    states: Float[Tensor, "n frames state"] | None = None,
) -> dict[str, Any]:
    """Give squared errors after the last chunk, over that of predicting that nothing changes.

    The ratio alone can mislead: an encoder of pure noise scores 0.5. So it comes with the same
    ratio under another window's actions, and with the error of the state decoded from the prediction.
    """
    known = min(predictor.config.history, latents.shape[1] - 1)
    past, future = latents[:, :known], latents[:, known:]
    shuffled = torch.cat([chunks[:, : known - 1], chunks[:, known - 1 :].roll(1, 0)], 1)
    predicted = predictor.rollout(past, chunks)
    still = (past[:, -1:] - future).square().mean((0, 2)).clamp_min(1e-12)

    def ratio(guess: Tensor) -> list[float]:
        return ((guess - future).square().mean((0, 2)) / still).tolist()

    by_chunk = ratio(predicted)
    shuffled_by_chunk = ratio(predictor.rollout(past, shuffled))
    errors = {
        "chunks": len(by_chunk),
        "error": by_chunk[-1],
        "shuffled_error": shuffled_by_chunk[-1],
        "error_by_chunk": by_chunk,
        "shuffled_by_chunk": shuffled_by_chunk,
        "straightness": straightness(latents).item() if latents.shape[1] > 2 else None,
        "variance": latents.flatten(0, 1).var(0).mean().item(),
        "effective_rank": effective_rank(latents.flatten(0, 1)),
    }
    if probe is not None and states is not None:
        errors["probe_r2"] = r_squared(probe(latents).flatten(0, 1), states.flatten(0, 1))
        errors["predicted_state_r2"] = r_squared(probe(predicted[:, -1]), states[:, -1])
    return errors


def straightness(latents: Float[Tensor, "n frames latent"]) -> Float[Tensor, ""]:
    """Give the mean cosine between successive velocities."""
    velocity = latents.diff(dim=1)
    return F.cosine_similarity(velocity[:, :-1], velocity[:, 1:], dim=-1, eps=1e-6).mean()


def variances(samples: Float[Tensor, "n width"]) -> Float[Tensor, "width"]:
    """Give them along the principal directions, the largest first."""
    covariance = samples.cpu().double().nan_to_num(0, 0, 0).T.cov().reshape(samples.shape[1], -1)
    return torch.linalg.eigvalsh(covariance).flip(0).clamp_min(0)


def effective_rank(latents: Float[Tensor, "n latent"]) -> float:
    """Give the exponential of the entropy of the covariance's spectrum."""
    spectrum = variances(latents).clamp_min(1e-30)
    return torch.special.entr(spectrum / spectrum.sum()).sum().exp().item()


def r_squared(guess: Float[Tensor, "n state"], truth: Float[Tensor, "n state"]) -> list[float | None]:
    """Give it per dimension, and `None` for one that never varies."""
    error = (guess - truth).square().mean(0).tolist()
    spread = truth.var(0, correction=0).tolist()
    return [1 - e / s if s > 1e-12 else None for e, s in zip(error, spread, strict=True)]


class LinearProbe:
    """Least squares from latents to a logged state."""

    def __init__(self, latents: Float[Tensor, "n latent"], states: Float[Tensor, "n state"]) -> None:
        x, y = latents.cpu().double(), states.cpu().double()
        centred = x - x.mean(0)
        penalty = 1e-6 * len(x) * (centred.square().mean() + 1e-20) * torch.eye(x.shape[1])
        weight = torch.linalg.solve(centred.T @ centred + penalty, centred.T @ y)
        self.weight, self.bias = (w.float().to(latents.device) for w in (weight, y.mean(0) - x.mean(0) @ weight))

    def __call__(self, latents: Float[Tensor, "*batch latent"]) -> Float[Tensor, "*batch state"]:
        return latents @ self.weight + self.bias
