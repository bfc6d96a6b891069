"""Fit what planning needs to a frozen model."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from plannable.data.corpus import Corpus, Data
from plannable.data.episode import is_image
from plannable.model import checkpoint
from plannable.model.actions import ActionCodec
from plannable.model.distances import DistanceHead
from plannable.model.world_model import WorldModel
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath, exclusive
from plannable.runtime.progress import Progress, silent
from plannable.training.calibration import DecoderObjective, NoiseObjective, calibrate, remember
from plannable.training.config import FitConfig
from plannable.training.costs import ReachObjective, TRMObjective, imagine
from plannable.training.loop import Budget, Objective, Trainer
from plannable.training.monitor import final_check
from plannable.training.table import LatentTable

HELD_OUT, HELD_OUT_FRAMES = 0.1, 50_000
ENCODING_SECONDS = 300.0  # with no time limit, a slow encoder still stops here
SHORT_HORIZON = 2  # chunks, for TRM's control


@dataclass(frozen=True)
class Clock:
    """Hands out shares of whatever time remains until a deadline."""

    deadline: float

    @classmethod
    def start(cls, minutes: float | None) -> "Clock":
        return cls(time.monotonic() + 60 * minutes if minutes else math.inf)

    def share(self, fraction: float) -> float:
        return max(self.deadline - time.monotonic(), 0.0) * fraction


def fit(
    path: StrPath, data: Data, config: FitConfig | None = None, *, device: str = "auto", progress: Progress = silent
) -> WorldModel:
    """Fit the model at `path` to `data`, and replace what an earlier fit left there. Its weights stay."""
    config = config or FitConfig()
    config.check()
    clock, model = Clock.start(config.minutes), checkpoint.load(path, device, fitted=False)
    with exclusive(Path(path)), torch.random.fork_rng([]):
        corpus = _matched(model, Corpus.open(data))
        if model.action_codec is None:
            model.action_codec = ActionCodec.from_corpus(corpus, model.action_block).to(model.device)
        seen, unseen = corpus.partition(model.record.get("train_keys", ()))
        span = model.action_block * model.config.predictor.history
        if len(seen) and (unseen.lengths > span).any():
            # Hold out only episodes that the weights never saw, and no more of them than usual.
            held = unseen.select((unseen.lengths > span).nonzero()[0]).at_most(int(HELD_OUT * corpus.lengths.sum()))
            train = corpus.partition(held.keys)[1]
        else:
            require(
                not len(seen),
                "The model was trained on every one of these episodes, and calibration needs others. "
                "Add the episodes that training held out, or new ones.",
            )
            train, held = corpus.split(HELD_OUT, span)
        tables = encode_tables(model, train, held, False, config, clock, progress)
        fit_parts(model, *tables, config, clock, progress)
        checkpoint.save_fitted(model, Path(path))
    return model


def encode_tables(
    model: WorldModel,
    train: Corpus,
    held: Corpus,
    is_prepared: bool,
    config: FitConfig,
    clock: Clock,
    progress: Progress,
) -> tuple[LatentTable, LatentTable]:
    seconds = min(clock.share(0.3), ENCODING_SECONDS)
    return (
        LatentTable.encode(model, train.at_most(config.frames), is_prepared, 0.8 * seconds, progress),
        LatentTable.encode(model, held.at_most(HELD_OUT_FRAMES), is_prepared, 0.2 * seconds),
    )


def fit_parts(
    model: WorldModel, train: LatentTable, held: LatentTable, config: FitConfig, clock: Clock, progress: Progress
) -> None:
    torch.manual_seed(config.seed)
    model.eval().requires_grad_(False)
    model.record["held_out"] = final_check(model, train, held)
    imagined = imagine(model, train)

    def head(name: str, unit: float = 1.0) -> DistanceHead:
        model.fitted[name] = part = DistanceHead(model.config.latent, unit=unit).to(model.device)
        return part

    short, noise = SHORT_HORIZON * model.action_block, NoiseObjective(model, train)
    model.fitted["noise"] = noise.head
    model.fitted["memory"], model.fitted["uncertainty"] = remember(model, train)
    jobs: dict[str, tuple[Objective, float, float]] = {  # objective, share of the steps, learning rate
        "reach": (ReachObjective(head("reach", 20.0), train, imagined), 1.0, 2e-3),
        "noise": (noise, 1 / 3, 4e-3),
        "trm": (TRMObjective(head("trm"), train, imagined, None, shuffled=False), 1 / 3, 1e-3),
        "trm_shuffled": (TRMObjective(head("trm_shuffled"), train, imagined, None, shuffled=True), 1 / 3, 1e-3),
        "trm_short": (TRMObjective(head("trm_short"), train, imagined, short, shuffled=False), 1 / 3, 1e-3),
    }
    if model.config.sensors:
        decoder = DecoderObjective(model, train, model.config.sensors)
        model.fitted["decoder"], jobs["decoder"] = decoder.head, (decoder, 1 / 2, 4e-3)
    remaining = sum(share for _, share, _ in jobs.values()) + 0.6  # and some for calibration
    for name, (objective, share, rate) in jobs.items():
        budget = Budget(math.ceil(share * config.steps), clock.share(share / remaining))
        Trainer(objective, rate, 1e-4, config.seed).finish(budget, f"fit {name}", progress)
        remaining -= share
    model.eval().requires_grad_(False)
    model.record["held_out"] |= calibrate(model, held)


def _matched(model: WorldModel, corpus: Corpus) -> Corpus:
    """`corpus`, once it is known to hold what the model observes and the actions that it takes."""
    for name, shape in model.config.modalities.items():
        column = corpus.observations.get(name)
        found: dict[str, Any] = {key: c.row_shape for key, c in corpus.observations.items()}
        require(
            column is not None and (is_image(column.row_shape) if is_image(shape) else column.row_shape == shape),
            f"The model observes '{name}' {shape}, but the data holds {found}.",
        )
    require(
        corpus.action_space.width == model.config.action_width,
        f"The model takes actions of width {model.config.action_width} in chunks of {model.action_block}, "
        f"but the data's have width {corpus.action_space.width}.",
    )
    return corpus
