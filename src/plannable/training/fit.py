"""Fit what planning needs to a frozen model."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from plannable.data.corpus import Corpus, Data
from plannable.data.schema import Schema
from plannable.model import checkpoint
from plannable.model.distances import DistanceHead
from plannable.model.prior import ActionPrior
from plannable.model.routes import Routes
from plannable.model.world_model import WorldModel
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath, exclusive
from plannable.runtime.progress import Progress, silent
from plannable.training.anchoring import anchored_again, choose_anchors
from plannable.training.budget import Budget, Clock
from plannable.training.calibration import DecoderObjective, NoiseObjective, calibrate, remember
from plannable.training.config import FitConfig
from plannable.training.costs import ReachObjective, TaskObjective, TRMObjective, imagine
from plannable.training.loop import Objective, Trainer
from plannable.training.matching import matched, split_unseen
from plannable.training.monitor import final_check
from plannable.training.painting import PainterObjective
from plannable.training.prior import PriorObjective
from plannable.training.selection import choose_planning
from plannable.training.table import LatentTable, encoding_work

HELD_OUT_FRAMES = 50_000
ENCODING_WORK = 3e13  # operations on a CPU, or about 5 minutes, which bounds the frames of a slow encoder
BASE_STEPS = 3000
RESERVE = 0.5  # time for calibrating and choosing a planner, in units of the time for `reach`
TRIAL_WORK = 5e5  # for choosing a planner, per step of `reach`: decisions times the predictor's parameters
WORSE = 0.25  # of "nothing changes". Data on which the error doubles, and rises by this much, is another world's
SHORT_HORIZON = 2  # chunks, for TRM's control


def fit(
    path: StrPath, data: Data, config: FitConfig | None = None, *, device: str = "auto", progress: Progress = silent
) -> WorldModel:
    """Fit the model at `path` to `data`, and replace what an earlier fit left there. Its weights stay."""
    require(
        not isinstance(path, WorldModel),
        "fit takes the folder of a saved model. A wrapped model has none, and plans as it is.",
    )
    config = config or FitConfig()
    config.check()
    clock = Clock.start(config.minutes)
    model = checkpoint.load(path, device, fitted=False)
    with exclusive(Path(path)), torch.random.fork_rng([]):
        if "imported_from" in model.record:  # all that it knows of its actions came from an earlier fit
            model.action_codec, model.schema = None, Schema()
        corpus = matched(model, data)
        model.adopt_actions(corpus)
        model.schema = corpus.schema.joined(model.schema)
        torch.manual_seed(config.seed)
        tables = encode_tables(model, *split_unseen(model, corpus), config, clock, progress)
        fit_parts(model, *tables, config, clock, progress)
        checkpoint.save_fitted(model, Path(path))
    return model


def encode_tables(
    model: WorldModel, train: Corpus, held: Corpus, config: FitConfig, clock: Clock, progress: Progress
) -> tuple[LatentTable, LatentTable]:
    """With no time limit, how much is encoded depends on the work alone, so that a run can be repeated."""
    seconds, frames = (
        clock.share(0.3),
        ENCODING_WORK * (300 if model.device.type == "cuda" else 1) / encoding_work(model, train),
    )
    return (
        LatentTable.encode(model, train.at_most(min(config.frames, int(0.8 * frames))), 0.8 * seconds, progress),
        LatentTable.encode(model, held.at_most(min(HELD_OUT_FRAMES, int(0.2 * frames))), 0.2 * seconds),
    )


def fit_parts(
    model: WorldModel, train: LatentTable, held: LatentTable, config: FitConfig, clock: Clock, progress: Progress
) -> None:
    torch.manual_seed(config.seed)
    model.eval().requires_grad_(False)
    errors, before = final_check(model, train.acted, held), model.record.get("held_out", {}).get("error", math.inf)
    require(
        before == math.inf or errors["error"] <= max(2 * before, before + WORSE),
        f'On this data the model\'s error is {errors["error"]:.3g} of "nothing changes", against {before:.3g} on '
        "its own, "
        "so the data shows another world, camera or kind of action. The model is unchanged. Train a new one on "
        "this data.",
    )
    model.record["held_out"] = errors
    steps = config.steps or default_steps(train)
    model.fitted["memory"], model.fitted["uncertainty"] = remember(model, train)
    if not train.corpus.is_active.any():
        return
    _train_parts(model, _parts(model, train, steps), RESERVE * steps, config.seed, clock, progress)
    model.fitted["routes"] = Routes.build(train.latents, train.starts(1), model.action_block, model.part("reach"))
    model.fitted["anchors"] = choose_anchors(model, train.acted)
    model.record["held_out"] |= calibrate(model, train.acted, held)
    work = TRIAL_WORK * (30 if model.device.type == "cuda" else 1) * steps
    budget = Budget(work / sum(p.numel() for p in model.predictor.parameters()), clock.share(0.8))
    model.record["planning"] = choose_planning(model, train, held, budget, progress)


def refresh_parts(model: WorldModel, train: LatentTable, held: LatentTable, steps: int, progress: Progress) -> None:
    """Bring the parts that depend on the dynamics up to date with a new predictor, going on from where they are."""
    limits = model.part("uncertainty").limits
    model.fitted["memory"], model.fitted["uncertainty"] = remember(model, train)
    parts = {
        name: part for name, part in _parts(model, train, steps).items() if name in ("reach", "prior", "noise", "trm")
    }
    for name in ("reach", "prior"):
        parts[name].head.load_state_dict(model.part(name).state_dict())
    parts["reach"].objective.get_submodule("target").load_state_dict(model.part("reach").state_dict())
    parts["reach"] = replace(parts["reach"], learning_rate=parts["reach"].learning_rate / 4)
    _train_parts(model, parts, 0, 0, Clock(math.inf), progress)

    def at_least_a_chunk(source: Tensor, target: Tensor) -> Tensor:
        """Few reports leave `reach` optimistic, and routes would follow its errors."""
        return model.part("reach")(source, target).clamp_min(model.action_block)

    model.fitted["routes"] = Routes.build(
        train.latents, train.starts(1), model.action_block, at_least_a_chunk, model.part("routes")
    )
    if "anchors" in model.fitted:
        model.fitted["anchors"] = anchored_again(model, model.part("anchors"))
    calibrate(model, train.acted, held)
    model.part("uncertainty").limits.clamp_(min=limits)  # the weights have seen the old part of `held`


def _train_parts(
    model: WorldModel, parts: dict[str, "_Part"], reserve: float, seed: int, clock: Clock, progress: Progress
) -> None:
    remaining = sum(part.steps for part in parts.values()) + reserve
    for name, part in parts.items():
        model.fitted[name] = part.head
        budget = Budget(math.ceil(part.steps), clock.share(max(part.steps / remaining, 1e-9)))
        Trainer(part.objective, part.learning_rate, part.weight_decay, seed).finish(budget, f"fit {name}", progress)
        remaining -= part.steps
    model.eval().requires_grad_(False)


def default_steps(table: LatentTable) -> int:
    return min(max(len(table) // 30, BASE_STEPS), 40_000)


@dataclass(frozen=True)
class _Part:
    head: nn.Module
    objective: Objective
    steps: float
    learning_rate: float
    weight_decay: float = 1e-4


def _parts(model: WorldModel, table: LatentTable, steps: int) -> dict[str, _Part]:
    """The parts that are trained. `reach` and the prior grow with the predictor and with the data."""
    latent = model.config.latent
    wide = model.config.predictor.width >= 256
    imagined = imagine(model, table)
    batch = 4096 if model.device.type == "cuda" else 1024
    few = min(steps, BASE_STEPS) / 3
    reach = DistanceHead(latent, *((512, 2) if wide else (256, 0)), unit=20.0).to(model.device)
    prior = ActionPrior(latent, model.config.chunk, *((512, 3) if wide else (192, 2))).to(model.device)
    acted = table.acted
    noise = NoiseObjective(model, acted)
    parts = {
        "reach": _Part(reach, ReachObjective(reach, table, imagined, batch), steps, 1e-3 if wide else 6e-3),
        "prior": _Part(prior, PriorObjective(prior, table, imagined, batch), 1.5 * steps - 3 * few, 2e-3, 0.01),
        "noise": _Part(noise.head, noise, few, 4e-3),
    }
    for name, gap in (("trm", None), ("trm_shuffled", None), ("trm_short", SHORT_HORIZON * model.action_block)):
        head = DistanceHead(latent).to(model.device)
        parts[name] = _Part(head, TRMObjective(head, table, imagined, gap, name == "trm_shuffled"), few, 1e-3)
    if acted.states is not None:
        head = DistanceHead(latent).to(model.device)
        task = TaskObjective(head, acted, imagined if acted is table else imagine(model, acted))
        parts["task"] = _Part(head, task, max(few, steps / 10), 2e-3)
    if model.config.sensors and (sensed := table.having(model.config.sensors)):
        decoder = DecoderObjective(model, sensed, model.config.sensors)
        parts["decoder"] = _Part(decoder.head, decoder, 1.5 * few, 4e-3)
    if painter := PainterObjective.of(model, table):
        parts["painter"] = _Part(painter.head, painter, few, 3e-3)
    return parts
