"""Fit a model's heads to frozen latents, after checking that the data is that model's."""

import math
from pathlib import Path

import torch

from plannable.data.corpus import Corpus, Data
from plannable.data.schema import Schema
from plannable.evaluation.offline import FEWEST_STARTS, compare, obstacle
from plannable.heads.base import fit_heads, spelt_out
from plannable.model.table import LatentTable, affordable, encoding_work
from plannable.planning.strategies import make_strategy
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath, exclusive
from plannable.runtime.progress import Clock, Progress, silent
from plannable.training.config import FitConfig
from plannable.training.monitor import final_check
from plannable.world import checkpoint
from plannable.world.matching import matched
from plannable.world.world_model import WorldModel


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
    changeable = ("heads", "optimiser", "fitting", "planning", "safety", "updating")
    model.recipe = spelt_out(model.recipe.with_settings(config.settings, changeable))
    with exclusive(Path(path)), torch.random.fork_rng([]):
        if "imported_from" in model.record:  # all that it knows of its actions came from an earlier fit
            model.action_codec, model.schema = None, Schema()
        corpus = matched(model, data)
        model.adopt_actions(corpus)
        model.schema = corpus.schema.joined(model.schema)
        torch.manual_seed(config.seed)
        tables = encode_tables(model, *split_unseen(model, corpus), config, clock, progress)
        fit_model(model, *tables, config, clock, progress)
        judge(model, corpus, progress)
        checkpoint.save_fitted(model, Path(path))
    return model


def encode_tables(
    model: WorldModel, train: Corpus, held: Corpus, config: FitConfig, clock: Clock, progress: Progress
) -> tuple[LatentTable, LatentTable]:
    """With no time limit, how much is encoded depends on the work alone, so that a run can be repeated."""
    seconds, size = clock.share(0.3), model.recipe.fitting
    frames = size.encoding_work * (300 if model.device.type == "cuda" else 1) / encoding_work(model, train)
    return (
        LatentTable.encode(model, train.at_most(min(config.frames, int(0.8 * frames))), 0.8 * seconds, progress),
        LatentTable.encode(model, held.at_most(min(size.held_out_frames, int(0.2 * frames))), 0.2 * seconds),
    )


def fit_model(
    model: WorldModel, train: LatentTable, held: LatentTable, config: FitConfig, clock: Clock, progress: Progress
) -> None:
    """Measure the networks, then give the model its heads."""
    model.eval().requires_grad_(False)
    errors, before = final_check(model, train.acted, held), model.record.get("held_out", {}).get("error", math.inf)
    require(
        errors["error"] <= max(2 * before, before + model.recipe.fitting.worse) or before == math.inf,
        f'On this data the model\'s error is {errors["error"]:.3g} of "nothing changes", against {before:.3g} on its '
        "own, so the data shows another world, camera or kind of action. The model is unchanged. Train a new one on "
        "this data.",
    )
    steps = model.record["fit_steps"] = config.steps or default_steps(model, train)
    model.heads = fit_heads(model, train, held, steps, seed=config.seed, clock=clock, progress=progress)
    model.record["held_out"] = errors | {name: x for head in model.heads for name, x in head.figures.items()}
    model.record.pop("planning", None)  # which format version 2 chose for its own heads
    if train.corpus.is_active.any():
        make_strategy(None, model)  # A default that the recipe names has to exist.


def judge(model: WorldModel, corpus: Corpus, progress: Progress) -> None:
    """Record how its agent compares with the log, in the episodes that it was not trained on."""
    model.record.pop("offline", None)
    unseen, size = corpus.seen_in(model.record)[1], model.recipe.fitting
    starts = min(size.judged_starts, model.record["fit_steps"] // size.steps_per_start)
    if starts >= FEWEST_STARTS and not obstacle(model, unseen):
        starts = max(FEWEST_STARTS, affordable(model, starts))
        model.record["offline"] = compare(model, unseen, starts, controls=False, progress=progress).summary


def default_steps(model: WorldModel, table: LatentTable) -> int:
    size = model.recipe.fitting
    return min(max(len(table) // size.frames_per_step, size.base_steps), size.most_steps)


def split_unseen(model: WorldModel, corpus: Corpus) -> tuple[Corpus, Corpus]:
    """Hold out only episodes that the weights never saw, and no more of them than usual. The rest are fitted on."""
    seen, unseen = corpus.acted().seen_in(model.record)
    span = model.action_block * model.config.predictor.history
    if not len(seen):
        return corpus.split(model.recipe.training.held_out, span)
    require(
        (unseen.lengths > span).any(),
        "The model was trained on every one of these episodes, and this needs others. "
        "Add the episodes that training held out, or new ones.",
    )
    held = unseen.where(unseen.lengths > span).at_most(int(model.recipe.training.held_out * corpus.lengths.sum()))
    rest = corpus.partition(held.keys)[1]
    shortened = seen.partition(held.keys)[0]  # a single long episode, whose end was held out
    return rest.plus(shortened), held
