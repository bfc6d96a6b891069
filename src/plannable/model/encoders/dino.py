"""A frozen DINOv2 (Oquab et al., 2024), whose patch features are pooled to a coarse grid. All of it is preparation."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from safetensors.torch import load_file
from torch import Tensor

from plannable.model.encoders.base import Shape
from plannable.model.encoders.vit import ViTEncoder, vit_weights
from plannable.model.layers import Standardise
from plannable.runtime.hub import Repository


class DinoEncoder(ViTEncoder):
    name = "dino"

    class Settings(ViTEncoder.Settings):
        size: int = 112
        width: int = 384
        heads: int = 6
        hidden: int = 1536
        eps: float = 1e-6
        grid: int = 4
        weights: str = "facebook/dinov2-small"  # on the Hugging Face hub

    def __init__(self, shape: Shape, settings: Settings) -> None:
        super().__init__(shape, settings)
        self.vit.requires_grad_(False)
        self.features = settings.grid**2 * settings.width
        self.standardise = Standardise(self.features, shared_scale=True)

    def load_pretrained(self) -> None:
        weights = load_file(Repository(self.settings.weights).file("model.safetensors"))
        self.vit.load_state_dict(vit_weights(weights, "", self.vit.grid))

    def prepare(self, raw: UInt8[Tensor, "n h w 3"]) -> Float[Tensor, "n features"]:
        pooled = []
        for images in super().prepare(raw).split(32):
            tokens = self.vit(images.to(self.vit.position.device))[:, 1:].float()
            grid = tokens.mT.unflatten(-1, (self.vit.grid, self.vit.grid))
            grid = grid.cpu() if grid.is_mps else grid  # which pools only whole multiples
            pooled.append(F.adaptive_avg_pool2d(grid, self.settings.grid).flatten(1))
        return torch.cat(pooled).half()

    def adapt(self, sample: Callable[[], Tensor]) -> None:
        self.standardise.adapt(sample())

    def augment(self, prepared: Tensor, offsets: Tensor) -> Tensor:
        return prepared

    def forward(self, features: Float[Tensor, "n features"]) -> Float[Tensor, "n features"]:
        return self.standardise(features)
