"""The objectives of the networks. Terms against collapse are statistics of the global batch, over all ranks."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn

from plannable.model.dynamics import Predictor
from plannable.model.encoders.base import some_of
from plannable.model.latent_model import LatentModel
from plannable.model.layers import mlp
from plannable.model.metrics import straightness
from plannable.model.table import LatentTable, draw
from plannable.model.trainer import Losses, Objective
from plannable.runtime.errors import require
from plannable.runtime.ranks import from_first_rank, global_mean, world_size
from plannable.training.config import PLDM_WEIGHTS

LOSSES = ["prediction", "rollout", "reconstruct", "inverse", "fill", "straighten", "sigreg", *PLDM_WEIGHTS]


class JointObjective(Objective):
    """Predict the next latent. Subclasses add what keeps the encoder from making that trivial."""

    def __init__(self, model: LatentModel) -> None:
        super().__init__()
        self.model, self.settings, self.weights = model, model.recipe.training, model.recipe.training.weights
        for name in self.weights:
            require(name in LOSSES, f"There is no loss '{name}' to weigh. Choose from {LOSSES}.")
        if self.weights.get("inverse"):
            self.inverse = mlp(2 * model.config.latent, 128, model.config.chunk)
        encoders = model.encoder.named.values() if self.weights.get("reconstruct") else ()
        heads = {str(index): encoder.reconstruction_head(model.config) for index, encoder in enumerate(encoders)}
        self.reconstructions = nn.ModuleDict({index: head for index, head in heads.items() if head is not None})

    def regularise(
        self, latents: Float[Tensor, "n frames latent"], chunks: Float[Tensor, "n frames-1 chunk"]
    ) -> Losses:
        raise NotImplementedError

    def forward(
        self,
        actions: Float[Tensor, "n steps action"],
        has: Bool[Tensor, "n 1+modalities"],
        *prepared: Shaped[Tensor, "n frames ..."],
    ) -> Losses:
        encoder = self.model.encoder
        predictor = self.model.predictor
        logged = self.model.codec.to_chunks(actions)
        chunks = logged.masked_fill(~has[:, :1, None], torch.nan)
        # A predictor with a history would take a shift between frames for a velocity. One with none learns to ignore
        # it.
        alike, shift = prepared[0].shape[1] if predictor.config.history > 1 else 1, self.settings.shift or 0
        inputs = [
            each.augment(x.flatten(0, 1), shift, alike)
            for each, x in zip(encoder.named.values(), prepared, strict=True)
        ]
        features, frames = encoder.features(*inputs), prepared[0].shape[1]
        latents = encoder.fuse(features, has[:, 1:].repeat_interleave(frames, 0)).unflatten(0, (-1, frames))
        targets = latents.detach() if self.settings.stop_gradient else latents

        def windows(x: Tensor) -> Tensor:
            return x.unfold(1, predictor.config.history, 1).mT

        predicted = predictor(windows(latents[:, :-1]), windows(chunks))
        losses = {"prediction": F.mse_loss(predicted, windows(targets[:, 1:]))}
        if depth := self.settings.rollout:
            rolled = predictor.rollout(latents[:, :1], chunks[:, :depth])
            losses["rollout"] = F.mse_loss(rolled, targets[:, 1 : depth + 1])
        if self.reconstructions:
            errors = [
                _mean_where(head(latents[:, 0], prepared[int(index)][:, 0]), has[:, 1 + int(index)])
                for index, head in self.reconstructions.items()
            ]
            losses["reconstruct"] = torch.stack(errors).mean()
        if self.weights.get("inverse"):
            guesses = self.inverse(torch.cat([latents[:, :-1], latents[:, 1:]], -1)).float()
            losses["inverse"] = _mean_where((guesses - logged).square().mean((1, 2)), has[:, 0])
        if encoder.filler is not None:
            known, present = features[::frames].detach().float(), has[:, 1:]
            misses = (encoder.fill(known, some_of(present)) - known).square() / (known.var(0) + 1e-3)
            losses["fill"] = _mean_where(misses, present[:, encoder.owners])
        if self.weights.get("straighten"):
            losses["straighten"] = 1 - straightness(latents)
        return losses | self.regularise(latents, chunks)


class LeWMObjective(JointObjective):
    """The objective of LeWorldModel (Maes et al., 2026) adds SIGReg alone."""

    def regularise(self, latents: Tensor, chunks: Tensor) -> Losses:
        directions = random_directions(latents.shape[-1], self.settings.directions, latents.device)
        return {"sigreg": sigreg(latents, directions, *self.settings.quadrature)}


class PLDMObjective(JointObjective):
    """The objective of PLDM (Sobal et al., 2025) adds VICReg's terms over the batch and over time."""

    def regularise(self, latents: Tensor, chunks: Tensor) -> Losses:
        variance, covariance = variance_covariance(latents.transpose(0, 1), across_ranks=True)
        time_variance, time_covariance = variance_covariance(latents, across_ranks=False)
        losses = {"variance": variance, "covariance": covariance, "time_variance": time_variance}
        return losses | {"time_covariance": time_covariance, "smoothness": latents.diff(dim=1).square().mean()}


OBJECTIVES = {"lewm": LeWMObjective, "pldm": PLDMObjective}


def _mean_where(values: Tensor, counted: Tensor) -> Float[Tensor, ""]:
    return (values * counted).mean() / global_mean(counted.float().mean()).clamp_min(1e-6)


def random_directions(latent: int, count: int, device: torch.device) -> Float[Tensor, "latent count"]:
    return from_first_rank(F.normalize(torch.randn(latent, count, device=device), dim=0))


def sigreg(
    latents: Float[Tensor, "n frames latent"],
    directions: Float[Tensor, "latent count"],
    knots: int = 17,
    reach: float = 3.0,
) -> Float[Tensor, ""]:
    """SIGReg (Balestriero and LeCun, 2025) is the mean Epps–Pulley distance of random projections from N(0, 1)."""
    t = torch.linspace(0, reach, knots, device=latents.device)[1:]  # at t = 0 the distance is zero
    gaussian = torch.exp(-t.square() / 2)
    with torch.autocast(latents.device.type, enabled=False):
        phases = (latents.float() @ directions)[..., None] * t
        real, imaginary = global_mean(torch.stack([phases.cos().mean(0), phases.sin().mean(0)]))
        distance = ((real - gaussian).square() + imaginary.square()) * gaussian
    trapezoid = (distance.sum(-1) - distance[..., -1] / 2) * reach / (knots - 1)
    return 2 * trapezoid.mean() * len(latents) * world_size()


def variance_covariance(
    latents: Float[Tensor, "groups n latent"], across_ranks: bool
) -> tuple[Float[Tensor, ""], Float[Tensor, ""]]:
    """VICReg (Bardes et al., 2022) charges each group for deviations short of 1, and for correlated dimensions."""
    average = global_mean if across_ranks else torch.clone
    with torch.autocast(latents.device.type, enabled=False):
        centred = latents - average(latents.mean(1, keepdim=True))
        covariance = average(centred.mT @ centred / latents.shape[1])
    variance = covariance.diagonal(dim1=1, dim2=2)
    off_diagonal = covariance.square().sum((1, 2)) - variance.square().sum(1)
    return F.relu(1 - (variance + 1e-4).sqrt()).mean(), off_diagonal.mean() / latents.shape[-1]


class RolloutObjective(Objective):
    """Trains the predictor alone on rollouts of frozen latents. With no pixels, its steps are cheap."""

    def __init__(
        self, predictor: Predictor, table: LatentTable, batch: int, chunks: int, priority: Tensor | None = None
    ) -> None:
        """Windows are drawn in proportion to the `priority` of their first rows, if there is one."""
        super().__init__()
        self.predictor, self.table, self.batch = predictor, table, batch
        self.chunks = table.most_chunks(chunks if chunks == 1 else max(chunks, predictor.config.history + 2))
        self.starts = table.acted_starts(self.chunks)
        if priority is not None:
            self.starts = self.starts[torch.multinomial(priority[self.starts], 200_000, replacement=True)]
        self.nulls = batch // 8 if table.is_passive.any() else 0  # enough to keep that token up
        self.any_starts = table.starts(self.chunks) if self.nulls else self.starts

    def forward(self) -> Losses:
        starts = torch.cat([draw(self.any_starts, self.nulls), draw(self.starts, self.batch - self.nulls)])
        rows = self.table.window(starts, self.chunks + 1)
        latents, chunks = self.table.latents[rows], self.table.chunks(rows[:, :-1])
        chunks[: self.nulls] = torch.nan
        losses = {"rollout": F.mse_loss(self.predictor.rollout(latents[:, :1], chunks), latents[:, 1:])}
        known = self.predictor.config.history
        if 1 < known <= self.chunks:
            losses["with_history"] = F.mse_loss(self.predictor.rollout(latents[:, :known], chunks), latents[:, known:])
        return losses
