"""A few convolutions over what differs from the usual frame. It needs a fixed camera and steady light."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor, nn

from plannable.data.corpus import Corpus
from plannable.model.encoders.base import ImageEncoder, Shape
from plannable.model.layers import mlp
from plannable.model.recipe import ModelConfig, Options, Recipe


class Foreground(nn.Module):
    """What differs from the median frame.

    A grey level or two of difference is rounding, and is dropped. So is the share `edges` of the way to a neighbouring
    pixel's value, since frames that come at another size are resampled into slightly other edges.
    """

    background: Tensor
    scale: Tensor
    bounds: Tensor  # between which a pixel is background

    def __init__(self, size: int, edges: float) -> None:
        super().__init__()
        self.edges = edges
        self.register_buffer("bounds", torch.zeros(2, size, size, 3), persistent=False)
        self.register_load_state_dict_post_hook(Foreground._set_bounds)
        self.register_buffer("background", torch.zeros(size, size, 3))
        self.register_buffer("scale", torch.ones(()))

    def adapt(self, sample: UInt8[Tensor, "n size size 3"]) -> None:
        self.background.copy_(sample[:256].float().median(0).values)
        self.scale.fill_(1 / (sample[:256] - self.background).square().mean().sqrt().clamp_min(1))
        self._set_bounds()

    def _set_bounds(self, *_: object) -> None:
        planes = self.background.permute(2, 0, 1)
        extremes = torch.stack([-F.max_pool2d(-planes, 3, 1, 1), F.max_pool2d(planes, 3, 1, 1)]).permute(0, 2, 3, 1)
        self.bounds.copy_(self.background.lerp(extremes, self.edges).round())
        self.bounds.add_(self.bounds.new_tensor([-2, 2]).view(2, 1, 1, 1))

    def forward(self, images: UInt8[Tensor, "n size size 3"]) -> Float[Tensor, "n size size 3"]:
        dtype = torch.bfloat16 if torch.is_autocast_enabled(images.device.type) else torch.float32  # exact for bytes
        values = images.to(dtype)
        return values.sub_(values.clamp(*self.bounds.to(dtype))).mul_(self.scale)


class ConvEncoder(ImageEncoder):
    """Convolutions are followed by a spatial softmax (Levine et al., 2016), which says where each channel responds.

    Positions are then linear in the features, and what is learned in one place holds everywhere.
    """

    name = "conv"
    places: Tensor

    class Settings(Options):
        size: int | None = None  # pixels a side. None takes the data's own, up to `largest`
        largest: int = 64
        channels: int | None = None  # None takes an eighth of the predictor's width, and at least 32
        edges: float = 0.35  # the share of the background's local contrast that is ignored

    @classmethod
    def configure(cls, settings: Settings, corpus: Corpus, modality: str, recipe: Recipe) -> tuple[Shape, Settings]:
        size = (
            (settings.size or max(16, min(settings.largest, max(corpus.observations[modality].row_shape[:2])))) // 4 * 4
        )
        channels = settings.channels or max(32, recipe.model.predictor.width // 8)
        return (size, size, 3), replace(settings, size=size, channels=channels)

    def __init__(self, shape: Shape, settings: Settings) -> None:
        super().__init__(shape, settings)
        size, channels = shape[0], settings.channels or 32
        self.foreground = Foreground(size, settings.edges)
        self.layers = nn.Sequential(
            nn.Conv2d(3, channels, 4, 4),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
        )
        axis = torch.linspace(-2, 2, size // 4)
        self.register_buffer("places", torch.cartesian_prod(axis, axis).T.contiguous(), persistent=False)
        self.features = 2 * channels

    def adapt(self, sample: Callable[[], Tensor]) -> None:
        self.foreground.adapt(sample())

    def reconstruction_head(self, config: ModelConfig) -> nn.Module:
        return ForegroundReconstruction(config.latent, self)

    def forward(self, images: UInt8[Tensor, "n size size 3"]) -> Float[Tensor, "n features"]:
        maps = self.layers(self.foreground(images).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1, 2)
        with torch.autocast(images.device.type, enabled=False):
            return (self.places @ maps.float().softmax(1)).flatten(1)


class ForegroundReconstruction(nn.Module):
    """Measures the error of redrawing what moves in a frame, at half its size, from its latent."""

    def __init__(self, latent: int, encoder: ConvEncoder) -> None:
        super().__init__()
        self.foreground = encoder.foreground
        self.draw = mlp(latent, 256, 256, 3 * (encoder.shape[0] // 2) ** 2)

    def forward(self, latents: Float[Tensor, "n latent"], images: UInt8[Tensor, "n size size 3"]) -> Float[Tensor, "n"]:
        target = F.avg_pool2d(self.foreground(images).permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        return F.mse_loss(self.draw(latents), target.flatten(1), reduction="none").mean(1)
