"""Trusted pairs of inputs and latents, with which an agent checks the networks that it really runs."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from plannable.model.memory import Memory

PROBES = 4096
STRAY = 0.1  # how far beyond the radii of the data probes go, as a share


class Anchors(nn.Module):
    """Prepared observations with their latents, and a chunk from each with its prediction."""

    present: Tensor
    latents: Tensor
    chunks: Tensor
    predictions: Tensor

    def __init__(self, count: int, inputs: list[tuple[list[int], str]], latent: int, chunk: int) -> None:
        super().__init__()
        self.spec = {"count": count, "inputs": inputs, "latent": latent, "chunk": chunk}
        for index, (shape, dtype) in enumerate(inputs):
            self.register_buffer(f"input_{index}", torch.empty(shape, dtype=getattr(torch, dtype)))
        self.register_buffer("present", torch.empty(count, len(inputs), dtype=torch.bool))
        for name, width in (("latents", latent), ("chunks", chunk), ("predictions", latent)):
            self.register_buffer(name, torch.empty(count, width))

    @classmethod
    def of(
        cls, inputs: list[Tensor], present: Tensor, latents: Tensor, chunks: Tensor, predictions: Tensor
    ) -> "Anchors":
        layout = [(list(x.shape), str(x.dtype).removeprefix("torch.")) for x in inputs]
        anchors = cls(len(latents), layout, latents.shape[1], chunks.shape[1]).to(latents.device)
        content = {"present": present, "latents": latents, "chunks": chunks, "predictions": predictions}
        anchors.load_state_dict(content | {f"input_{index}": x for index, x in enumerate(inputs)})
        return anchors

    @property
    def inputs(self) -> list[Tensor]:
        return [self.get_buffer(f"input_{index}") for index in range(self.present.shape[1])]


def probe_points(memory: Memory, count: int = PROBES) -> Float[Tensor, "2*count latent"]:
    """Remembered latents, and the same moved to evenly spaced radii: a twist can hide in a thin shell.

    They are exact in bfloat16, so that a chart which computes in it starts from the same points.
    """
    device = memory.latents.device
    remembered = memory.latents[torch.arange(count, device=device) * len(memory) // count].float()
    radii = remembered.norm(dim=1)
    sweep = torch.linspace((1 - STRAY) * float(radii.min()), (1 + STRAY) * float(radii.max()), count, device=device)
    mixed = torch.randperm(count, generator=torch.Generator().manual_seed(0)).to(device)
    swept = remembered * (sweep[mixed] / radii.clamp_min(1e-12))[:, None]
    return torch.cat([remembered, swept]).bfloat16().float()
