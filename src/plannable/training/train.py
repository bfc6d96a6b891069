"""Train a world model, then fit it.

Work in progress lives in `<out>.partial`: the frame cache and the latest checkpoint. `out` itself
appears only when the whole job is done.
"""

import math
import shutil
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plannable.data.corpus import Corpus, Data
from plannable.data.modalities import is_image
from plannable.data.store import OBSERVED, fingerprint
from plannable.model import checkpoint
from plannable.model.actions import ActionCodec
from plannable.model.branches import DinoBranch, ViTBranch
from plannable.model.config import ModelConfig
from plannable.model.language import embed_sentences
from plannable.model.pretrained import load_dino
from plannable.model.world_model import WorldModel
from plannable.runtime import ranks
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath, check_free, exclusive, staged_folder
from plannable.runtime.progress import Progress, silent
from plannable.training.batches import WindowBatches, gather, prepared
from plannable.training.compiling import compiled_for_training
from plannable.training.config import FitConfig, Recipe, TrainConfig
from plannable.training.fit import default_steps, encode_tables, fit_parts
from plannable.training.loop import Budget, Clock, Trainer
from plannable.training.monitor import Overfitting, check_health, recalibrate, spot_check
from plannable.training.objectives import OBJECTIVES
from plannable.training.refine import RolloutObjective
from plannable.training.workspace import Workspace

CHECKS = 10  # held-out measurements in a run, after the one at step 0
CHECKPOINT_SECONDS = 30.0
COOLED_FROM = 0.75  # of the schedule
SMALL_DATASET = 50_000  # frames, below which random shifts are on by default
LARGE_DATASET = 400_000  # frames, from which refining and fitting need more than a quarter of a time budget


def train(
    data: Data,
    out: StrPath,
    config: TrainConfig | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    progress: Progress = silent,
) -> WorldModel:
    """Train on `data` and save to `out`. Under `torchrun` the ranks share each batch, and the first one saves."""
    config, out = config or TrainConfig(), Path(out)
    config.check()
    clock, corpus = Clock.start(config.minutes), Corpus.open(data)
    run = {"config": asdict(config), "data": fingerprint(corpus.keys)}
    with ranks.joined(device) as chosen, torch.random.fork_rng([]), ExitStack() as stack:
        leader = ranks.rank() == 0
        workspace = Workspace(out, run)
        if leader:
            stack.enter_context(exclusive(out))
        if resume and workspace.is_finished():
            return checkpoint.load(out, chosen)
        check_free(out, checkpoint.MANIFEST, overwrite)
        stack.enter_context(workspace.opened(resume, overwrite))
        job = Job(corpus, config, chosen, workspace, progress if leader else silent)
        with compiled_for_training(job.model):
            clock = job.train_jointly(clock)
        ranks.leave()
        if leader:
            job.finish(clock)
            job.model.record["run"] = run
            with staged_folder(out) as folder:
                checkpoint.save(job.model, folder)
            shutil.rmtree(workspace.folder)
    return job.model


def build_model(corpus: Corpus, config: TrainConfig, recipe: Recipe) -> WorldModel:
    def shape(row: tuple[int, ...]) -> tuple[int, ...]:
        if not is_image(row):
            return row
        enlarge = config.image_size or recipe.encoder != "conv"
        size = recipe.image_size if enlarge else max(16, min(recipe.image_size, max(row[:2])))
        patch = 4 if recipe.encoder == "conv" else recipe.vit.patch
        require(size % patch == 0 or patch == 4, f"--image-size must be a multiple of {patch} for this preset.")
        return (size - size % patch, size - size % patch, 3)

    torch.manual_seed(config.seed)
    modalities = {name: shape(column.row_shape) for name, column in corpus.observations.items()}
    audio, text = corpus.of_kind("audio"), corpus.of_kind("text")
    inputs = sum(map(math.prod, modalities.values()))
    architecture = ModelConfig(
        modalities,
        corpus.action_space.width,
        config.action_block,
        config.latent or min(recipe.latent, max(4, inputs)),  # no wider than its input
        recipe.encoder,
        channels=recipe.channels,
        projector=recipe.projector,
        vit=recipe.vit,
        predictor=replace(recipe.predictor, null_action=not corpus.is_active.all()),
        audio=audio,
        text=text,
        fills=len(modalities) > 1,
    )
    if text:
        width = embed_sentences(config.sentence_encoder, [""]).shape[1]
        architecture = replace(architecture, sentence_encoder=config.sentence_encoder, sentence_width=width)
    model = WorldModel(architecture, ActionCodec.from_corpus(corpus, config.action_block))
    for branch in model.encoder.branches:
        if isinstance(branch, DinoBranch):
            load_dino(branch.vit)
    return model


class Job:
    """The stages of one run, and what they share."""

    def __init__(
        self, corpus: Corpus, config: TrainConfig, device: torch.device, workspace: Workspace, progress: Progress
    ) -> None:
        self.config, self.workspace, self.progress = config, workspace, progress
        recipe = config.recipe(max(origin.get("history", 1) for origin in corpus.origins))
        if recipe.encoder == "vit" and device.type != "cuda" and config.batch is None:
            recipe = replace(recipe, batch=16)  # the paper's 128 takes more memory than a laptop has
        require(
            recipe.batch % ranks.world_size() == 0,
            f"--batch {recipe.batch} must be a multiple of the {ranks.world_size()} processes.",
        )
        frames = max(recipe.frames, recipe.predictor.history + 1, recipe.rollout + 1)
        train, held = corpus.split(config.held_out, (frames - 1) * config.action_block)
        if recipe.shift is None:
            recipe = replace(recipe, shift=2 if train.acted().lengths.sum() < SMALL_DATASET else 0)
        self.recipe, self.model = recipe, build_model(train, config, recipe).to(device)
        with workspace.one_rank_at_a_time():
            columns = prepared(self.model, corpus, workspace.folder, progress).observations
        self.train, self.held = replace(train, observations=columns), replace(held, observations=columns)
        for name, branch in self.model.encoder.named.items():
            holders = train.where(train.has([OBSERVED + name], train.starts)[:, 0])
            require(len(holders), f"Only held-out episodes have '{name}'. Bring more episodes that have it.")
            sample = np.random.default_rng(0).choice(holders.at_most(1_000_000).rows(), 2048)
            branch.adapt(
                gather(columns[name], sample[: 1 if isinstance(branch, ViTBranch) else None], device).to(device)
            )
        self.batches = WindowBatches(self.train, frames, config.action_block, recipe.batch, config.seed, device)
        objective = OBJECTIVES[recipe.objective](self.model, config, recipe).to(device)
        self.trainer = Trainer(objective, recipe.learning_rate, recipe.weight_decay, config.seed)

    def train_jointly(self, clock: Clock) -> Clock:
        """Train the encoder and the predictor, from the checkpoint if there is one."""
        trainer, minutes = self.trainer, self.config.minutes
        curve, spent = self.workspace.restore(trainer)
        clock = Clock(clock.deadline - spent)
        if not curve:
            curve.append(self._measure({}))
        if minutes:
            later = 0.55 if self.train.lengths.sum() > LARGE_DATASET else 0.25
            budget = Budget(seconds=clock.share(1.0) - 60 * minutes * later)
        else:
            budget = Budget(steps=self.recipe.steps)
        saved, checks = time.monotonic(), CHECKS * (2 if minutes else 1)
        on_training_data = partial(spot_check, self.model, self.train.acted(), self.recipe.batch)
        watch = Overfitting(trainer, on_training_data)
        for status in trainer.run(budget, self.batches):
            checked = status.done * checks >= math.floor(curve[-1]["done"] * checks) + 1
            if checked:
                curve.append(self._measure(dict(status.losses)))
                check_health(curve[-1], status.step, on_training_data)
            if checked or time.monotonic() - saved > CHECKPOINT_SECONDS:
                self.workspace.save(trainer, curve, 60 * minutes - clock.share(1.0) if minutes else 0.0)
                saved = time.monotonic()
            self.progress("train", status.done, f"{status}, held-out error {curve[-1]['error']:.2f}")
            if checked and minutes and ranks.shared(watch.has_begun(curve[-1]["error"])):
                curve = self._cool_down(watch, curve, clock)
                break
        self.model.record = {"steps": trainer.step, "curve": curve, "train_keys": list(self.train.keys)}
        self.model.record["environments"] = {o["env"]: o["options"] for o in self.train.origins if "options" in o}
        return clock

    def _cool_down(self, watch: Overfitting, curve: list[dict[str, Any]], clock: Clock) -> list[dict[str, Any]]:
        """Go back to the best weights, and end the learning rate's schedule from there."""
        self.trainer.restore(ranks.shared(watch.best))
        curve, losses = [point for point in curve if point["step"] <= self.trainer.step], curve[-1]["losses"]
        for status in self.trainer.run(
            Budget(math.ceil(self.trainer.step / COOLED_FROM), clock.share(0.5)), self.batches
        ):
            self.progress("train, ending early against overfitting", status.done, str(status))
            losses = dict(status.losses)
        return [*curve, self._measure(losses)]

    def finish(self, clock: Clock) -> None:
        """Refine the predictor on frozen latents, and fit."""
        model, steps = self.model, self.trainer.step
        config = FitConfig(seed=self.config.seed)
        recalibrate(model, map(self.batches, range(min(32, steps // 20 + 2))))
        train, held = encode_tables(model, self.train, self.held, True, config, clock, self.progress)
        if self.recipe.refine:
            trainer = Trainer(
                RolloutObjective(model.predictor, train, 2 * self.recipe.batch),
                1e-3,
                self.recipe.weight_decay,
                config.seed,
            )
            budget = Budget(math.ceil(self.recipe.refine * steps), clock.share(0.25))
            trainer.finish(budget, "refine predictor", self.progress)
        fit_parts(model, train, held, replace(config, steps=min(default_steps(train), 4 * steps)), clock, self.progress)
        if not self.train.is_active.any():
            model.action_codec = None

    def _measure(self, losses: dict[str, float]) -> dict[str, Any]:
        recalibrate(self.model, map(self.batches, range(2)))
        errors = spot_check(self.model, self.held, 2 * self.recipe.batch)
        return {"step": self.trainer.step, "done": min(self.trainer.done, 1.0), "losses": losses, **errors}
