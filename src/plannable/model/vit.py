"""A plain vision transformer, which serves LeWM's encoder and DINOv2 alike."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor, nn

from plannable.model.config import ViTConfig
from plannable.model.layers import patches

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ViTBlock(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.attention_norm = nn.LayerNorm(width, config.eps)
        self.mlp_norm = nn.LayerNorm(width, config.eps)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand = nn.Linear(width, config.hidden)
        self.contract = nn.Linear(config.hidden, width)

    def forward(self, x: Float[Tensor, "n tokens width"], class_only: bool) -> Float[Tensor, "n kept width"]:
        parts = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        if class_only:
            query, x = query[:, :, :1], x[:, :1]
        x = x + self.out(_attend(query, key, value).transpose(1, 2).flatten(2))
        return x + self.contract(F.gelu(self.expand(self.mlp_norm(x))))


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Float[Tensor, "n heads queries head"]:
    if query.is_cpu and query.dtype == torch.bfloat16 and query.requires_grad:
        # The CPU's fused kernel makes no use of bfloat16 hardware, and takes three times as long as plain products.
        return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value)


class PatchEmbedding(nn.Linear):
    """A matrix product over flattened patches: far faster than the strided convolution it equals."""

    mean: Tensor
    std: Tensor

    def __init__(self, patch: int, width: int) -> None:
        super().__init__(patch * patch * 3, width)
        self.patch = patch
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_MEAN), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_STD), persistent=False)

    def forward(self, input: UInt8[Tensor, "n size size 3"]) -> Float[Tensor, "n patches width"]:
        pixels = patches((input - self.mean) / self.std, self.patch).flatten(1, 2)
        pad = (0, -self.in_features % 8)  # tensor cores want a multiple of 8
        return F.linear(F.pad(pixels, pad), F.pad(self.weight, pad), self.bias)


class ViT(nn.Module):
    def __init__(self, size: int, config: ViTConfig) -> None:
        super().__init__()
        self.grid = size // config.patch
        self.embed = PatchEmbedding(config.patch, config.width)
        self.class_token = nn.Parameter(torch.empty(1, 1, config.width))
        self.position = nn.Parameter(torch.empty(1, 1 + self.grid**2, config.width))
        self.blocks = nn.ModuleList(ViTBlock(config) for _ in range(config.depth))
        self.norm = nn.LayerNorm(config.width, config.eps)
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(
        self, images: UInt8[Tensor, "n size size 3"], class_only: bool = False
    ) -> Float[Tensor, "n tokens width"]:
        """With `class_only`, the last block computes the class token alone."""
        embedded = self.embed(images)
        x = torch.cat([self.class_token.to(embedded.dtype).expand(len(images), -1, -1), embedded], 1)
        # A training step is bound by memory traffic, so there the stream stays at the products' precision.
        x = x + (self.position.to(x.dtype) if torch.is_grad_enabled() else self.position)
        for block in self.blocks:
            x = block(x, class_only and block is self.blocks[-1])
        return self.norm(x.float())
