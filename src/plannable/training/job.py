"""The stages of a training run: joint training, refining and fitting."""

import gc
import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from plannable.data.corpus import Corpus
from plannable.data.store import OBSERVED
from plannable.model.branches import ViTBranch
from plannable.runtime import ranks
from plannable.runtime.errors import require
from plannable.runtime.progress import Progress
from plannable.training.batches import WindowBatches, gather, prepared
from plannable.training.budget import Budget, Clock
from plannable.training.building import build_model
from plannable.training.config import FitConfig, TrainConfig
from plannable.training.fit import default_steps, encode_tables, fit_parts
from plannable.training.loop import Trainer
from plannable.training.monitor import Overfitting, check_health, recalibrate, spot_check
from plannable.training.objectives import OBJECTIVES
from plannable.training.refine import RolloutObjective
from plannable.training.workspace import Workspace

CHECKS = 10  # held-out measurements in a run, after the one at step 0
CHECKPOINT_SECONDS = 30.0
COOLED_FROM = 0.75  # of the schedule
SMALL_DATASET = 50_000  # frames, below which random shifts are on by default
LARGE_DATASET = 400_000  # frames, from which refining and fitting need more than a quarter of a time budget


class Job:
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
        self.train, self.held = (replace(part, observations=columns, is_prepared=True) for part in (train, held))
        self._adapt_branches()
        self.batches = WindowBatches(self.train, frames, config.action_block, recipe.batch, config.seed, device)
        objective = OBJECTIVES[recipe.objective](self.model, config, recipe).to(device)
        self.trainer = Trainer(objective, recipe.learning_rate, recipe.weight_decay, config.seed)

    def _adapt_branches(self) -> None:
        train, device = self.train, self.model.device
        for name, branch in self.model.encoder.named.items():
            holders = train.where(train.has([OBSERVED + name], train.starts)[:, 0])
            require(len(holders), f"Only held-out episodes have '{name}'. Bring more episodes that have it.")
            if not isinstance(branch, ViTBranch):  # which has fixed statistics, and large frames
                sample = np.random.default_rng(0).choice(holders.at_most(1_000_000).rows(), 2048)
                branch.adapt(gather(train.observations[name], sample, device).to(device))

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
        self.model.record = {"steps": trainer.step, "curve": curve, **self.train.identity()}
        self.model.record["environments"] = {o["env"]: o["options"] for o in self.train.origins if "options" in o}
        return clock

    def _cool_down(self, watch: Overfitting, curve: list[dict[str, Any]], clock: Clock) -> list[dict[str, Any]]:
        """Go back to the best weights, and end the learning rate's schedule from there."""
        self.trainer.restore(ranks.shared(watch.best))
        curve, losses = [point for point in curve if point["step"] <= self.trainer.step], curve[-1]["losses"]
        budget = Budget(math.ceil(self.trainer.step / COOLED_FROM), clock.share(0.5))
        for status in self.trainer.run(budget, self.batches):
            self.progress("train, ending early against overfitting", status.done, str(status))
            losses = dict(status.losses)
        return [*curve, self._measure(losses)]

    def finish(self, clock: Clock) -> None:
        """Refine the predictor on frozen latents, and fit."""
        model, steps = self.model, self.trainer.step
        del self.trainer  # whose wrapper for several ranks has hooks on the parameters that refining captures
        gc.collect()
        config = FitConfig(seed=self.config.seed)
        recalibrate(model, map(self.batches, range(min(32, steps // 20 + 2))))
        train, held = encode_tables(model, self.train, self.held, config, clock, self.progress)
        if self.recipe.refine:
            objective = RolloutObjective(model.predictor, train, 2 * self.recipe.batch)
            trainer = Trainer(objective, 1e-3, self.recipe.weight_decay, config.seed)
            budget = Budget(math.ceil(self.recipe.refine * steps), clock.share(0.25))
            trainer.finish(budget, "refine predictor", self.progress)
        fit_parts(model, train, held, replace(config, steps=min(default_steps(train), 4 * steps)), clock, self.progress)
        if not self.train.is_active.any():
            model.action_codec = None

    def _measure(self, losses: dict[str, float]) -> dict[str, Any]:
        recalibrate(self.model, map(self.batches, range(2)))
        errors = spot_check(self.model, self.held, 2 * self.recipe.batch)
        return {"step": self.trainer.step, "done": min(self.trainer.done, 1.0), "losses": losses, **errors}
