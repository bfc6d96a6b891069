"""TwoRoom: one model and one planner, and how much the cost decides."""

import math

import torch

from plannable.demo.study import Setup, Study
from plannable.envs.tworoom import TwoRoom
from plannable.evaluation.evaluate import evaluate
from plannable.model.world_model import WorldModel
from plannable.report import tworoom
from plannable.report.success import success_section
from plannable.runtime.files import StrPath
from plannable.runtime.progress import Progress
from plannable.training.config import TrainConfig

EPISODES, STEPS = 1000, 800
COSTS = ("reach", "hybrid", "trm", "latent")


def setup(device: torch.device, scale: float, demos: StrPath | None) -> Setup:
    return Setup(TwoRoom(), math.ceil(scale * EPISODES), TrainConfig(steps=math.ceil(scale * STEPS)))


def study(model: WorldModel, scale: float, demos: StrPath | None, progress: Progress) -> Study:
    goals = min(100, math.ceil(100 * scale))
    detour = {cost: evaluate(model, "tworoom", "detour", cost=cost, goals=goals, progress=progress) for cost in COSTS}
    hard = [evaluate(model, "tworoom", "hard", cost=cost, goals=goals, progress=progress) for cost in COSTS]
    results = [*detour.values(), *hard]
    default, plain = detour["reach"], detour["latent"]
    return Study(
        "Reaching goal images in TwoRoom",
        [
            f"The default agent reaches {default.success} of {goals} goals behind the wall.",
            f"With plain latent distance as its cost, the same model and planner reach {plain.success}.",
        ],
        [
            tworoom.race_section(plain, default),
            success_section(results),
            tworoom.landscape_section(model, COSTS, default.suite.goals[tworoom.telling_goal(plain, default)]),
        ],
        {"results": [result.to_json() for result in results]},
    )
