"""Choose the observations with which an agent later checks its networks."""

import numpy as np
import torch
from torch import Tensor

from plannable.data.store import OBSERVED
from plannable.model.anchors import Anchors
from plannable.model.world_model import WorldModel
from plannable.training.table import LatentTable, prepared_rows

ANCHOR_BYTES, MOST_ANCHORS, FEWEST_ANCHORS = 1 << 20, 256, 8


@torch.no_grad()
def choose_anchors(model: WorldModel, table: LatentTable) -> Anchors:
    """Frames whose latents are spread over the radii of the data."""
    corpus, starts = table.corpus, table.windows(2, 20_000)[:, 0]
    size = sum(x.nbytes for x in prepared_rows(model, corpus, corpus.starts[:1]))
    count = int(np.clip(ANCHOR_BYTES // size, FEWEST_ANCHORS, MOST_ANCHORS))
    ranks = torch.linspace(0, len(starts) - 1, count).long().to(starts.device)
    rows = starts[table.latents[starts].norm(dim=1).argsort()[ranks]]
    stored = table.stored_rows(rows)
    inputs = prepared_rows(model, corpus, stored)
    present = corpus.has([OBSERVED + name for name in model.config.modalities], stored)
    return _anchored(model, inputs, torch.from_numpy(present).to(model.device), table.chunks(rows))


def anchored_again(model: WorldModel, anchors: Anchors) -> Anchors:
    return _anchored(model, anchors.inputs, anchors.present, anchors.chunks)


@torch.no_grad()
def _anchored(model: WorldModel, inputs: list[Tensor], present: Tensor, chunks: Tensor) -> Anchors:
    latents = model.encoder(*inputs, present=present)
    predictions = model.predictor.rollout(latents[:, None], chunks[:, None])[:, 0]
    return Anchors.of(inputs, present, latents, chunks, predictions)
