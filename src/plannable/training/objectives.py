"""The objectives of the networks. Terms against collapse are statistics of the global batch, over all ranks."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from scipy.fft import dct
from torch import Tensor, nn

from plannable.model.dynamics import Predictor
from plannable.model.encoders.base import Encoder, ObservationEncoder, Window, some_of
from plannable.model.latent_model import LatentModel
from plannable.model.layers import ResidualMLP, mlp
from plannable.model.metrics import straightness
from plannable.model.recipe import ModelConfig, Recipe, Training, changed
from plannable.model.table import LatentTable, draw
from plannable.model.trainer import Losses, Objective, mean_where
from plannable.runtime.errors import require
from plannable.runtime.ranks import from_first_rank, global_mean, world_size
from plannable.training.config import PLDM_WEIGHTS

LOSSES = ["prediction", "rollout", "reconstruct", "inverse", "fill", "straighten", "sigreg"]
LOSSES += ["bottleneck", "attend", "effect", "retain", *PLDM_WEIGHTS]


class JointObjective(Objective):
    """Predict the next latent. Subclasses add what keeps the encoder from making that trivial."""

    def __init__(self, model: LatentModel) -> None:
        super().__init__()
        self.model, self.settings, self.weights = model, model.recipe.training, model.recipe.training.weights
        for name in self.weights:
            require(name in LOSSES, f"There is no loss '{name}' to weigh. Choose from {LOSSES}.")
        self.inverse = self.inverse_model() if self.weights.get("inverse") else None
        encoders = list(model.encoder.named.values()) if self.weights.get("reconstruct") else []
        self.reconstructions, self.window_losses = (
            nn.ModuleDict({str(index): x for index, x in enumerate(modules) if x is not None})
            for modules in (
                [encoder.reconstruction_head(model.config) for encoder in encoders],
                [encoder.window_losses(model.config) for encoder in encoders],
            )
        )

    def regularise(
        self, latents: Float[Tensor, "n frames latent"], chunks: Float[Tensor, "n frames-1 chunk"]
    ) -> Losses:
        raise NotImplementedError

    def inverse_model(self) -> nn.Module:
        return NextAction(self.model.config)

    def transmitted(self, latents: Tensor) -> Tensor:
        """Give the latents as the predictor and the losses get them."""
        return latents

    def offsets(self, count: int, frames: int) -> Int[Tensor, "count frames 2"]:
        """A predictor with a history would take a shift between frames for a velocity."""
        shift, own = self.settings.shift or 0, frames if self.model.config.predictor.history == 1 else 1
        if not shift:
            return torch.zeros(count, frames, 2, dtype=torch.long, device=self.model.device)
        return torch.randint(-shift, shift + 1, (count, own, 2), device=self.model.device).expand(-1, frames, -1)

    def forward(
        self,
        actions: Float[Tensor, "n steps action"],
        has: Bool[Tensor, "n 1+modalities"],
        *prepared: Shaped[Tensor, "n frames ..."],
    ) -> Losses:
        encoder, branches = self.model.encoder, list(self.model.encoder.named.values())
        logged = self.model.codec.to_chunks(actions)
        chunks = logged.masked_fill(~has[:, :1, None], torch.nan)
        count, frames = prepared[0].shape[:2]
        offsets, inputs = self.offsets(count, frames), [x.flatten(0, 1) for x in prepared]
        if self.settings.shift:
            inputs = [branch.augment(x, offsets.flatten(0, 1)) for branch, x in zip(branches, inputs, strict=True)]
        features = encoder.features(*inputs)
        everywhere = has[:, 1:].repeat_interleave(frames, 0)
        exact = encoder.fuse(features, everywhere).unflatten(0, (count, frames))
        latents = self.transmitted(exact)
        logged = self.model.predictor.leads(exact[:, :-1].detach(), logged)
        even = frames - bool(self.settings.longest_gap)  # the frames that lie a chunk apart
        losses = self._prediction(latents[:, :even], exact[:, :even], chunks[:, : even - 1])
        own = [
            {"reconstruct": mean_where(head(latents[:, 0], prepared[int(index)][:, 0]), has[:, 1 + int(index)])}
            for index, head in self.reconstructions.items()
        ]
        parts = features.unflatten(0, (count, frames)).split([branch.features for branch in branches], -1)
        apart = self.transmitted(encoder.fuse(features.detach(), everywhere)) if self.window_losses else latents
        for index, module in ((int(key), x) for key, x in self.window_losses.items()):
            own += [
                module(
                    Window(
                        prepared[index],
                        offsets,
                        parts[index],
                        apart.view_as(latents),
                        logged,
                        has[:, 1 + index],
                        has[:, 0],
                    )
                )
            ]
        for name in dict.fromkeys(name for each in own for name in each):
            losses[name] = torch.stack([each[name] for each in own if name in each]).mean()
        if self.inverse is not None:
            losses["inverse"] = mean_where(self.inverse(latents, logged), has[:, 0])
        if encoder.filler is not None:
            known, present = features[::frames].detach().float(), has[:, 1:]
            misses = (encoder.fill(known, some_of(present)) - known).square() / (known.var(0) + 1e-3)
            losses["fill"] = mean_where(misses, present[:, encoder.owners])
        if self.weights.get("straighten"):
            losses["straighten"] = 1 - straightness(exact[:, :even])
        return losses | self.regularise(exact, chunks)

    def isotropy(self, latents: Tensor) -> Losses:
        directions = random_directions(latents.shape[-1], self.settings.directions, latents.device)
        return {"sigreg": sigreg(latents, directions, *self.settings.quadrature)}

    def _prediction(self, latents: Tensor, targets: Tensor, chunks: Tensor) -> Losses:
        predictor, targets = self.model.predictor, targets.detach() if self.settings.stop_gradient else targets

        def windows(x: Tensor) -> Tensor:
            return x.unfold(1, predictor.config.history, 1).mT

        predicted = predictor(windows(latents[:, :-1]), windows(chunks))
        losses = {"prediction": F.mse_loss(predicted, windows(targets[:, 1:]))}
        if depth := self.settings.rollout:
            losses["rollout"] = F.mse_loss(
                predictor.rollout(latents[:, :1], chunks[:, :depth]), targets[:, 1 : depth + 1]
            )
        return losses


class NextAction(nn.Module):
    """Measures the squared error of guessing each chunk from the latents before and after it."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.guess = mlp(2 * config.latent, 128, config.chunk)

    def forward(self, latents: Tensor, chunks: Tensor) -> Float[Tensor, "n"]:
        return (self.guess(torch.cat([latents[:, :-1], latents[:, 1:]], -1)).float() - chunks).square().mean((1, 2))


class ActionTowards(nn.Module):
    """Multi-step inverse dynamics (Lamb et al., 2022) infers a chunk from its latent and any later one.

    It gives the negative log-likelihood of the chunk's cosine transform under Laplace distributions. Latents fix the
    sum of a chunk's actions far better than each of them, and so that sum gets the narrow scale that asks for
    precision.
    """

    basis: Tensor
    pairs: Tensor

    def __init__(self, config: ModelConfig, frames: int, values: float) -> None:
        super().__init__()
        self.values, self.guess = values, ResidualMLP(3 * config.latent + 2, 192, 2, 2 * config.chunk)
        transform = torch.tensor(dct(np.eye(config.action_block), axis=0, norm="ortho"), dtype=torch.float32)
        self.register_buffer("basis", transform, persistent=False)
        self.register_buffer("pairs", torch.triu_indices(frames, frames, 1), persistent=False)

    def forward(self, latents: Tensor, chunks: Tensor) -> Float[Tensor, "n"]:
        first, second = self.pairs
        here, there = latents[:, first], latents[:, second]
        gaps = torch.stack([second - first - 1, 2 * (second == latents.shape[1] - 1)], 1).expand(len(latents), -1, -1)
        means, scales = self.guess(torch.cat([here, there, there - here, gaps], -1)).float().chunk(2, -1)
        with torch.autocast(latents.device.type, enabled=False):
            truth = (self.basis @ chunks.unflatten(-1, (len(self.basis), -1))).flatten(-2)[:, first]
        scales = F.softplus(scales) + 0.05
        return self.values * ((means - truth).abs() / scales + scales.log()).mean((1, 2))


class ControlObjective(JointObjective):
    """Latents pass a noisy bottleneck (Alemi et al., 2017), so they keep only what some loss pays for.

    Every frame is shifted by itself, which makes the encoder read positions against the scene.
    """

    def inverse_model(self) -> nn.Module:
        return ActionTowards(self.model.config, self.settings.frames, self.settings.action_values)

    def transmitted(self, latents: Tensor) -> Tensor:
        noise = torch.randn_like(latents)
        noise[..., : len(self.model.config.predictor.followed)] = 0
        return torch.add(latents, noise, alpha=self.settings.latent_noise)

    def offsets(self, count: int, frames: int) -> Int[Tensor, "count frames 2"]:
        return super().offsets(count * frames, 1).view(count, frames, 2)

    def regularise(self, latents: Tensor, chunks: Tensor) -> Losses:
        losses = {"bottleneck": latents.square().mean()}
        return losses | (self.isotropy(latents) if self.weights.get("sigreg") else {})


class LeWMObjective(JointObjective):
    """The objective of LeWorldModel (Maes et al., 2026) adds SIGReg alone."""

    def regularise(self, latents: Tensor, chunks: Tensor) -> Losses:
        return self.isotropy(latents)


class PLDMObjective(JointObjective):
    """The objective of PLDM (Sobal et al., 2025) adds VICReg's terms over the batch and over time."""

    def regularise(self, latents: Tensor, chunks: Tensor) -> Losses:
        variance, covariance = variance_covariance(latents.transpose(0, 1), across_ranks=True)
        time_variance, time_covariance = variance_covariance(latents, across_ranks=False)
        losses = {"variance": variance, "covariance": covariance, "time_variance": time_variance}
        return losses | {"time_covariance": time_covariance, "smoothness": latents.diff(dim=1).square().mean()}


def with_workable_objective(model: LatentModel) -> Recipe:
    """A bottleneck would empty a latent that too few losses pay for. Then SIGReg takes its place."""
    own, encoders = model.recipe.training, model.encoder.named.values()
    has_losses = any(
        getattr(type(encoder), name) is not getattr(Encoder, name)
        for encoder in encoders
        for name in ("reconstruction_head", "window_losses")
    )
    if own.objective != "control" or (has_losses and own.weights.get("inverse") and own.weights.get("reconstruct")):
        return model.recipe
    weights = {"sigreg": own.weights.get("sigreg") or Training().weights["sigreg"]}
    return changed(model.recipe, {"training": {"objective": "lewm", "longest_gap": 0, "weights": weights}})


OBJECTIVES = {"control": ControlObjective, "lewm": LeWMObjective, "pldm": PLDMObjective}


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


class FillObjective(Objective):
    """Trains the filler alone, so that frozen features with some left out give the latent that all of them give."""

    def __init__(self, encoder: ObservationEncoder, features: Float[Tensor, "n features"], batch: int) -> None:
        super().__init__()
        self.filler, self.fuse, self.features = encoder.filler, encoder.fuse, features
        self.latents = encoder.fuse(features, None).detach()
        self.present = features.new_ones(batch, len(encoder.named), dtype=torch.bool)

    def forward(self) -> Losses:
        rows = torch.randint(len(self.features), self.present.shape[:1], device=self.features.device)
        return {"fill": _distance(self.fuse(self.features[rows], some_of(self.present)), self.latents[rows])}


class RolloutObjective(Objective):
    """Trains the predictor alone on rollouts of frozen latents. With no pixels, its steps are cheap."""

    def __init__(
        self, predictor: Predictor, table: LatentTable, batch: int, chunks: int, priority: Tensor | None = None
    ) -> None:
        """Windows are drawn in proportion to the `priority` of their first rows, if there is one."""
        super().__init__()
        self.predictor, self.table, self.batch = predictor, table, batch
        self.chunks = table.most_chunks(chunks if chunks == 1 else chunks + predictor.config.history - 1)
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
        known = min(self.predictor.config.history, self.chunks)
        losses = {"rollout": _distance(self.predictor.rollout(latents[:, :known], chunks), latents[:, known:])}
        if known > 1:  # An episode's first predictions have less to go on.
            some = slice(None, None, 4)
            first = self.predictor.rollout(latents[some, :1], chunks[some, : known - 1])
            losses["first_steps"] = _distance(first, latents[some, 1:known]) / 8
        return losses


def _distance(predicted: Tensor, truth: Tensor) -> Float[Tensor, ""]:
    """Unlike its square, a distance lets no rare, large error crowd out precision in the usual case."""
    return ((predicted - truth).square().mean(-1) + 1e-4).sqrt().mean()
