"""Compile a ViT's layers for training on a GPU, where unfused norms and activations take half of a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from plannable.model.vit import PatchEmbedding, ViTBlock
from plannable.runtime.compiling import compiled


@contextmanager
def compiled_for_training(model: nn.Module) -> Iterator[None]:
    layers: list[Any] = [
        layer
        for layer in model.modules()
        if isinstance(layer, ViTBlock | PatchEmbedding)
        and all(p.is_cuda and p.requires_grad for p in layer.parameters())
    ]
    for layer in layers:
        layer.forward = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _forward(layer: nn.Module, *arguments: Any) -> Any:
    """All blocks share one compiled function. Held-out checks are too rare to compile for."""
    plain = type(layer).forward
    return (compiled(plain) if layer.training else plain)(layer, *arguments)
