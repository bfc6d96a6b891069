"""TwoRoom: one model and one planner, and how much the cost decides."""

import math

from plannable.demo.study import Study
from plannable.evaluation.evaluate import evaluate
from plannable.model.world_model import WorldModel
from plannable.report import tworoom
from plannable.report.success import success_section
from plannable.runtime.progress import Progress

EPISODES, STEPS = 1000, 1500
COSTS = ("reach", "hybrid", "trm", "latent")


def study(model: WorldModel, scale: float, progress: Progress) -> Study:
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
