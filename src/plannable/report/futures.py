"""What the model imagines from one held-out moment, under the logged actions and under others."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from plannable.audit.case import Case
from plannable.heads.base import fit_heads
from plannable.heads.decoder import SensorDecoder
from plannable.heads.image_decoder import ImageDecoder
from plannable.report.page import BLUE, GREEN, GREY, ORANGE, Picture, Section, new_plot, picture
from plannable.world.rollouts import Forecast
from plannable.world.what_if import Future, WhatIf, what_if

SHOWN_SENSORS = 6


def what_if_section(case: Case) -> Section | None:
    model, logged = case.model, case.held.latents[case.windows[:, case.known - 1 :]]
    if ImageDecoder not in model.heads:
        model = model.fork(
            fit_heads(model, case.train, case.held, 2400, [ImageDecoder.name], heads=model.heads, seed=case.seed)
        )
    index = int((logged[:, -1] - logged[:, 0]).norm(dim=1).argsort()[len(logged) * 9 // 10])
    plans = _plans(case, index)
    text = "One held-out moment, and the futures that the model imagines from it, a chunk apart."
    if ImageDecoder in model.heads:
        imagined = what_if(model, case.start[index], plans).futures
        buffer = io.BytesIO()
        seen = Future(model.draw(logged[index]), len(logged[index]))
        WhatIf({"what happened, redrawn from its latents": seen, **imagined}).image().save(buffer, "PNG")
        return Section(
            "What if", text, [Picture(buffer.getvalue(), "Steps that the model refuses are crossed out.")], columns=1
        )
    if SensorDecoder in model.heads:
        return Section("What if", f"{text} A line is dotted where it refuses.", _readings(case, index, plans))
    return None


def _plans(case: Case, index: int) -> dict[str, Tensor]:
    codec = case.model.codec
    logged = codec.to_raw(case.chunks[index])
    if codec.space.choices:
        held = {f"always {choice}": torch.full_like(logged, choice) for choice in range(min(3, codec.space.choices))}
        return {"the logged actions": logged, **held}
    if codec.has_targets:
        rest = logged[0].where(codec.step > 0, codec.mean)
        others = {"the opposite": 2 * rest - logged, "holding still": rest.expand_as(logged)}
        return {"the logged actions": logged, **others, "four times as fast": 4 * logged - 3 * rest}
    return {
        "the logged actions": logged,
        "the opposite": (2 * codec.mean - logged).clamp(codec.low, codec.high),
        "the mean action": codec.mean.expand_as(logged),
        "four times as strong": 4 * logged - 3 * codec.mean,
    }


def _readings(case: Case, index: int, plans: dict[str, Tensor]) -> list[Picture]:
    model, state = case.model, case.start[index]
    known = {name: field.names for name, field in model.schema.fields.items()}
    widths = model.config.sensors.items()
    names = [x for name, width in widths for x in known.get(name) or (f"{name}[{i}]" for i in range(width))]
    names = names[:SHOWN_SENSORS]
    plots = [new_plot(3.4, 2.6) for _ in names]
    for (name, actions), colour in zip(plans.items(), (BLUE, ORANGE, GREY, GREEN), strict=False):
        rollout = model.rollout(state, actions, illustrative=True)
        assert rollout.illustrative is not None
        readings = model.heads[SensorDecoder](state.path(rollout.illustrative)).cpu().numpy()
        for axes, values in zip(plots, readings.T, strict=False):
            axes.plot(values, ":", color=colour)
            axes.plot(np.arange(rollout.steps + 1), values[: rollout.steps + 1], color=colour, label=name)
            axes.set(xlabel="chunks ahead")
    plots[0].legend(frameon=False, fontsize=8)
    return [picture(axes, name) for axes, name in zip(plots, names, strict=True)]


def forecast_section(
    forecasts: Mapping[str, Forecast], modality: str, sensors: Sequence[str], start: np.ndarray, block: int
) -> Section:
    pictures = []
    for index, sensor in enumerate(sensors):
        axes = new_plot(4.4, 3.6)
        for (name, forecast), colour in zip(forecasts.items(), (BLUE, ORANGE, GREY), strict=True):
            edges = (forecast.low, forecast.median, forecast.high)
            low, median, high = (np.append(start[index], x[modality][:, index].cpu().numpy()) for x in edges)
            time, predicted = block * np.arange(len(median)), forecast.rollout.steps
            axes.fill_between(time, low, high, color=colour, alpha=0.2, linewidth=0)
            if predicted:
                axes.plot(time, median, color=colour, label=name)
            if forecast.rollout.stop == "uncertain":
                label = f"{name}: outside the data"
                axes.plot(time[predicted], median[predicted], "X", color=colour, markersize=10, label=label)
        axes.set(xlabel="step", ylabel=sensor)
        axes.legend(frameon=False, fontsize=9, loc="lower left", bbox_to_anchor=(0, 1))
        pictures.append(picture(axes, sensor))
    rows = [["Actions", "Chunks predicted", "Epistemic uncertainty over its ceiling"]]
    for name, rollout in ((name, forecast.rollout) for name, forecast in forecasts.items()):
        score = rollout.epistemic[-1] / rollout.ceiling
        rows.append([name, f"{rollout.steps} of {len(rollout.epistemic)}", f"{score:,.2f}"])
    text = "Lines are medians, and bands hold 90% of outcomes. A cross marks where the model stops predicting."
    return Section("Futures", text, pictures, rows, columns=2)
