"""Trusted pairs of inputs and latents, with which an agent checks the networks that it really runs."""

from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from plannable.data.store import OBSERVED
from plannable.heads.base import Fitting, Head
from plannable.heads.memory import Memory
from plannable.model.latent_model import LatentModel
from plannable.model.recipe import Options
from plannable.model.table import LatentTable, prepared_rows

PROBES = 4096
STRAY = 0.1  # how far beyond the radii of the data probes go, as a share


class Anchors(Head):
    """Holds prepared observations with their latents, and a chunk from each with its prediction."""

    name = "anchors"
    present: Tensor
    latents: Tensor
    chunks: Tensor
    predictions: Tensor

    class Settings(Options):
        size: int = 1 << 20  # bytes of observations
        count: tuple[int, int] = (8, 256)  # the fewest and the most

    def __init__(
        self, settings: Settings, count: int, inputs: list[tuple[list[int], str]], latent: int, chunk: int
    ) -> None:
        super().__init__(settings, count=count, inputs=inputs, latent=latent, chunk=chunk)
        for index, (shape, dtype) in enumerate(inputs):
            self.register_buffer(f"input_{index}", torch.empty(shape, dtype=getattr(torch, dtype)))
        self.register_buffer("present", torch.empty(count, len(inputs), dtype=torch.bool))
        for name, width in (("latents", latent), ("chunks", chunk), ("predictions", latent)):
            self.register_buffer(name, torch.empty(count, width))

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self | None:
        """It takes frames whose latents are spread over the radii of the data. An update keeps the earlier frames."""
        table, corpus = table.acted, table.acted.corpus
        if former := fitting.previous.get(cls):
            inputs, present, chunks = former.inputs, former.present, former.chunks
        elif corpus.observations:
            starts = table.windows(2, 20_000)[:, 0]
            size = sum(x.nbytes for x in prepared_rows(model, corpus, corpus.starts[:1]))
            places = torch.linspace(0, len(starts) - 1, int(np.clip(settings.size // size, *settings.count)))
            rows = starts[table.latents[starts].norm(dim=1).argsort()[places.long().to(starts.device)]]
            stored, names = table.stored_rows(rows), [OBSERVED + name for name in model.config.modalities]
            inputs, chunks = prepared_rows(model, corpus, stored), table.chunks(rows)
            present = torch.from_numpy(corpus.has(names, stored)).to(model.device)
        else:
            return None
        latents = model.encoder(*inputs, present=present)
        predictions = model.predict(model.begin(latents), chunks[:, None])[:, 0]
        layout = [(list(x.shape), str(x.dtype).removeprefix("torch.")) for x in inputs]
        anchors = cls(settings, len(latents), layout, latents.shape[1], chunks.shape[1]).to(latents.device)
        content = {"present": present, "latents": latents, "chunks": chunks, "predictions": predictions}
        anchors.load_state_dict(content | {f"input_{index}": x for index, x in enumerate(inputs)})
        return anchors

    @property
    def inputs(self) -> list[Tensor]:
        return [self.get_buffer(f"input_{index}") for index in range(self.present.shape[1])]


def probe_points(memory: Memory, count: int = PROBES) -> Float[Tensor, "2*count latent"]:
    """Take remembered latents, and the same at evenly spaced radii, since a radial rotation can hide in a thin shell.

    They are exact in bfloat16, so that a latent transform which computes in it starts from the same points.
    """
    device = memory.latents.device
    remembered = memory.latents[torch.arange(count, device=device) * len(memory) // count].float()
    radii = remembered.norm(dim=1)
    sweep = torch.linspace((1 - STRAY) * float(radii.min()), (1 + STRAY) * float(radii.max()), count, device=device)
    mixed = torch.randperm(count, generator=torch.Generator().manual_seed(0)).to(device)
    swept = remembered * (sweep[mixed] / radii.clamp_min(1e-12))[:, None]
    return torch.cat([remembered, swept]).bfloat16().float()
