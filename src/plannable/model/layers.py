"""Small layers that the encoders, the predictor and the heads share."""

import itertools

import torch
from jaxtyping import Float
from torch import Tensor, nn

from plannable.runtime.ranks import global_mean, world_size

Latent = Float[Tensor, "*batch latent"]
Chunks = Float[Tensor, "*batch chunks chunk"]  # of normalised actions
Trajectory = Float[Tensor, "*batch chunks latent"]


class GlobalBatchNorm(nn.BatchNorm1d):
    """Batch normalisation over the batches of all ranks. Unlike `nn.SyncBatchNorm`, it runs on CPUs too."""

    calibrating = False  # while the running statistics are measured, which each rank does by itself

    def forward(self, input: Float[Tensor, "n width"]) -> Float[Tensor, "n width"]:
        if not self.training or self.calibrating or world_size() == 1:
            return super().forward(input)
        x = input.float()
        centred = x - global_mean(x.mean(0))
        # Running statistics are left alone: they are recalibrated before any use.
        scale = torch.rsqrt(global_mean(centred.square().mean(0)) + self.eps)
        return (centred * scale * self.weight + self.bias).to(input.dtype)


class Projector(nn.Sequential):
    """Linear, BatchNorm, GELU, Linear, over any leading axes."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__(nn.Linear(inputs, hidden), GlobalBatchNorm(hidden), nn.GELU(), nn.Linear(hidden, outputs))

    def forward(self, input: Float[Tensor, "*batch inputs"]) -> Float[Tensor, "*batch outputs"]:
        return super().forward(input.flatten(0, -2)).unflatten(0, input.shape[:-1])


def mlp(*widths: int) -> nn.Sequential:
    """Linear layers with SiLU between them."""
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


class ResidualMLP(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int, outputs: int) -> None:
        super().__init__()
        self.embed = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(mlp(width, width, width) for _ in range(depth))
        self.out = nn.Linear(width, outputs)

    def forward(self, x: Float[Tensor, "*batch inputs"]) -> Float[Tensor, "*batch outputs"]:
        x = self.embed(x)
        for block in self.blocks:
            x = x + block(nn.functional.layer_norm(x, x.shape[-1:]))
        return self.out(nn.functional.silu(x))


class Waves(nn.Module):
    """Append random Fourier features (Tancik et al., 2020), since an MLP is slow to learn sharp edges of a smooth
    input.
    """

    frequencies: Tensor

    def __init__(self, latent: int, count: int, highest: float = 8.0) -> None:
        super().__init__()
        self.width = latent + 2 * count
        scales = highest ** torch.linspace(0, 1, count) / latent**0.5
        self.register_buffer("frequencies", torch.randn(latent, count) * scales, persistent=count > 0)

    def forward(self, latents: Latent) -> Float[Tensor, "*batch width"]:
        if self.width == latents.shape[-1]:
            return latents
        with torch.autocast(latents.device.type, enabled=False):
            phases = latents.float() @ self.frequencies
        return torch.cat([latents, phases.sin(), phases.cos()], -1)


def patches(images: Float[Tensor, "n h w channels"], size: int) -> Float[Tensor, "n rows columns patch"]:
    """Cut images into squares, each flattened row by row."""
    count, height, width, _ = images.shape
    return images.reshape(count, height // size, size, width // size, -1).transpose(2, 3).flatten(3)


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
