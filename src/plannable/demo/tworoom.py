"""TwoRoom: one model, and how much the cost decides."""

import math
from functools import partial

import torch

from plannable.demo.study import Setup, Study
from plannable.envs.tworoom import TwoRoom
from plannable.evaluation.evaluate import evaluate
from plannable.model.world_model import WorldModel
from plannable.report import tworoom
from plannable.report.success import DEFAULT, success_section
from plannable.runtime.files import StrPath
from plannable.runtime.progress import Progress
from plannable.training.config import TrainConfig

EPISODES, STEPS = 1000, 1000
COSTS = ("reach", "hybrid", "trm", "latent")


def setup(device: torch.device, scale: float, demos: StrPath | None) -> Setup:
    return Setup(TwoRoom(), math.ceil(scale * EPISODES), TrainConfig(steps=math.ceil(scale * STEPS)))


def study(model: WorldModel, scale: float, demos: StrPath | None, progress: Progress) -> Study:
    goals, results = min(100, math.ceil(100 * scale)), {}
    for suite in ("detour", "hard"):
        run = partial(evaluate, model, "tworoom", suite, goals=goals, progress=progress)
        results[suite] = {DEFAULT: run(), **{cost: run(cost=cost, planner="cem") for cost in COSTS}}
    default, plain = results["detour"][DEFAULT], results["detour"]["latent"]
    return Study(
        "Reaching goal images in TwoRoom",
        [
            f"The default agent reaches {default.success} of {goals} goals behind the wall.",
            f"With CEM on plain latent distance, the same model reaches {plain.success}.",
        ],
        [
            tworoom.race_section(plain, default),
            success_section(results),
            tworoom.landscape_section(model, COSTS, default.suite.goals[tworoom.telling_goal(plain, default)]),
        ],
        {"results": [result.to_json() for rows in results.values() for result in rows.values()]},
    )
