"""One state and several sequences of actions, with their imagined futures side by side."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import UInt8
from PIL import Image, ImageDraw, ImageOps

from plannable.data.observations import Observation
from plannable.heads.uncertainty import Uncertainty
from plannable.model.dynamics import State
from plannable.model.recipe import MAX_CHUNKS
from plannable.runtime.errors import require
from plannable.world.world_model import WorldModel

TILE, GAP, LABEL = 112, 6, 24
REFUSED = "#d1242f"


@dataclass(frozen=True)
class Future:
    frames: UInt8[np.ndarray, "chunks+1 size size 3"]  # the start, then after each chunk
    steps: int  # chunks in distribution. The frames after those are illustrative


@dataclass(frozen=True)
class WhatIf:
    futures: Mapping[str, Future]

    def image(self) -> Image.Image:
        """Give a row for each sequence. Refused steps are faded and crossed out."""
        columns = max(len(future.frames) for future in self.futures.values())
        sheet = Image.new("RGB", (columns * (TILE + GAP) - GAP, len(self.futures) * (TILE + LABEL + GAP)), "white")
        pen = ImageDraw.Draw(sheet)
        for row, (name, future) in enumerate(self.futures.items()):
            top = row * (TILE + LABEL + GAP)
            refusal = f" (refused from chunk {future.steps + 1})" if future.steps + 1 < len(future.frames) else ""
            pen.text((0, top + 2), name + refusal, "#1c2128", font_size=16)
            for column, frame in enumerate(future.frames):
                sheet.paste(_tile(frame, column > future.steps), (column * (TILE + GAP), top + LABEL))
        return sheet


@torch.no_grad()
def what_if(model: WorldModel, start: State | Observation, plans: Mapping[str, Any]) -> WhatIf:
    """`plans` holds raw actions by name, as `rollout` takes them. A model with no calibration refuses none."""
    state = start if isinstance(start, State) else model.encode(start)
    require(plans and not state.batch, "what_if takes one state, with no batch axes, and at least one plan.")
    futures = {}
    for name, actions in plans.items():
        chunks = model.chunks(actions)
        require(chunks.ndim == 2, f"The plan '{name}' must be one sequence of actions, with no batch axes.")
        latents = state.path(model.predict(state, chunks))
        steps = model.rollout(state, actions).steps if Uncertainty in model.heads else min(len(chunks), MAX_CHUNKS)
        futures[name] = Future(model.draw(latents), steps)
    return WhatIf(futures)


def _tile(frame: np.ndarray, refused: bool) -> Image.Image:
    tile = Image.fromarray(frame).resize((TILE - 4, TILE - 4), Image.Resampling.BICUBIC)
    if refused:
        tile = Image.blend(tile, Image.new("RGB", tile.size, "white"), 0.5)
        ImageDraw.Draw(tile).line([(0, tile.height), (tile.width, 0)], REFUSED, 2)
    return ImageOps.expand(tile, 2, REFUSED if refused else "#dfe3e8")
