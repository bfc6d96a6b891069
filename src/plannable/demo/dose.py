"""Dose: the futures of three doses from one state, one of which lies outside the data."""

import math

import numpy as np
import torch

from plannable.demo.study import Setup, Study
from plannable.envs.dose import HIGH_DOSE, LOW_DOSE, SENSORS, TARGET_DOSE, Dose
from plannable.model.world_model import WorldModel
from plannable.report.forecasts import forecast_section
from plannable.runtime.files import StrPath
from plannable.runtime.progress import Progress
from plannable.training.config import TrainConfig

EPISODES, STEPS = 600, 800
CHUNKS = 8
START = np.array([[1.2, 0.15, 0.06]], np.float32)
DOSES = {"low": LOW_DOSE, "target": TARGET_DOSE, "high": HIGH_DOSE}


def setup(device: torch.device, scale: float, demos: StrPath | None) -> Setup:
    return Setup(Dose(), math.ceil(scale * EPISODES), TrainConfig(steps=math.ceil(scale * STEPS)))


def study(model: WorldModel, scale: float, demos: StrPath | None, progress: Progress) -> Study:
    readings = Dose().observe(START, 0, np.random.default_rng(0))[0]
    state, steps = model.encode(readings), CHUNKS * model.action_block
    forecasts = {
        f"{name} dose ({dose})": model.forecast(state, np.full((steps, 1), dose)) for name, dose in DOSES.items()
    }
    summary, results = [], {}
    for (name, forecast), key in zip(forecasts.items(), DOSES, strict=True):
        vouched = forecast.rollout.steps
        low, median, high = (x[Dose.modality][:vouched] for x in (forecast.low, forecast.median, forecast.high))
        results[key] = {
            "stop": forecast.rollout.stop,
            "steps": vouched,
            "low": low.tolist(),
            "median": median.tolist(),
            "high": high.tolist(),
        }
        summary.append(
            f"The {name} leads to {median[-1, 0]:.2f} million cells/mL after {vouched * model.action_block} steps "
            f"(90% band {low[-1, 0]:.2f} to {high[-1, 0]:.2f})."
            if vouched
            else f"The {name} is outside the data, so the model makes no prediction. It may work, or it may not."
        )
    section = forecast_section(forecasts, Dose.modality, SENSORS, readings, model.action_block)
    return Study("What would each dose do?", summary, [section], {"sensors": SENSORS, "doses": results})
