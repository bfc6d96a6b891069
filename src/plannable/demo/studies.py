"""What the demo of each built-in environment trains, and what it then finds out."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from plannable.data.importing import logged_motion
from plannable.envs.dose import HIGH_DOSE, LOW_DOSE, SENSORS, TARGET_DOSE, Dose
from plannable.envs.pusht.env import PushT
from plannable.envs.pusht.play import Demonstrations
from plannable.envs.simulator import Simulator
from plannable.envs.tworoom import TwoRoom
from plannable.evaluation.evaluate import evaluate
from plannable.report import tworoom
from plannable.report.figures import DEFAULT, attempts_section, success_section
from plannable.report.futures import forecast_section
from plannable.report.page import Section
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath
from plannable.runtime.progress import Progress
from plannable.training.config import TrainConfig
from plannable.world.world_model import WorldModel


@dataclass(frozen=True)
class Setup:
    simulator: Simulator
    episodes: int
    training: TrainConfig


@dataclass(frozen=True)
class Study:
    title: str
    summary: list[str]
    sections: list[Section]
    results: dict[str, Any]  # as JSON


TWOROOM_EPISODES, TWOROOM_STEPS = 1000, 1000
COSTS = ("reach", "hybrid", "trm", "latent")


def _tworoom_setup(device: torch.device, scale: float, demos: StrPath | None) -> Setup:
    return Setup(TwoRoom(), math.ceil(scale * TWOROOM_EPISODES), TrainConfig(steps=math.ceil(scale * TWOROOM_STEPS)))


def _tworoom_study(model: WorldModel, scale: float, demos: StrPath | None, progress: Progress) -> Study:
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


SUITES, GOALS = ("go25", "go50", "go75"), 200
REPLAYED, RESERVED = 0.725, 0.82  # demonstrations are replayed up to the first share, and goals come after the second


@dataclass(frozen=True)
class Size:
    episodes: int
    minutes: float
    width: int
    batch: int


GPU, LAPTOP = Size(10_000, 4.0, 512, 256), Size(6_000, 18.0, 256, 128)


def _pusht_setup(device: torch.device, scale: float, demos: StrPath | None) -> Setup:
    size, replays = GPU if device.type == "cuda" else LAPTOP, None
    if demos is not None:
        logged = logged_motion(demos)
        require(len(logged) >= 6, f"{demos} has {len(logged)} episodes, too few to hold some out for goals.")
        replays = Demonstrations.of(logged[: int(REPLAYED * len(logged))])
    training = TrainConfig(minutes=scale * size.minutes, width=size.width, batch=size.batch)
    return Setup(PushT(replays), math.ceil(scale * size.episodes), training)


def goal_episodes(demos: StrPath) -> range:
    count = len(logged_motion(demos))
    return range(int(RESERVED * count), count)


def _pusht_study(model: WorldModel, scale: float, demos: StrPath | None, progress: Progress) -> Study:
    episodes = goal_episodes(demos) if demos else None
    goals = min(GOALS, math.ceil(GOALS * scale))
    results = [
        evaluate(model, "pusht", s, goals=goals, data=demos, episodes=episodes, progress=progress) for s in SUITES
    ]
    source = f"demonstrations {episodes[0]} to {episodes[-1]}" if episodes else "fresh scripted play"
    return Study(
        "Reaching distant goal images in PushT",
        [
            f"Goals come from {source}, which training never saw.",
            *(f"{r.suite.name}: {r.success} of {goals} goals." for r in results),
        ],
        [attempts_section(results[-1]), success_section({r.suite.name: {DEFAULT: r} for r in results})],
        {"results": [result.to_json() for result in results]},
    )


DOSE_EPISODES, DOSE_STEPS = 600, 800
CHUNKS = 8
START = np.array([[1.2, 0.15, 0.06]], np.float32)
DOSES = {"low": LOW_DOSE, "target": TARGET_DOSE, "high": HIGH_DOSE}


def _dose_setup(device: torch.device, scale: float, demos: StrPath | None) -> Setup:
    return Setup(Dose(), math.ceil(scale * DOSE_EPISODES), TrainConfig(steps=math.ceil(scale * DOSE_STEPS)))


def _dose_study(model: WorldModel, scale: float, demos: StrPath | None, progress: Progress) -> Study:
    readings = Dose().observe(START, 0, np.random.default_rng(0))[0]
    state, steps = model.encode(readings), CHUNKS * model.action_block
    forecasts = {
        f"{name} dose ({dose})": model.forecast(state, np.full((steps, 1), dose)) for name, dose in DOSES.items()
    }
    summary, results = [], {}
    for (name, forecast), key in zip(forecasts.items(), DOSES, strict=True):
        predicted = forecast.rollout.steps
        low, median, high = (x[Dose.modality][:predicted] for x in (forecast.low, forecast.median, forecast.high))
        results[key] = {
            "stop": forecast.rollout.stop,
            "steps": predicted,
            "low": low.tolist(),
            "median": median.tolist(),
            "high": high.tolist(),
        }
        summary.append(
            f"The {name} leads to {median[-1, 0]:.2f} million cells/mL after {predicted * model.action_block} steps "
            f"(90% band {low[-1, 0]:.2f} to {high[-1, 0]:.2f})."
            if predicted
            else f"The {name} is outside the data, so the model makes no prediction. It may work, or it may not."
        )
    section = forecast_section(forecasts, Dose.modality, SENSORS, readings, model.action_block)
    return Study("What would each dose do?", summary, [section], {"sensors": SENSORS, "doses": results})


DEMOS = {
    "tworoom": (_tworoom_setup, _tworoom_study),
    "pusht": (_pusht_setup, _pusht_study),
    "dose": (_dose_setup, _dose_study),
}
