"""The default encoder of images. It finds whatever moves, and the latent keeps those of it that the actions move."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, UInt8
from torch import Tensor, nn

from plannable.data.corpus import Corpus
from plannable.model.encoders.appearance import Appearance, thumbnail
from plannable.model.encoders.base import DOUBTFUL, ImageEncoder, Shape, Window
from plannable.model.layers import ResidualMLP
from plannable.model.recipe import ModelConfig, Options, Recipe
from plannable.model.trainer import Losses, mean_where
from plannable.runtime.ranks import global_mean

SPAN = 2.0  # A keypoint's coordinates lie within so much of zero, along the frame's longer side.


class KeypointEncoder(ImageEncoder):
    """Convolutions are followed by a spatial softmax (Levine et al., 2016), which says where each channel responds.

    Each colour of a frame is first divided by its mean, so that the light's strength and colour drop out.
    """

    name = "keypoints"
    notices_novelty = True
    places: Tensor
    usual: Tensor  # the range of each keypoint's log prominence
    level: Tensor
    contrast: Tensor

    class Settings(Options):
        size: int | None = None  # pixels along the longer side. None takes what the next three allow
        cells: int = 256  # the most patches of a frame, which set the work
        patches: tuple[int, int] = (4, 8)  # the pixels along the side of one. It takes the largest that the data has,
        cached_bytes: float = 4e9  # as long as all frames together stay within this.
        patch: int | None = None
        channels: int | None = None  # None takes an eighth of the predictor's width, and at least 32
        keypoints: int = 32
        sharpness: float = 3.0  # of the softmax
        balances: bool = True  # whether colours are divided by their means
        tolerance: float = 0.12  # by which a keypoint's log prominence may leave its range
        least_variation: float = 0.08  # of a thumbnail, over the pictures' contrast
        margin: float = 1.6  # by which a thumbnail may be further from the usual than those of held-out episodes
        blob: float = 0.5  # the first radius at which a keypoint is drawn
        least_colour: float = 0.01  # of the variance of the changes, below which a direction of colour gains no more
        guided_steps: int = 200  # for which attention is drawn to what moves
        least_effect: float = 0.1  # of the largest effect of the actions on a keypoint, below which one is dropped

    @classmethod
    def configure(cls, settings: Settings, corpus: Corpus, modality: str, recipe: Recipe) -> tuple[Shape, Settings]:
        height, width = corpus.observations[modality].row_shape[:2]
        smallest, largest = settings.patches
        affordable = math.sqrt(settings.cached_bytes / (3 * settings.cells * corpus.lengths.sum()))
        scale = settings.size / max(height, width) if settings.size else max(1, 16 / max(height, width))
        wanted = math.ceil(scale * math.sqrt(height * width / settings.cells) / 2) * 2
        patch = settings.patch or max(smallest, min(wanted, largest, largest if settings.size else affordable // 2 * 2))
        patch = int(patch)
        if not settings.size:
            scale = min(scale, patch * math.sqrt(settings.cells / (height * width)))
        rows, columns = (max(2, round(scale * side / patch)) for side in (height, width))
        channels = settings.channels or max(32, recipe.model.predictor.width // 8)
        return (rows * patch, columns * patch, 3), replace(settings, patch=patch, channels=channels)

    def __init__(self, shape: Shape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.patch, channels = settings.patch or settings.patches[0], settings.channels or 32
        self.layers = nn.Sequential(
            nn.Conv2d(3, channels, self.patch, self.patch),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, settings.keypoints, 3, padding=1, bias=False),
        )
        self.pixel = 2 * SPAN / (max(shape[:2]) - self.patch)  # in coordinates
        places = torch.cartesian_prod(*(self.axis(side, self.patch) for side in shape[:2]))
        self.register_buffer("places", places.T.contiguous(), persistent=False)
        self.register_buffer("level", torch.zeros(()))
        self.register_buffer("contrast", torch.ones(()))
        self.register_buffer("usual", torch.tensor([[0.0], [99.0]]).repeat(1, settings.keypoints))
        self.appearance = Appearance()
        self.features = 2 * settings.keypoints
        self.attention: Tensor | None = None  # of the latest training batch, for its losses

    def axis(self, side: int, stride: int) -> Float[Tensor, "cells"]:
        """Give the coordinates of the centres of cells of `stride` pixels."""
        return (torch.arange(stride / 2, side, stride) - side / 2) * self.pixel

    def adapt(self, sample: Callable[[], Tensor]) -> None:
        self.level.zero_(), self.contrast.fill_(1)
        deviation, level = torch.std_mean(self.normalised(sample()[:256]))
        self.level.copy_(level), self.contrast.copy_(deviation.clamp_min(1e-3))

    def window_losses(self, config: ModelConfig) -> nn.Module:
        return KeypointLosses(self, config)

    def normalised(self, images: UInt8[Tensor, "n h w 3"]) -> Float[Tensor, "n h w 3"]:
        dtype = torch.bfloat16 if torch.is_autocast_enabled(images.device.type) else torch.float32  # exact for bytes
        rows = images.flatten(2).to(dtype)
        means = rows[:, ::3].mean(1, dtype=torch.float32).unflatten(1, (-1, 3)).mean(1)
        gains = 1 / (self.contrast * ((means if self.settings.balances else torch.full_like(means, 128)) + 2))
        gains = gains.to(dtype).repeat(1, images.shape[2])[:, None]
        return rows.mul_(gains).sub_(self.level / self.contrast).view(images.shape)

    def forward(self, images: UInt8[Tensor, "n h w 3"]) -> Float[Tensor, "n 2*keypoints"]:
        return self._located(self._maps(self.normalised(images)))

    @torch.no_grad()
    def calibrate(self, sample: Callable[[], Tensor], unseen: Callable[[], Tensor]) -> None:
        seen, fresh = ([self.normalised(images) for images in draw().split(256)] for draw in (sample, unseen))
        usual, held = (torch.cat(list(map(thumbnail, blocks))) for blocks in (seen, fresh))
        self.appearance.calibrate(usual, held, self.settings.least_variation, self.settings.margin)
        prominences = torch.cat([_prominence(self._maps(pictures)) for pictures in (*seen, *fresh)])
        self.usual.copy_(prominences.quantile(prominences.new_tensor([0.001, 0.999]), 0))

    def with_novelty(self, prepared: Tensor) -> tuple[Tensor, Tensor]:
        """A keypoint that stands out far less or more than it ever did has lost its object, or found something else."""
        prominence = _prominence(maps := self._maps(pictures := self.normalised(prepared)))
        excess = (prominence - prominence.clamp(*self.usual)).abs().amax(1)
        strangeness = self.appearance(thumbnail(pictures)) - 1 + DOUBTFUL
        return self._located(maps), (2 * (excess - self.settings.tolerance)).maximum(strangeness).relu()

    def _maps(self, pictures: Float[Tensor, "n h w 3"]) -> Float[Tensor, "n cells keypoints"]:
        maps = self.layers(pictures.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1, 2)
        return (self.settings.sharpness * maps).float()

    def _located(self, maps: Float[Tensor, "n cells keypoints"]) -> Float[Tensor, "n 2*keypoints"]:
        with torch.autocast(maps.device.type, enabled=False):
            attention = maps.softmax(1)
            self.attention = attention if self.training else None
            return (self.places @ attention).flatten(1)


def _prominence(maps: Float[Tensor, "n cells keypoints"]) -> Float[Tensor, "n keypoints"]:
    return (maps.amax(1) - maps.mean(1)).log1p()


class KeypointLosses(nn.Module):
    """Three steps lead from pixels to a latent that holds what the actions affect.

    1. Keypoints are drawn as coloured blobs, as by Jakab et al. (2018), and have to explain how the frames of one
       episode differ. So they follow what moves, however small, and nothing asks for the scenery or the light.
    2. A small network predicts their next positions twice, with the actions and without. The share of its error that
       the actions remove is their effect on that keypoint.
    3. The movements of the affected keypoints have to be linear in those of the latent.
    """

    across: Tensor
    down: Tensor
    pooling: Tensor
    errors: Tensor  # running means by coordinate, without and with the actions
    steps: Tensor
    colour_changes: Tensor  # their running covariance, with a trace of 1

    def __init__(self, encoder: KeypointEncoder, config: ModelConfig) -> None:
        super().__init__()
        self.encoders = [encoder]  # which is not a part of this module
        self.settings, (height, width, _), features = encoder.settings, encoder.shape, encoder.features
        self.stride = encoder.patch // 2  # A blob's picture has four cells for each patch.
        self.colours = nn.Parameter(0.1 * torch.randn(3, self.settings.keypoints))
        self.radii = nn.Parameter(torch.linspace(-0.1, 0.1, self.settings.keypoints))
        self.forecaster = ResidualMLP(2 * features + 2 * config.chunk + 1, 128, 1, features)
        self.read = nn.Linear(config.latent, features, bias=False)
        columns = torch.eye(width // self.stride).repeat_interleave(self.stride, 0) / self.stride**2
        pooling = torch.einsum("xw,cd->xcdw", columns, torch.eye(3)).reshape(3 * width, -1)
        self.register_buffer("pooling", pooling, persistent=False)
        self.register_buffer("down", encoder.axis(height, self.stride), persistent=False)
        self.register_buffer("across", encoder.axis(width, self.stride), persistent=False)
        self.register_buffer("errors", torch.zeros(2, features))
        self.register_buffer("colour_changes", torch.zeros(3, 3))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, window: Window) -> Losses:
        encoder = self.encoders[0]
        attention, encoder.attention = encoder.attention, None
        assert attention is not None
        self.steps += 1
        offsets = (encoder.pixel * window.offsets).repeat_interleave(self.settings.keypoints, -1)
        keypoints, frames = window.features.float() + offsets, self._small(window.prepared)
        frames = self._whitened(frames, window.present)
        frames = frames * _unit(_variation(frames), window.present).to(frames.dtype)
        centred = keypoints.detach() - global_mean(mean_where(keypoints.detach().mean(1), window.present[:, None], 0))
        centred = centred * _unit(centred.square().mean((1, 2)), window.present)
        forecast = self._measure_effects(centred, window.chunks, window.present & window.is_active)
        missed = (centred - self.read(window.latents).float()) * self.kept().repeat(2).sqrt()
        return {
            "reconstruct": mean_where(_variation(self._drawn(keypoints) - frames), window.present),
            "attend": mean_where(self._inattention(attention, frames), window.present),
            "effect": forecast,
            "retain": mean_where(_variation(missed), window.present),
        }

    def effects(self) -> Float[Tensor, "keypoints"]:
        blind, told = self.errors.unflatten(1, (2, -1)).sum(1)
        return (blind - told) / (blind + 1e-12)

    def kept(self) -> Float[Tensor, "keypoints"]:
        """Weigh each keypoint from 0 to 1. Where nothing is known of the actions' effects, all count."""
        effects = self.effects()
        least = self.settings.least_effect * effects.max()
        return (effects / least - 0.5).clamp(0, 1).where(least > 0, 1)

    def _small(self, images: UInt8[Tensor, "n frames h w 3"]) -> Float[Tensor, "n frames rows 3 columns"]:
        rows = self.encoders[0].normalised(images.flatten(0, 1)).flatten(2)
        summed = sum((rows[:, first :: self.stride] for first in range(1, self.stride)), rows[:, :: self.stride])
        return (summed @ self.pooling).view(*images.shape[:2], len(self.down), 3, -1)

    def _whitened(self, frames: Float[Tensor, "n frames rows 3 columns"], present: Bool[Tensor, "n"]) -> Tensor:
        """Give each direction of colour about the same share of the changes, so that a small thing of its own colour
        counts beside a large arm.
        """
        with torch.autocast(frames.device.type, enabled=False):
            changes = (frames[:, -1] - frames[:, 0]).float().transpose(1, 2).flatten(2)
            covariance = global_mean(mean_where(changes @ changes.mT, present[:, None, None], 0))
            self.colour_changes.lerp_(covariance / (covariance.trace() + 1e-12), (1 / self.steps).clamp_min(0.02))
            floor = self.settings.least_colour * torch.eye(3, device=frames.device)
            whitening = torch.linalg.inv_ex(torch.linalg.cholesky_ex(self.colour_changes + floor).L).inverse
        mixed = sum(
            whitening[:, channel, None].to(frames.dtype) * frames[..., channel, None, :] for channel in range(3)
        )
        return cast(Tensor, mixed)

    def _drawn(self, keypoints: Float[Tensor, "n frames 2*keypoints"]) -> Float[Tensor, "n frames rows 3 columns"]:
        radii = self.settings.blob * (5 * self.radii[:, None]).exp()  # The factors let these learn quickly.
        down, across = (
            ((x[..., None] - axis) / radii).square().clamp_max(20).neg().exp()
            for x, axis in zip(keypoints.chunk(2, -1), (self.down, self.across), strict=True)
        )
        return ((down.mT[..., None, :] * (5 * self.colours)).flatten(2, 3) @ across).unflatten(2, (-1, 3))

    def _inattention(self, attention: Float[Tensor, "n*frames cells keypoints"], frames: Tensor) -> Float[Tensor, "n"]:
        """Blobs that lie on nothing get no gradient, so at first the keypoints together have to cover what moves."""
        changes = (frames - frames.roll(1, 1)).square().sum(3)
        moving = F.avg_pool2d(changes.minimum(changes.roll(-1, 1)).float(), 2).flatten(2)
        covered = (attention.mean(-1) + 1e-5).log().view_as(moving)
        weight = (1 - self.steps / self.settings.guided_steps).relu() / (global_mean(moving.mean()) + 1e-9)
        return -weight * (moving * covered).mean((1, 2))

    def _measure_effects(self, keypoints: Tensor, chunks: Tensor, counted: Bool[Tensor, "n"]) -> Float[Tensor, ""]:
        """Each batch is measured before it is learned from. Return the forecaster's own loss."""
        earlier, now, later = keypoints[:, :3].unbind(1)
        unit = (self.errors[0] + 0.1 * self.errors[0].mean() + 1e-2 / self.steps).sqrt()
        seen, actions = torch.cat([now, now - earlier], 1), F.pad(chunks[:, :2].flatten(1), (0, 1), value=1)
        inputs = torch.cat([seen.expand(2, -1, -1), torch.stack([0 * actions, actions])], -1)
        errors = (unit * self.forecaster(inputs).float() - (later - now)).square()
        errors = mean_where(errors, counted[:, None], 1)
        self.errors.lerp_(global_mean(errors.detach()), (1 / self.steps).clamp_min(0.01))
        return (errors / unit.square()).mean()


def _variation(values: Float[Tensor, "n frames ..."]) -> Float[Tensor, "n"]:
    """Measure the variance over each window's frames, to which whatever lasts the episode adds nothing."""
    return (values - values.mean(1, keepdim=True)).square().flatten(1).mean(1, dtype=torch.float32)


def _unit(squares: Float[Tensor, "n"], counted: Bool[Tensor, "n"]) -> Float[Tensor, ""]:
    return torch.rsqrt(global_mean(mean_where(squares, counted)) + 1e-9)
