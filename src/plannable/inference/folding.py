"""Optimise a copy of a model for inference. It runs the same code, with cheaper layers swapped in.

Norms are folded into the neighbouring weights, weights are cast to bfloat16 where the hardware has
it and packed for the CPU's kernels, and activations join their matrix product. For a large
predictor, what lies between the products can be compiled. The copy has no gradients.
"""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plannable.model.dynamics import Affine
from plannable.runtime.devices import compiled, fast_dtype, is_amd
from plannable.runtime.process import expect_large_blocks
from plannable.world.world_model import WorldModel

WORTH_COMPILING = 512  # the width of attention over all heads


class FastLinear(nn.Module):
    """`activation(linear(x))` at a fixed precision."""

    def __init__(self, linear: nn.Linear, activation: nn.Module | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.activation = activation
        self.weight = linear.weight.detach().to(dtype)
        self.bias = None if linear.bias is None else linear.bias.detach().to(dtype)
        # oneDNN is twice as fast as MKL on AMD's processors, and packing spares it a copy per call. On Intel's,
        # MKL has less overhead.
        x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        is_native = self.weight.is_cpu and dtype in (torch.float32, fast_dtype(self.weight.device))
        self.packed = (
            is_native and x86 and (is_amd() or dtype == torch.bfloat16) and torch.backends.mkldnn.is_available()
        )
        if self.packed:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 512)
            kinds: dict[type, tuple[str, list[float], str]] = {
                nn.GELU: ("gelu", [], "none"),
                nn.SiLU: ("swish", [], ""),
            }
            self.fused = kinds.get(type(activation), ("none", [], ""))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if self.packed:
            return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self.weight, self.bias, *self.fused)
        if x.is_cuda and x.dtype == torch.bfloat16 and isinstance(self.activation, nn.GELU) and self.bias is not None:
            flat = torch._addmm_activation(self.bias, x.flatten(0, -2), self.weight.T, use_gelu=True)
            return flat.unflatten(0, x.shape[:-1])
        x = F.linear(x, self.weight, self.bias)
        return self.activation(x) if self.activation else x


def optimised(model: WorldModel, dtype: torch.dtype | None = None) -> WorldModel:
    expect_large_blocks()
    dtype = dtype or fast_dtype(model.device)
    shared = [model.record, model.recipe, *(head for head in model.heads if head.hot_layers() is None)]
    fast = copy.deepcopy(model, {id(item): item for item in shared}).eval().requires_grad_(False)
    for layers in (fast.predictor, *(head.hot_layers() for head in fast.heads)):
        if layers is not None:
            _speed_up(layers, dtype)
    # Small encoders take next to no time, and float32 keeps their latents equal to those that `fit` saw.
    if fast.has_heavy_encoder:
        _speed_up(fast.encoder, dtype)
    return fast


def compile_between_products(fast: WorldModel) -> None:
    if fast.config.predictor.heads * fast.config.predictor.head_width >= WORTH_COMPILING:
        for name in ("modulate", "attend", "settle"):
            setattr(fast.predictor, name, compiled(getattr(fast.predictor, name)))


def _speed_up(module: nn.Module, dtype: torch.dtype) -> None:
    if isinstance(module, nn.Sequential):
        layers = _folded([layer for layer in module if not isinstance(layer, nn.Dropout)])
        del module[:]
        while layers:
            layer = layers.pop(0)
            if type(layer) is nn.Linear:
                fusable = layers and isinstance(layers[0], nn.GELU | nn.SiLU)
                layer = FastLinear(layer, layers.pop(0) if fusable else None, dtype)
            module.append(layer)
    for name, child in module.named_children():
        if type(child) is nn.Linear:
            setattr(module, name, FastLinear(child, None, dtype))
        else:
            _speed_up(child, dtype)


def _folded(layers: list[nn.Module]) -> list[nn.Module]:
    """Absorb an `Affine` into the linear layer after it, and a BatchNorm into the one before it."""
    kept: list[nn.Module] = []
    fold_norm: Callable[..., nn.Module] = nn.utils.fuse_linear_bn_eval
    for layer in layers:
        before = kept[-1] if kept else None
        if isinstance(before, Affine):
            linear = next(part for part in layer.modules() if isinstance(part, nn.Linear))
            linear.bias = nn.Parameter(linear(before.bias), requires_grad=False)
            linear.weight.mul_(before.weight)
            kept[-1] = layer
        elif isinstance(before, nn.Linear) and isinstance(layer, nn.BatchNorm1d):
            kept[-1] = fold_norm(before, layer)
        else:
            kept.append(layer)
    return kept
