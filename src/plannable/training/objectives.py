"""Objectives that train the encoder and the predictor together."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Shaped, UInt8
from torch import Tensor, nn

from plannable.model.branches import ConvBranch, SensorBranch
from plannable.model.encoders import some_of
from plannable.model.errors import straightness
from plannable.model.layers import mlp
from plannable.model.world_model import WorldModel
from plannable.runtime.ranks import global_mean
from plannable.training.config import Recipe, TrainConfig
from plannable.training.loop import Losses, Objective
from plannable.training.regularisers import random_directions, sigreg, variance_covariance


class Sketch(nn.Module):
    """The error of redrawing what moves in a frame, at half its size, from its latent."""

    def __init__(self, latent: int, branch: ConvBranch) -> None:
        super().__init__()
        self.foreground = branch.foreground
        self.draw = mlp(latent, 256, 256, 3 * (branch.size // 2) ** 2)

    def forward(self, latents: Float[Tensor, "n latent"], images: UInt8[Tensor, "n size size 3"]) -> Float[Tensor, "n"]:
        target = F.avg_pool2d(self.foreground(images).permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        return F.mse_loss(self.draw(latents), target.flatten(1), reduction="none").mean(1)


class Reread(nn.Module):
    """The error of reading the sensors off a latent, linearly, so that probes and distances see them too."""

    def __init__(self, latent: int, branch: SensorBranch) -> None:
        super().__init__()
        self.standardise = branch.standardise
        self.read = nn.Linear(latent, len(branch.standardise.mean))

    def forward(self, latents: Float[Tensor, "n latent"], readings: Float[Tensor, "n sensors"]) -> Float[Tensor, "n"]:
        return F.mse_loss(self.read(latents), self.standardise(readings), reduction="none").mean(1)


class JointObjective(Objective):
    """Predict the next latent. Subclasses add what keeps the encoder from making that trivial."""

    def __init__(self, model: WorldModel, config: TrainConfig, recipe: Recipe) -> None:
        super().__init__()
        self.model, self.config, self.recipe = model, config, recipe
        self.weights = {
            "straighten": config.straighten,
            "sigreg": recipe.sigreg,
            "reconstruct": recipe.reconstruct,
            "inverse": recipe.inverse,
            "fill": 0.1,  # it trains the filler alone, and should not crowd the clipped gradient
        }
        if recipe.inverse:
            self.inverse = mlp(2 * model.config.latent, 128, model.config.chunk)
        self.sketches = nn.ModuleDict()
        for index, branch in enumerate(model.encoder.branches if recipe.reconstruct else ()):
            if isinstance(branch, ConvBranch):
                self.sketches[str(index)] = Sketch(model.config.latent, branch)
            elif type(branch) is SensorBranch and model.config.fills:  # alone, sensors have no rival for the latent
                self.sketches[str(index)] = Reread(model.config.latent, branch)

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
        inputs = [x.flatten(0, 1) for x in prepared]
        if self.recipe.shift:
            # A predictor with a history would take a shift between frames for a velocity. One with none learns to
            # ignore it.
            alike = prepared[0].shape[1] if predictor.config.history > 1 else 1
            inputs = [random_shift(x, self.recipe.shift, alike) if x.dtype == torch.uint8 else x for x in inputs]
        features, frames = encoder.features(*inputs), prepared[0].shape[1]
        latents = encoder.fuse(features, has[:, 1:].repeat_interleave(frames, 0)).unflatten(0, (-1, frames))
        targets = latents.detach() if self.config.stop_gradient else latents

        def windows(x: Tensor) -> Tensor:
            return x.unfold(1, predictor.config.history, 1).mT

        predicted = predictor(windows(latents[:, :-1]), windows(chunks))
        losses = {"prediction": F.mse_loss(predicted, windows(targets[:, 1:]))}
        if depth := self.recipe.rollout:
            rolled = predictor.rollout(latents[:, :1], chunks[:, :depth])
            losses["rollout"] = F.mse_loss(rolled, targets[:, 1 : depth + 1])
        if self.sketches:
            errors = [
                _mean_where(sketch(latents[:, 0], prepared[int(index)][:, 0]), has[:, 1 + int(index)])
                for index, sketch in self.sketches.items()
            ]
            losses["reconstruct"] = torch.stack(errors).mean()
        if self.recipe.inverse:
            guesses = self.inverse(torch.cat([latents[:, :-1], latents[:, 1:]], -1)).float()
            losses["inverse"] = _mean_where((guesses - logged).square().mean((1, 2)), has[:, 0])
        if encoder.filler is not None:
            known, present = features[::frames].detach().float(), has[:, 1:]
            misses = (encoder.fill(known, some_of(present)) - known).square() / (known.var(0) + 1e-3)
            losses["fill"] = _mean_where(misses, present[:, encoder.owners])
        if self.config.straighten:
            losses["straighten"] = 1 - straightness(latents)
        return losses | self.regularise(latents, chunks)


class LeWMObjective(JointObjective):
    def regularise(self, latents: Tensor, chunks: Tensor) -> Losses:
        directions = random_directions(latents.shape[-1], self.recipe.directions, latents.device)
        return {"sigreg": sigreg(latents, directions)}


class PLDMObjective(JointObjective):
    def __init__(self, model: WorldModel, config: TrainConfig, recipe: Recipe) -> None:
        super().__init__(model, config, recipe)
        self.weights = {
            **self.weights,
            "variance": 4.0,
            "covariance": 1.0,
            "time_variance": 0.25,
            "time_covariance": 0.01,
            "smoothness": 0.25,
        }

    def regularise(self, latents: Tensor, chunks: Tensor) -> Losses:
        variance, covariance = variance_covariance(latents.transpose(0, 1), across_ranks=True)
        time_variance, time_covariance = variance_covariance(latents, across_ranks=False)
        return {
            "variance": variance,
            "covariance": covariance,
            "time_variance": time_variance,
            "time_covariance": time_covariance,
            "smoothness": latents.diff(dim=1).square().mean(),
        }


OBJECTIVES = {"lewm": LeWMObjective, "pldm": PLDMObjective}


def _mean_where(values: Tensor, counted: Tensor) -> Float[Tensor, ""]:
    return (values * counted).mean() / global_mean(counted.float().mean()).clamp_min(1e-6)


def random_shift(images: UInt8[Tensor, "n h w 3"], reach: int, frames: int = 1) -> UInt8[Tensor, "n h w 3"]:
    """Shift each window of `frames` images by up to `reach` pixels, all of them alike so that nothing seems to move.

    Edges wrap round, so that it takes one copy of bytes.
    """
    count, _, width, channels = images.shape
    flat, margin = images.flatten(1), reach * (width + 1) * channels
    padded = torch.cat([flat[:, -margin:], flat, flat[:, :margin]], 1)
    down, across = (
        torch.randint(2 * reach + 1, (2, count // frames, 1), device=images.device).expand(-1, -1, frames).flatten(1)
    )
    starts = torch.arange(count, device=images.device) * padded.shape[1] + (down * width + across) * channels
    return padded.flatten().unfold(0, flat.shape[1], 1)[starts].view_as(images)
