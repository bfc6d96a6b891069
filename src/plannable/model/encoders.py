"""Observations to one latent: a branch per modality, and a projector over their features.

A branch first *prepares* its input, with nothing that training changes, so training caches the result.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from jaxtyping import Float, Shaped, UInt8
from torch import Tensor, nn

from plannable.data.episode import is_image
from plannable.data.images import resize
from plannable.model.config import ModelConfig, ViTConfig
from plannable.model.layers import Projector, mlp, patches
from plannable.model.vit import ViT

DINO_GRID = 4


class Branch(nn.Module):
    features: int

    def prepare(self, raw: Shaped[Tensor, "n ..."]) -> Shaped[Tensor, "n ..."]:
        """From what the user gave, on the CPU, to what `forward` takes."""
        return raw.float()

    def adapt(self, prepared: Shaped[Tensor, "n ..."]) -> None:
        """Take input statistics from a sample of the training data."""


class ImageBranch(Branch):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def prepare(self, raw: UInt8[Tensor, "n h w 3"]) -> Shaped[Tensor, "n ..."]:
        return resize(raw, self.size, self.size)


class Standardise(nn.Module):
    """Subtract the mean input. For images that removes the background, leaving what moves."""

    mean: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...], shared_scale: bool) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(() if shared_scale else shape))

    def adapt(self, sample: Tensor) -> None:
        variance, mean = torch.var_mean(sample.float(), 0, correction=0)
        deviation = (variance if self.scale.ndim else variance.mean()).sqrt()
        self.mean.copy_(mean.round() if sample.dtype == torch.uint8 else mean)  # so differences are exact
        self.scale.copy_(torch.where(deviation > 1e-6 * mean.abs().mean(), 1 / deviation, 1))

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == torch.uint8 and torch.is_autocast_enabled(x.device.type):
            return x.bfloat16().sub_(self.mean.bfloat16()).mul_(self.scale)  # bytes fit bfloat16 exactly
        return (x.float() - self.mean).mul_(self.scale)


class PatchConvolution(nn.Linear):
    """A convolution whose stride is its kernel's size. As a matrix product, it trains several times faster."""

    def __init__(self, patch: int, inputs: int, outputs: int) -> None:
        super().__init__(patch * patch * inputs, outputs)
        self.patch = patch

    def forward(self, input: Float[Tensor, "n h w inputs"]) -> Float[Tensor, "n rows columns outputs"]:
        if odd := -input.shape[1] % self.patch:
            input = F.pad(input, (0, 0, 0, odd, 0, odd))
        return super().forward(patches(input, self.patch))


class ConvBranch(ImageBranch):
    """Convolutions over patches, down to a grid of at most 4 × 4."""

    def __init__(self, size: int, channels: int) -> None:
        super().__init__(size)
        import os

        P, channels = int(os.environ.get("P", 4)), int(os.environ.get("C", 32))
        self.standardise = Standardise((size, size, 3), shared_scale=True)
        layers: list[nn.Module] = [PatchConvolution(P, 3, channels), nn.ReLU(inplace=True)]
        grid, width = -(-size // P), channels
        while grid > 4:
            wider = min(2 * width, 128)
            layers += [PatchConvolution(2, width, wider), nn.ReLU(inplace=True)]
            grid, width = (grid + 1) // 2, wider
        self.layers = nn.Sequential(*layers)
        self.features = grid * grid * width

    def adapt(self, prepared: Tensor) -> None:
        self.standardise.adapt(prepared)

    def forward(self, images: UInt8[Tensor, "n size size 3"]) -> Float[Tensor, "n features"]:
        return self.layers(self.standardise(images)).flatten(1)


class ViTBranch(ImageBranch):
    def __init__(self, size: int, config: ViTConfig) -> None:
        super().__init__(size)
        self.vit, self.features = ViT(size, config), config.width

    def forward(self, images: UInt8[Tensor, "n size size 3"]) -> Float[Tensor, "n features"]:
        return self.vit(images, class_only=True)[:, 0]


class DinoBranch(ImageBranch):
    """A frozen ViT whose patch features are pooled to a coarse grid. All of it is preparation."""

    def __init__(self, size: int, config: ViTConfig) -> None:
        super().__init__(size)
        self.vit = ViT(size, config).requires_grad_(False)
        self.features = DINO_GRID**2 * config.width
        self.standardise = Standardise((self.features,), shared_scale=True)

    def prepare(self, raw: UInt8[Tensor, "n h w 3"]) -> Float[Tensor, "n features"]:
        pooled = []
        for images in super().prepare(raw).split(32):
            tokens = self.vit(images.to(self.vit.position.device))[:, 1:].float()
            grid = tokens.mT.unflatten(-1, (self.vit.grid, self.vit.grid))
            pooled.append(F.adaptive_avg_pool2d(grid, DINO_GRID).flatten(1))
        return torch.cat(pooled).half()

    def adapt(self, prepared: Tensor) -> None:
        self.standardise.adapt(prepared)

    def forward(self, features: Float[Tensor, "n features"]) -> Float[Tensor, "n features"]:
        return self.standardise(features)


class SensorBranch(Branch):
    features = 128

    def __init__(self, sensors: int) -> None:
        super().__init__()
        self.standardise = Standardise((sensors,), shared_scale=False)
        self.layers = mlp(sensors, self.features, self.features)

    def adapt(self, prepared: Tensor) -> None:
        self.standardise.adapt(prepared)

    def forward(self, readings: Float[Tensor, "n sensors"]) -> Float[Tensor, "n features"]:
        return self.layers(self.standardise(readings))


class Encoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.named: Mapping[str, Branch] = {n: _branch(shape, config) for n, shape in config.modalities.items()}
        self.branches = nn.ModuleList(self.named.values())  # by position, since names may hold dots
        features = sum(branch.features for branch in self.named.values())
        self.projector = Projector(features, config.projector, config.latent)

    def forward(self, *prepared: Shaped[Tensor, "n ..."]) -> Float[Tensor, "n latent"]:
        features = [branch(x) for branch, x in zip(self.branches, prepared, strict=True)]
        return self.projector(torch.cat(features, -1) if len(features) > 1 else features[0]).float()


def _branch(shape: tuple[int, ...], config: ModelConfig) -> Branch:
    if not is_image(shape):
        return SensorBranch(shape[0])
    if config.encoder == "conv":
        return ConvBranch(shape[0], config.channels)
    return (ViTBranch if config.encoder == "vit" else DinoBranch)(shape[0], config.vit)
