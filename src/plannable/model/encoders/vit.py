"""A vision transformer (Dosovitskiy et al., 2021), which is LeWM's encoder and also DINOv2's backbone."""

import math
import re
from collections.abc import Iterable, Mapping

import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor, nn

from plannable.data.corpus import Corpus
from plannable.model.encoders.base import ImageEncoder, Shape
from plannable.model.layers import patches
from plannable.model.recipe import Options, Recipe
from plannable.runtime.errors import require

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


BLOCK_PARTS = {  # as transformers 4, transformers 5 and DINOv2 spell them
    "attention_norm": ("layernorm_before", "norm1"),
    "query": ("attention.attention.query", "attention.q_proj"),
    "key": ("attention.attention.key", "attention.k_proj"),
    "value": ("attention.attention.value", "attention.v_proj"),
    "out": ("attention.output.dense", "attention.o_proj"),
    "mlp_norm": ("layernorm_after", "norm2"),
    "expand": ("intermediate.dense", "mlp.fc1"),
    "contract": ("output.dense", "mlp.fc2"),
}
LAYER_SCALES = {"layer_scale1": "out", "layer_scale2": "contract"}


class ViTConfig(Options):
    """The defaults are LeWM's ViT-tiny."""

    size: int = 224  # pixels a side
    width: int = 192
    depth: int = 12
    heads: int = 3
    hidden: int = 768
    patch: int = 14
    eps: float = 1e-12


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


class ViTEncoder(ImageEncoder):
    name, is_heavy = "vit", True

    class Settings(ViTConfig):
        pass

    @classmethod
    def configure(cls, settings: ViTConfig, corpus: Corpus, modality: str, recipe: Recipe) -> tuple[Shape, ViTConfig]:
        require(
            settings.size % settings.patch == 0, f"--image-size must be a multiple of {settings.patch} for this preset."
        )
        return (settings.size, settings.size, 3), settings

    def __init__(self, shape: Shape, settings: ViTConfig) -> None:
        super().__init__(shape, settings)
        self.vit, self.features = ViT(shape[0], settings), settings.width

    def compilable(self) -> Iterable[nn.Module]:
        """Unfused, the norms and activations take half of a step."""
        return self.vit.embed, *self.vit.blocks

    def forward(self, images: UInt8[Tensor, "n size size 3"]) -> Float[Tensor, "n features"]:
        return self.vit(images, class_only=True)[:, 0]


def vit_weights(weights: Mapping[str, Tensor], prefix: str, grid: int) -> dict[str, Tensor]:
    """Rename the weights of a Hugging Face ViT into the state dict of ours, for images of `grid` patches a side."""
    theirs = {name.removeprefix(prefix): value.float() for name, value in weights.items() if name.startswith(prefix)}
    ours = {
        "embed.weight": theirs["embeddings.patch_embeddings.projection.weight"].permute(0, 2, 3, 1).flatten(1),
        "embed.bias": theirs["embeddings.patch_embeddings.projection.bias"],
        "class_token": theirs["embeddings.cls_token"],
        "position": _regridded(theirs["embeddings.position_embeddings"], grid),
        "norm.weight": theirs["layernorm.weight"],
        "norm.bias": theirs["layernorm.bias"],
    }
    parts = {spelling: part for part, spellings in BLOCK_PARTS.items() for spelling in spellings}
    found = [(re.fullmatch(r"(?:encoder\.layer|layers)\.(\d+)\.(.+)\.(\w+)", name), x) for name, x in theirs.items()]
    blocks = [(match[1], match[2], match[3], value) for match, value in found if match]
    ours |= {f"blocks.{i}.{parts[part]}.{kind}": value for i, part, kind, value in blocks if part not in LAYER_SCALES}
    for index, part, _, scale in blocks:
        if part in LAYER_SCALES:
            layer = f"blocks.{index}.{LAYER_SCALES[part]}"
            ours[f"{layer}.weight"] = scale[:, None] * ours[f"{layer}.weight"]
            ours[f"{layer}.bias"] = scale * ours[f"{layer}.bias"]
    for index, kind in {(index, kind) for index, part, kind, _ in blocks if parts.get(part) == "query"}:
        ours[f"blocks.{index}.qkv.{kind}"] = torch.cat(
            [ours.pop(f"blocks.{index}.{n}.{kind}") for n in ("query", "key", "value")]
        )
    return ours


def _regridded(position: Tensor, grid: int) -> Tensor:
    side = math.isqrt(position.shape[1] - 1)
    if side == grid:
        return position
    planes = F.interpolate(position[:, 1:].mT.unflatten(-1, (side, side)), (grid, grid), mode="bicubic")
    return torch.cat([position[:, :1], planes.flatten(2).mT], 1)
