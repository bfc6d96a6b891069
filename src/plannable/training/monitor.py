"""Held-out measurements during and after training, and the checks that fail a bad run."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plannable.data.corpus import Corpus
from plannable.model.layers import GlobalBatchNorm
from plannable.model.metrics import LinearProbe, prediction_errors
from plannable.model.recipe import Training
from plannable.model.table import LatentTable, encode_rows
from plannable.model.trainer import Trainer
from plannable.runtime.devices import autocast
from plannable.runtime.errors import require
from plannable.training.batches import Windows, gather
from plannable.world.world_model import WorldModel

REPORTED_CHUNKS = 5
COLLAPSED_BELOW, DIVERGED_ABOVE = 0.003, 1000.0  # mean variance of a latent dimension; the target is 1


@torch.no_grad()
def recalibrate(model: WorldModel, batches: Iterable[Sequence[Tensor]]) -> None:
    """Set BatchNorm's statistics from the present weights, with dropout and augmentation off."""
    norms = [module for module in model.eval().modules() if isinstance(module, GlobalBatchNorm)]
    history = model.config.predictor.history
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum, norm.calibrating = None, True
        norm.train()
    for actions, has, *frames in batches:
        chunks = model.codec.to_chunks(actions)[:, :history].masked_fill(~has[:, :1, None], torch.nan)
        with autocast(model.device):
            present = has[:, 1:].repeat_interleave(history, 0)
            latents = model.encoder(*(x[:, :history].flatten(0, 1) for x in frames), present=present)
            model.predictor(latents.unflatten(0, (-1, history)), chunks)
    for norm in norms:
        norm.momentum, norm.calibrating = nn.BatchNorm1d(1).momentum, False
    model.eval()


def _evaluation_frames(model: WorldModel, lengths: np.ndarray) -> int:
    """Enough for the history and 5 chunks, or as many as the episodes allow."""
    longest = (int(lengths.max()) - 1) // model.action_block + 1
    return min(model.config.predictor.history + REPORTED_CHUNKS, longest)


def spot_check(model: WorldModel, held: Corpus, count: int) -> dict[str, Any]:
    """Errors on the same `count` held-out windows each time, from a prepared corpus."""
    windows = Windows(held, _evaluation_frames(model, held.lengths), model.action_block)
    frames, actions = windows.sample(count, np.random.default_rng(0))
    latents = encode_rows(model, held, frames.ravel())[0].unflatten(0, frames.shape)
    chunks = model.codec.to_chunks(gather(held.actions, actions, model.device).to(model.device))
    return prediction_errors(model.predictor, latents, chunks if held.is_active.all() else chunks * torch.nan)


def final_check(model: WorldModel, train: LatentTable, held: LatentTable) -> dict[str, Any]:
    """Errors on held-out episodes, with a probe fitted on training episodes if a state is logged."""
    frames = _evaluation_frames(model, held.corpus.lengths)
    rows = held.windows(frames, 4096 if model.config.latent < 100 else 512)
    probe = states = None
    if train.states is not None and held.states is not None:
        stride = len(train) // 100_000 + 1
        probe = LinearProbe(train.latents[::stride], train.states[::stride])
        states = held.states[rows]
    errors = prediction_errors(model.predictor, held.latents[rows], held.chunks(rows[:, :-1]), probe, states)
    return {"episodes": len(held.corpus), **errors}


def check_health(errors: dict[str, Any], step: int, on_training_data: Callable[[], dict[str, Any]]) -> None:
    """A few held-out episodes may hardly move, so a collapse has to show on the training data too."""
    variance = errors["variance"]
    require(
        math.isfinite(variance) and variance < DIVERGED_ABOVE,
        f"Training diverged by step {step}: held-out latents have variance {variance:.3g} instead of about 1. "
        "Lower --learning-rate.",
    )
    require(
        variance > COLLAPSED_BELOW or on_training_data()["variance"] > COLLAPSED_BELOW,
        f"The encoder collapsed by step {step}: held-out latents have variance {variance:.2g} instead of about "
        "1. Check that the observations change, and raise --sigreg or lower --learning-rate.",
    )


class Overfitting:
    """Keeps the best weights so far. A time budget can be far more than a small dataset needs."""

    def __init__(self, trainer: Trainer, on_training_data: Callable[[], dict[str, Any]], settings: Training) -> None:
        self._rise, self._gap = settings.overfit_rise, settings.overfit_gap
        self._trainer, self._on_training_data, self._lowest = trainer, on_training_data, math.inf
        self.best: dict[str, Tensor] = {}

    def has_begun(self, error: float) -> bool:
        """The held-out error also rises when latents take in harder things, but then the training error follows."""
        if error < self._lowest and self._trainer.done < 1:
            self._lowest = error
            self.best = {name: x.to("cpu", copy=True) for name, x in self._trainer.state().items()}
        return error > self._rise * self._lowest and error > self._gap * self._on_training_data()["error"]
