"""Weights from the Hugging Face hub, and its ViTs' weights under our names."""

import math
import re
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from plannable.model.vit import ViT
from plannable.runtime.hub import Repository

DINO = "facebook/dinov2-small"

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


def load_dino(vit: ViT) -> None:
    weights = load_file(Repository(DINO).file("model.safetensors"))
    vit.load_state_dict(vit_weights(weights, "", vit.grid))


def vit_weights(weights: Mapping[str, Tensor], prefix: str, grid: int) -> dict[str, Tensor]:
    """The state dict of our `ViT` for images of `grid` patches a side."""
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
