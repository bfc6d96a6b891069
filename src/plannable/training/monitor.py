"""Look after a run: measure it on held-out episodes, fail it if it goes bad, and keep a folder to resume it from."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

from plannable.data.corpus import Corpus
from plannable.model.layers import GlobalBatchNorm
from plannable.model.metrics import LinearProbe, prediction_errors
from plannable.model.recipe import Training
from plannable.model.table import LatentTable, encode_rows
from plannable.model.trainer import Trainer
from plannable.runtime import ranks
from plannable.runtime.devices import autocast
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.files import MODEL, Layout, check_free, read_json, staged_folder, write_json
from plannable.training.batches import Windows, gather
from plannable.world import checkpoint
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
    """Give enough for the history and 5 chunks, or as many as the episodes allow."""
    longest = (int(lengths.max()) - 1) // model.action_block + 1
    return min(model.config.predictor.history + REPORTED_CHUNKS, longest)


def spot_check(model: WorldModel, held: Corpus, count: int) -> dict[str, Any]:
    """Give errors on the same `count` held-out windows each time, from a prepared corpus."""
    windows = Windows(held, _evaluation_frames(model, held.lengths), model.action_block)
    frames, actions = windows.sample(count, np.random.default_rng(0))
    latents = encode_rows(model, held, frames.ravel())[0].unflatten(0, frames.shape)
    chunks = model.codec.to_chunks(gather(held.actions, actions, model.device).to(model.device))
    return prediction_errors(model.predictor, latents, chunks if held.is_active.all() else chunks * torch.nan)


def final_check(model: WorldModel, train: LatentTable, held: LatentTable) -> dict[str, Any]:
    """Give errors on held-out episodes, with a probe fitted on training episodes if a state is logged."""
    frames = _evaluation_frames(model, held.corpus.lengths)
    rows = held.windows(frames, 4096 if model.config.latent < 100 else 512)
    probe = states = None
    if train.states is not None and held.states is not None:
        stride = len(train) // 100_000 + 1
        probe = LinearProbe(train.latents[::stride], train.states[::stride])
        states = held.states[rows]
    errors = prediction_errors(model.predictor, held.latents[rows], held.chunks(rows[:, :-1]), probe, states)
    return {"episodes": len(held.corpus), **errors} | (
        {"probes_input": True} if probe and held.observes_state() else {}
    )


@torch.no_grad()
def error_with_history(model: WorldModel, held: LatentTable) -> float:
    """Give the error of a prediction from the whole history, over that of one from a single frame."""
    rows = held.windows(held.most_chunks(held.history) + 1, 4096)
    chunks, future = held.chunks(rows[:, -2:-1]), held.latents[rows[:, -1:]]
    full, single = ((model.predict(held.state(rows[:, x:-1]), chunks) - future).square().mean() for x in (0, -2))
    return float(full / (single + 1e-12))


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


RUN, CHECKPOINT = "run.json", "checkpoint.safetensors"
UNFINISHED = Layout(RUN, ("config", "data"), r"checkpoint\.safetensors|cache-\d+\.bin|cache\.lock")


class Workspace:
    def __init__(self, out: Path, run: dict[str, Any]) -> None:
        """`run` identifies the settings and the data, which a resumed run has to share."""
        self.out, self.run = out, run
        self.folder = out.resolve().with_name(out.resolve().name + ".partial")

    def is_finished(self) -> bool:
        before = self._finished_run()
        return before is not None and before["data"] == self.run["data"] and not self._changed(before)

    def check_resumable(self) -> None:
        """Whoever resumes wants to keep their model, so this must not suggest replacing it."""
        if MODEL.describes(self.out) and not (self.folder / CHECKPOINT).exists():
            before = self._finished_run()
            difference = f" ({self._settings(before) or 'it used other data'})" if before else ""
            raise PlannableError(
                f"{self.out} is a finished model, and this is not the run that made it{difference}. --resume only "
                "continues an interrupted run. Train into another --out, which keeps this model."
            )

    def remove(self) -> None:
        UNFINISHED.remove(self.folder)

    def _finished_run(self) -> dict[str, Any] | None:
        return read_json(self.out / MODEL.manifest)["record"].get("run") if MODEL.describes(self.out) else None

    def _settings(self, before: dict[str, Any]) -> str:
        return ", ".join(f"--{k.replace('_', '-')} was {before['config'].get(k)}" for k in self._changed(before))

    def _changed(self, before: dict[str, Any]) -> list[str]:
        return [name for name, value in self.run["config"].items() if before["config"].get(name, value) != value]

    @contextmanager
    def opened(self, resume: bool, overwrite: bool) -> Iterator[None]:
        if ranks.rank() == 0:
            self._start(resume, overwrite)
        ranks.wait()
        self.folder.mkdir(parents=True, exist_ok=True)  # on a machine that shares no disk with the first
        try:
            yield
        except PlannableError:
            if not (self.folder / CHECKPOINT).exists():  # there is nothing to resume
                self.remove()
            raise

    def one_rank_at_a_time(self) -> FileLock:
        return FileLock(self.folder / "cache.lock")

    def save(self, trainer: Trainer, curve: list[dict[str, Any]], seconds: float) -> None:
        if ranks.rank() == 0:
            checkpoint.write_tensors(self.folder / CHECKPOINT, trainer.state(), {"curve": curve, "seconds": seconds})

    def restore(self, trainer: Trainer) -> tuple[list[dict[str, Any]], float]:
        """Continue from the first rank's checkpoint, if any. Returns its held-out curve and the seconds spent."""
        path = self.folder / CHECKPOINT
        saved = ranks.shared(checkpoint.read_tensors(path) if ranks.rank() == 0 and path.exists() else None)
        if saved is None:
            return [], 0.0
        trainer.restore(saved[0])
        return saved[1]["curve"], saved[1]["seconds"]

    def _start(self, resume: bool, overwrite: bool) -> None:
        if not (resume and (self.folder / CHECKPOINT).exists()):
            check_free(self.folder, UNFINISHED, overwrite=True)
        if (self.folder / CHECKPOINT).exists():
            if resume:
                before = read_json(self.folder / RUN)
                was = self._settings(before)
                require(before["data"] == self.run["data"], f"The run in {self.folder} used other data.")
                require(not was, f"To resume {self.folder}, repeat its settings: {was}.")
                return
            require(
                overwrite,
                f"{self.folder} holds an unfinished run. Pass --resume to continue it, or --overwrite to start again.",
            )
        with staged_folder(self.folder, UNFINISHED) as staging:
            write_json(staging / RUN, self.run)
