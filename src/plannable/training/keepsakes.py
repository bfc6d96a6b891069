"""The parts of a model that are made from frames as well as latents: the anchors and the painter."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plannable.data.images import resize
from plannable.data.modalities import is_image
from plannable.data.store import OBSERVED
from plannable.model.anchors import Anchors
from plannable.model.painter import LARGEST, Painter
from plannable.model.world_model import WorldModel
from plannable.training.loop import Losses, Objective
from plannable.training.table import LatentTable, prepared_rows

ANCHOR_BYTES, MOST_ANCHORS, FEWEST_ANCHORS = 1 << 20, 256, 8
PAINTED_FRAMES, BATCH = 4096, 64


@torch.no_grad()
def choose_anchors(model: WorldModel, table: LatentTable) -> Anchors:
    """Frames whose latents are spread over the radii of the data."""
    corpus, starts = table.corpus, table.windows(2, 20_000)[:, 0]
    size = sum(x.nbytes for x in prepared_rows(model, corpus, corpus.starts[:1], table.is_prepared))
    count = int(np.clip(ANCHOR_BYTES // size, FEWEST_ANCHORS, MOST_ANCHORS))
    ranks = torch.linspace(0, len(starts) - 1, count).long().to(starts.device)
    rows = starts[table.latents[starts].norm(dim=1).argsort()[ranks]]
    stored = table.stored_rows(rows)
    inputs = prepared_rows(model, corpus, stored, table.is_prepared)
    present = torch.from_numpy(corpus.has([OBSERVED + name for name in model.config.modalities], stored)).to(
        rows.device
    )
    return _anchored(model, inputs, present, table.chunks(rows))


def anchored_again(model: WorldModel, anchors: Anchors) -> Anchors:
    return _anchored(model, anchors.inputs, anchors.present, anchors.chunks)


@torch.no_grad()
def _anchored(model: WorldModel, inputs: list[Tensor], present: Tensor, chunks: Tensor) -> Anchors:
    latents = model.encoder(*inputs, present=present)
    predictions = model.predictor.rollout(latents[:, None], chunks[:, None])[:, 0]
    return Anchors.of(inputs, present, latents, chunks, predictions)


class PainterObjective(Objective):
    def __init__(self, model: WorldModel, table: LatentTable, camera: str) -> None:
        super().__init__()
        size, rows = min(LARGEST, model.config.modalities[camera][0]), table.windows(1, PAINTED_FRAMES)[:, 0]
        column, blocks = table.corpus.observations[camera], np.array_split(table.stored_rows(rows), 64)
        frames = [resize(torch.from_numpy(column.take(block)), size, size) for block in blocks if len(block)]
        self.latents, self.frames = table.latents[rows], torch.cat(frames).to(model.device)
        self.head = Painter(model.config.latent, size).to(model.device)
        self.head.background.copy_(self.frames[:512].float().mean(0))
        self.head.scale.copy_((self.frames[:512] - self.head.background).square().mean().sqrt() + 1)

    @classmethod
    def of(cls, model: WorldModel, table: LatentTable) -> "PainterObjective | None":
        """For the first camera whose frames are at hand."""
        for name, column in table.corpus.observations.items():
            if is_image(column.row_shape) and (filmed := table.having([name])):
                return cls(model, filmed, name)
        return None

    def forward(self) -> Losses:
        rows = torch.randint(len(self.frames), (BATCH,), device=self.frames.device)
        target = (self.frames[rows] - self.head.background) / self.head.scale
        return {"pixels": F.mse_loss(self.head.layers(self.latents[rows]), target.flatten(1))}
