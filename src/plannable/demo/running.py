"""The whole job for each built-in environment: collect, train, study the model, and write the report."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from plannable.audit.running import run_audit
from plannable.data.importing import logged_motion
from plannable.envs.collection import collect
from plannable.envs.cube import Cube
from plannable.envs.dose import HIGH_DOSE, LOW_DOSE, SENSORS, TARGET_DOSE, Dose
from plannable.envs.pusht.env import Demonstrations, PushT
from plannable.envs.simulator import Simulator
from plannable.envs.tworoom import TwoRoom
from plannable.evaluation.evaluate import Result, evaluate
from plannable.report import figures
from plannable.report.audit import audit_sections, headline
from plannable.report.futures import forecast_section
from plannable.report.page import Section, write_report
from plannable.runtime.devices import pick_device
from plannable.runtime.errors import require, require_positive
from plannable.runtime.files import DATASET, MODEL, StrPath, check_free, check_no_file, write_json
from plannable.runtime.progress import Progress, silent
from plannable.training.config import TrainConfig
from plannable.training.train import train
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
        results[suite] = {figures.DEFAULT: run(), **{cost: run(cost=cost, planner="cem") for cost in COSTS}}
    default, plain = results["detour"][figures.DEFAULT], results["detour"]["latent"]
    summary = [f"The default agent reaches {default.success} of {goals} goals behind the wall."]
    summary.append(f"With CEM on plain latent distance, the same model reaches {plain.success}.")
    room = figures.room_section(model, COSTS, default.suite.goals[figures.telling_goal(plain, default)])
    sections = [figures.race_section(plain, default), figures.success_section(results), room]
    found = [result.to_json() for rows in results.values() for result in rows.values()]
    return Study("Reaching goal images in TwoRoom", summary, sections, {"results": found})


SUITES, GOALS = ("go25", "go50", "go75"), 200
REPLAYED, RESERVED = 0.725, 0.82  # demonstrations are replayed up to the first share, and goals come after the second


@dataclass(frozen=True)
class Size:
    episodes: int
    minutes: float
    width: int | None = None
    batch: int | None = None

    def training(self, scale: float = 1.0) -> TrainConfig:
        return TrainConfig(minutes=scale * self.minutes, width=self.width, batch=self.batch)


GPU, LAPTOP = Size(10_000, 4.0, 512, 256), Size(6_000, 18.0)


def _pusht_setup(device: torch.device, scale: float, demos: StrPath | None) -> Setup:
    size, replays = GPU if device.type == "cuda" else LAPTOP, None
    if demos is not None:
        logged = logged_motion(demos)
        require(len(logged) >= 6, f"{demos} has {len(logged)} episodes, too few to hold some out for goals.")
        replays = Demonstrations.of(logged[: int(REPLAYED * len(logged))])
    return Setup(PushT(replays), math.ceil(scale * size.episodes), size.training(scale))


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
    return _goals_study("Reaching distant goal images in PushT", source, results, "The green T is scenery.")


def _goals_study(title: str, source: str, results: list[Result], remark: str = "") -> Study:
    summary = [f"Goals come from {source}, which training never saw."]
    summary += [f"{r.suite.name}: {r.success} of {len(r.suite)} goals." for r in results]
    sections = [
        figures.attempts_section(results[-1], remark),
        figures.success_section({r.suite.name: {figures.DEFAULT: r} for r in results}),
    ]
    return Study(title, summary, sections, {"results": [r.to_json() for r in results]})


CUBE_EPISODES, CUBE_GOALS = 1000, 100


def _cube_setup(device: torch.device, scale: float, demos: StrPath | None) -> Setup:
    minutes = 4 if device.type == "cuda" else 20
    return Setup(Cube(), math.ceil(scale * CUBE_EPISODES), TrainConfig(minutes=scale * minutes))


def _cube_study(model: WorldModel, scale: float, demos: StrPath | None, progress: Progress) -> Study:
    goals = min(CUBE_GOALS, math.ceil(CUBE_GOALS * scale))
    results = [evaluate(model, "cube", suite, goals=goals, progress=progress) for suite in SUITES[:2]]
    return _goals_study("Moving a cube to where a picture shows it", "fresh scripted play", results)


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
        bands = {"low": low.tolist(), "median": median.tolist(), "high": high.tolist()}
        results[key] = {"stop": forecast.rollout.stop, "steps": predicted, **bands}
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
    "cube": (_cube_setup, _cube_study),
    "dose": (_dose_setup, _dose_study),
}


def run_demo(
    env: str,
    out: StrPath,
    scale: float = 1.0,
    seed: int = 0,
    *,
    demos: StrPath | None = None,
    minutes: float | None = None,
    overwrite: bool = False,
    device: str = "auto",
    progress: Progress = silent,
) -> dict[str, Any]:
    (make_setup, make_study), out = DEMOS[env], Path(out)
    report, results = out / "report.html", out / "results.json"
    require_positive(scale=scale)
    require(demos is None or env == "pusht", "Only the pusht demo takes --demos.")
    setup = make_setup(pick_device(device), scale, demos)
    config = replace(setup.training, seed=seed)
    if minutes is not None:
        config = replace(config, steps=None, minutes=minutes)
    config.check()
    check_free(out / "model", MODEL, overwrite, [demos])
    check_free(out / "data", DATASET, overwrite, [demos])
    for path in (report, results):
        check_no_file(path, overwrite, [demos])
    episodes = max(10, setup.episodes)
    data = collect(setup.simulator, out / "data", episodes, seed=seed, overwrite=overwrite, progress=progress)
    model = train(data, out / "model", config, overwrite=overwrite, device=device, progress=progress)
    study = make_study(model, scale, demos, progress)
    audit = run_audit(model, data, env=env, seed=seed, progress=progress)
    summary = [*study.summary, f"The audit: {headline(audit)[0]}"]
    found = {**study.results, **audit.to_json()}
    write_json(results, found)
    sections = [*study.sections, figures.training_section(model), *audit_sections(audit)]
    write_report(report, study.title, summary, sections, audit.findings)
    return {"report": str(report), "summary": summary, "held_out": model.record["held_out"], **found}
