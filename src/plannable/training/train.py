"""Train a world model, then fit it.

Work in progress lives in `<out>.partial`: the frame cache and the latest checkpoint. `out` itself
appears only when the whole job is done.
"""

import gc
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from plannable.data.corpus import Corpus, Data
from plannable.data.store import OBSERVED, fingerprint
from plannable.heads.base import spelt_out
from plannable.model.encoders.base import chosen
from plannable.model.encoders.sensors import SensorEncoder
from plannable.model.latent_model import ActionCodec
from plannable.model.recipe import ENCODERS, ModelConfig, Recipe, Settings
from plannable.model.table import prepared_rows
from plannable.model.trainer import Trainer
from plannable.runtime import ranks
from plannable.runtime.devices import autocast, compiled
from plannable.runtime.errors import require
from plannable.runtime.files import MODEL, StrPath, check_free, exclusive, staged_folder
from plannable.runtime.progress import Budget, Clock, Progress, silent
from plannable.training.batches import WindowBatches, Windows, gather, prepared
from plannable.training.config import FitConfig, TrainConfig
from plannable.training.fit import default_steps, encode_tables, fit_model, judge
from plannable.training.monitor import Overfitting, Workspace, check_health, error_with_history, recalibrate, spot_check
from plannable.training.objectives import OBJECTIVES, FillObjective, RolloutObjective, with_workable_objective
from plannable.world import checkpoint
from plannable.world.world_model import WorldModel

JUDGING_SECONDS = 8.0  # of a time limit, which are left for what follows the fitting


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
    run = {"config": asdict(config) | {"settings": list(config.settings)}, "data": fingerprint(corpus.keys)}
    with ranks.joined(device) as joined, torch.random.fork_rng([]), ExitStack() as stack:
        leader = ranks.rank() == 0
        workspace = Workspace(out, run)
        if leader:
            stack.enter_context(exclusive(out))
        if resume and workspace.is_finished():
            return checkpoint.load(out, joined)
        if resume and not overwrite:
            workspace.check_resumable()
        check_free(out, MODEL, overwrite, corpus.paths)
        stack.enter_context(workspace.opened(resume, overwrite))
        job = Job(corpus, config, joined, workspace, progress if leader else silent)
        with compiled_for_training(model := job.model):
            clock = job.train_jointly(clock)
        ranks.leave()
        if leader:
            job.finish(Clock(clock.deadline - min(JUDGING_SECONDS, clock.share(0.05))))
            del job  # which holds the frame cache
            judge(model, corpus, progress)
            model.record["run"] = run
            with staged_folder(out, MODEL) as folder:
                checkpoint.save(model, folder)
            gc.collect()  # which unmaps the frame cache, since Windows and NFS remove no mapped file
            workspace.remove()
    return model


ROOM_FOR_NOVELTY = 8  # dimensions of a latent that can spare one


def _followers(corpus: Corpus, encoders: Mapping[str, Settings]) -> list[tuple[str, int, int]]:
    """List the modality, the place and the action of each reading that follows a target, in the encoders' order."""
    return [
        (*dimension.sensor, action)
        for name, settings in encoders.items()
        for action, dimension in enumerate(corpus.schema.actions)
        if settings["name"] == SensorEncoder.name and dimension.sensor and dimension.sensor[0] == name
    ]


def build_model(corpus: Corpus, recipe: Recipe, seed: int = 0) -> WorldModel:
    """Make a new model, whose encoders shape themselves to the data."""
    torch.manual_seed(seed)
    modalities, encoders, shape = {}, {}, recipe.model
    known = [*ENCODERS, *corpus.kinds]
    require(
        recipe.encoders.keys() <= set(known),
        f"The settings name encoders for {list(recipe.encoders)}, but there are only {known}.",
    )
    for name, kind_of_data in corpus.kinds.items():
        kind, settings = chosen(recipe.encoders.get(name) or recipe.encoders[kind_of_data])
        modalities[name], settings = kind.configure(settings, corpus, name, recipe)
        encoders[name] = {"name": kind.name, **asdict(settings)}
    latent = shape.latent or min(shape.widest_latent, max(4, sum(map(math.prod, modalities.values()))))
    followers = _followers(corpus, encoders) if shape.exact_sensors else []
    if not shape.latent:
        latent += len(followers)
    elif latent < len(followers) + ROOM_FOR_NOVELTY:
        followers = []
    for name in {name for name, _, _ in followers}:
        encoders[name]["exact"] = tuple(place for other, place, _ in followers if other == name)
    followed = tuple(action for _, _, action in followers)
    predictor = replace(shape.predictor, null_action=not corpus.is_active.all(), followed=followed)
    novelty = latent >= ROOM_FOR_NOVELTY and any(chosen(x)[0].notices_novelty for x in encoders.values())
    sizes = modalities, corpus.action_space.width, shape.action_block, latent, encoders, shape.projector, predictor
    config = ModelConfig(
        *sizes, corpus.of_kind("audio"), corpus.of_kind("text"), novelty=novelty, fills=len(modalities) > 1
    )
    model = WorldModel(config, ActionCodec.from_corpus(corpus, shape.action_block))
    model.schema, model.recipe = corpus.schema, spelt_out(replace(recipe, encoders=encoders))
    for encoder in model.encoder.named.values():
        encoder.load_pretrained()
    return model


CHECKPOINT_SECONDS = 30.0


class Job:
    """Runs the stages of training: the networks together, the predictor alone, and the heads."""

    def __init__(
        self, corpus: Corpus, config: TrainConfig, device: torch.device, workspace: Workspace, progress: Progress
    ) -> None:
        self.config, self.workspace, self.progress = config, workspace, progress
        recipe = config.recipe(device.type == "cuda")
        own, block = recipe.training, recipe.model.action_block
        batch = (device.type != "cuda" and own.cpu_batch) or own.batch
        require(
            batch % ranks.world_size() == 0,
            f"--batch {batch} must be a multiple of the {ranks.world_size()} processes.",
        )
        require(
            own.objective in OBJECTIVES, f"There is no objective '{own.objective}'. Choose from {list(OBJECTIVES)}."
        )
        frames = max(own.frames, max(recipe.model.predictor.history, own.rollout) + 1 + bool(own.longest_gap))
        train, held = corpus.split(own.held_out, (frames - 1) * block)
        shift = (
            own.small_shift * bool(train.acted().lengths.sum() < own.small_dataset) if own.shift is None else own.shift
        )
        own = replace(own, batch=batch, frames=frames, shift=shift)
        self.model = build_model(train, replace(recipe, training=own), config.seed).to(device)
        self.model.recipe = with_workable_objective(self.model)
        self.settings = own = self.model.recipe.training
        with workspace.one_rank_at_a_time():
            columns = prepared(self.model, corpus, workspace.folder, progress).observations
        self.train, self.held = (replace(part, observations=columns, is_prepared=True) for part in (train, held))
        for name, encoder in self.model.encoder.named.items():
            require(
                len(_holders(self.train, name)),
                f"Only held-out episodes have '{name}'. Bring more episodes that have it.",
            )
            encoder.adapt(partial(self._sample, self.train, name))
        self._adapt_leads()
        self.batches = WindowBatches(self.train, own, block, config.seed, device)
        objective = OBJECTIVES[own.objective](self.model).to(device)
        self.trainer = Trainer(objective, own.learning_rate, own.weight_decay, config.seed, recipe.optimiser)

    def _sample(self, corpus: Corpus, name: str) -> Tensor:
        holders = _holders(corpus, name) or _holders(self.train, name)
        rows = np.random.default_rng(0).choice(holders.at_most(1_000_000).rows(), 2048)
        return gather(holders.observations[name], rows, self.model.device).to(self.model.device)

    @torch.no_grad()
    def _adapt_leads(self) -> None:
        model, leads = self.model, self.model.predictor.leads
        if not (sensors := {k: x for k, x in model.encoder.named.items() if isinstance(x, SensorEncoder) and x.exact}):
            return
        units = model.codec.std[leads.followed].split([x.exact for x in sensors.values()])
        for sensor, unit in zip(sensors.values(), units, strict=True):  # so that an idle joint counts as little
            sensor.standardise.scale[sensor.kept] = sensor.standardise.scale[sensor.kept].minimum(1 / unit)
        corpus = reduce(_holders, sensors, self.train.acted())
        frames, steps = Windows(corpus, 2, model.action_block).sample(4096, np.random.default_rng(0))
        readings = [
            x(gather(corpus.observations[name], frames[:, 0], model.device).to(model.device))[:, -x.exact :]
            for name, x in sensors.items()
        ]
        chunks = model.codec.to_chunks(gather(corpus.actions, steps, model.device).to(model.device))[:, 0]
        scales = torch.cat([x.standardise.scale[x.kept] for x in sensors.values()])
        leads.adapt(torch.cat(readings, 1), chunks, model.codec.std[leads.followed] * scales)

    def train_jointly(self, clock: Clock) -> Clock:
        """Train the encoder and the predictor, from the checkpoint if there is one."""
        trainer, minutes = self.trainer, self.config.minutes
        curve, spent = self.workspace.restore(trainer)
        clock = Clock(clock.deadline - spent)
        if not curve:
            curve.append(self._measure({}))
        if minutes:
            later = self.settings.later_stages[int(self.train.lengths.sum() > self.settings.large_dataset)]
            budget = Budget(seconds=clock.share(1.0) - 60 * minutes * later)
        else:
            budget = Budget(steps=self.settings.steps)
        saved, checks = time.monotonic(), self.settings.checks * (2 if minutes else 1)
        on_training_data = partial(spot_check, self.model, self.train.acted(), self.settings.batch)
        watch = Overfitting(trainer, on_training_data, self.settings)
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
        budget = Budget(math.ceil(self.trainer.step / self.settings.cool_from), clock.share(0.5))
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
        for name, encoder in model.encoder.named.items():
            encoder.calibrate(*(partial(self._sample, part, name) for part in (self.train, self.held)))
        self._refine_filler(Budget(min(steps, self.settings.fill_steps), clock.share(0.08)))
        train, held = encode_tables(model, self.train, self.held, config, clock, self.progress)
        if self.settings.history_pays is not None:
            model.record["history_gain"] = share = error_with_history(model, held)
            if not (share < self.settings.history_pays or model.codec.has_targets):  # Smooth plans need the last chunk.
                model.drop_history()
                train.history = held.history = 1
        most = default_steps(model, train)  # Under a time limit, only the data and the time bound the later stages.
        if self.settings.refine:
            objective = RolloutObjective(
                model.predictor,
                train,
                self.settings.refine_batch or 2 * self.settings.batch,
                self.settings.refine_chunks,
            )
            rate, decay = self.settings.refine_rate, self.settings.weight_decay
            trainer = Trainer(objective, rate, decay, config.seed, model.recipe.optimiser)
            budget = Budget(
                most if self.config.minutes else math.ceil(self.settings.refine * steps),
                clock.share(self.settings.refine_share),
            )
            trainer.finish(budget, "refine predictor", self.progress)
        steps = most if self.config.minutes else min(most, math.ceil(model.recipe.fitting.per_training_step * steps))
        fit_model(model, train, held, replace(config, steps=steps), clock, self.progress)
        if not self.train.is_active.any():
            model.action_codec = None

    def _refine_filler(self, budget: Budget) -> None:
        """Features that are nearly right can still give another latent."""
        model, encoder = self.model, self.model.encoder
        if encoder.filler is None or not len(whole := reduce(_holders, encoder.named, self.train)):
            return
        rows = np.random.default_rng(0).permutation(whole.at_most(1_000_000).rows())[: self.settings.fill_frames]
        with torch.no_grad(), autocast(model.device):
            blocks = np.array_split(rows, len(rows) // 128 + 1)
            features = torch.cat([encoder.features(*prepared_rows(model, whole, x)).float() for x in blocks])
        encoder.requires_grad_(False)
        encoder.filler.requires_grad_()
        objective = FillObjective(encoder, features, self.settings.refine_batch or 2 * self.settings.batch)
        rate, decay = self.settings.learning_rate, self.settings.weight_decay
        Trainer(objective, rate, decay, self.config.seed, model.recipe.optimiser).finish(
            budget, "refine filler", self.progress
        )

    def _measure(self, losses: dict[str, float]) -> dict[str, Any]:
        recalibrate(self.model, map(self.batches, range(2)))
        errors = spot_check(self.model, self.held, 2 * self.settings.batch)
        return {"step": self.trainer.step, "done": min(self.trainer.done, 1.0), "losses": losses, **errors}


def _holders(corpus: Corpus, name: str) -> Corpus:
    return corpus.where(corpus.has([OBSERVED + name], corpus.starts)[:, 0])


@contextmanager
def compiled_for_training(model: WorldModel) -> Iterator[None]:
    offered = (layer for encoder in model.encoder.named.values() for layer in encoder.compilable())
    layers: list[Any] = [x for x in offered if all(p.is_cuda and p.requires_grad for p in x.parameters())]
    for layer in layers:
        layer.forward = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _forward(layer: nn.Module, *arguments: Any) -> Any:
    """Layers of one class share one compiled function. Held-out checks are too rare to compile for."""
    plain = type(layer).forward
    return (compiled(plain) if layer.training else plain)(layer, *arguments)
