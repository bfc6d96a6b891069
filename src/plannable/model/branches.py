"""One modality to features.

A branch first *prepares* its input, with nothing that training changes, so training caches the result.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Shaped, UInt8
from torch import Tensor, nn

from plannable.data.images import resize
from plannable.data.modalities import rows_to_text
from plannable.model.config import ViTConfig
from plannable.model.language import embed_sentences
from plannable.model.layers import mlp
from plannable.model.sound import MEL_FEATURES, log_mel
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
    """Z-score features, each by its own deviation or all by a shared one."""

    mean: Tensor
    scale: Tensor

    def __init__(self, features: int, shared_scale: bool = False) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("scale", torch.ones(() if shared_scale else features))

    def adapt(self, sample: Float[Tensor, "n features"]) -> None:
        variance, mean = torch.var_mean(sample.float(), 0, correction=0)
        deviation = (variance if self.scale.ndim else variance.mean()).sqrt()
        self.mean.copy_(mean)
        varies = deviation > (1e-6 * mean.abs() if self.scale.ndim else 0)
        self.scale.copy_(torch.where(varies, 1 / deviation, 1))

    def forward(self, x: Float[Tensor, "*batch features"]) -> Float[Tensor, "*batch features"]:
        return (x.float() - self.mean).mul_(self.scale)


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


class ConvBranch(ImageBranch):
    """Convolutions, then where each channel responds most: a spatial softmax.

    Positions are then linear in the features, and what is learned in one place holds everywhere.
    """

    places: Tensor

    def __init__(self, size: int, channels: int, edges: float) -> None:
        super().__init__(size)
        self.foreground = Foreground(size, edges)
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

    def adapt(self, prepared: Tensor) -> None:
        self.foreground.adapt(prepared)

    def forward(self, images: UInt8[Tensor, "n size size 3"]) -> Float[Tensor, "n features"]:
        maps = self.layers(self.foreground(images).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1, 2)
        with torch.autocast(images.device.type, enabled=False):
            return (self.places @ maps.float().softmax(1)).flatten(1)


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
        self.standardise = Standardise(self.features, shared_scale=True)

    def prepare(self, raw: UInt8[Tensor, "n h w 3"]) -> Float[Tensor, "n features"]:
        pooled = []
        for images in super().prepare(raw).split(32):
            tokens = self.vit(images.to(self.vit.position.device))[:, 1:].float()
            grid = tokens.mT.unflatten(-1, (self.vit.grid, self.vit.grid))
            grid = grid.cpu() if grid.is_mps else grid  # which pools only whole multiples
            pooled.append(F.adaptive_avg_pool2d(grid, DINO_GRID).flatten(1))
        return torch.cat(pooled).half()

    def adapt(self, prepared: Tensor) -> None:
        self.standardise.adapt(prepared)

    def forward(self, features: Float[Tensor, "n features"]) -> Float[Tensor, "n features"]:
        return self.standardise(features)


class SensorBranch(Branch):
    features = 128

    def __init__(self, sensors: int, shared_scale: bool = False, offset: tuple[float, ...] = ()) -> None:
        super().__init__()
        self.standardise = Standardise(sensors, shared_scale)
        self.layers = mlp(sensors, self.features, self.features)
        self.offset = offset

    def prepare(self, raw: Float[Tensor, "n sensors"]) -> Float[Tensor, "n sensors"]:
        return (raw.double() - torch.tensor(self.offset, dtype=torch.float64) if self.offset else raw).float()

    def adapt(self, prepared: Tensor) -> None:
        self.standardise.adapt(prepared)

    def forward(self, readings: Float[Tensor, "n sensors"]) -> Float[Tensor, "n features"]:
        return self.layers(self.standardise(readings))


class AudioBranch(SensorBranch):
    def __init__(self) -> None:
        super().__init__(MEL_FEATURES, shared_scale=True)

    def prepare(self, raw: Float[Tensor, "n samples"]) -> Float[Tensor, "n features"]:
        return log_mel(raw.float()).half()


class TextBranch(SensorBranch):
    """The sentence encoder is frozen, and is fetched by its name rather than saved with the model."""

    def __init__(self, encoder: str, width: int) -> None:
        super().__init__(width, shared_scale=True)
        self.encoder = encoder

    def prepare(self, raw: UInt8[Tensor, "n bytes"]) -> Float[Tensor, "n features"]:
        return embed_sentences(self.encoder, rows_to_text(raw.numpy()).tolist()).half()
