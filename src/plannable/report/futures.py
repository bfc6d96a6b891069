"""What the model imagines from one held-out moment, under the logged actions and under others."""

import io

import numpy as np
import torch
from torch import Tensor

from plannable.audit.case import Case
from plannable.model.what_if import Future, WhatIf, what_if
from plannable.report.page import BLUE, GREEN, GREY, ORANGE, Picture, Section, new_plot, picture
from plannable.runtime.progress import silent
from plannable.training.budget import Budget
from plannable.training.loop import Trainer
from plannable.training.painting import PainterObjective

SHOWN_SENSORS = 6


def what_if_section(case: Case) -> Section | None:
    model, logged = case.model, case.held.latents[case.windows[:, case.known - 1 :]]
    if "painter" not in model.fitted and (objective := PainterObjective.of(model, case.train)):
        Trainer(objective, 3e-3, 0.0, case.seed).finish(Budget(800), "paint", silent)
        model.fitted["painter"] = objective.head
    index = int((logged[:, -1] - logged[:, 0]).norm(dim=1).argsort()[len(logged) * 9 // 10])
    plans = _plans(case, index)
    text = "One held-out moment, and the futures that the model imagines from it, a chunk apart."
    if "painter" in model.fitted:
        imagined = what_if(model, case.start[index], plans).futures
        buffer = io.BytesIO()
        seen = Future(model.draw(logged[index]), len(logged[index]))
        WhatIf({"what happened, redrawn from its latents": seen, **imagined}).image().save(buffer, "PNG")
        return Section(
            "What if", text, [Picture(buffer.getvalue(), "Steps that the model refuses are crossed out.")], columns=1
        )
    if "decoder" in model.fitted:
        return Section("What if", f"{text} A line is dotted where it refuses.", _readings(case, index, plans))
    return None


def _plans(case: Case, index: int) -> dict[str, Tensor]:
    codec = case.model.codec
    logged = codec.to_raw(case.chunks[index])
    if codec.space.choices:
        held = {f"always {choice}": torch.full_like(logged, choice) for choice in range(min(3, codec.space.choices))}
        return {"the logged actions": logged, **held}
    return {
        "the logged actions": logged,
        "the opposite": (2 * codec.mean - logged).clamp(codec.low, codec.high),
        "the mean action": codec.mean.expand_as(logged),
        "four times as strong": 4 * logged - 3 * codec.mean,
    }


def _readings(case: Case, index: int, plans: dict[str, Tensor]) -> list[Picture]:
    model, state = case.model, case.start[index]
    names = [f"{name}[{i}]" for name, width in model.config.sensors.items() for i in range(width)][:SHOWN_SENSORS]
    plots = [new_plot(3.4, 2.6) for _ in names]
    for (name, actions), colour in zip(plans.items(), (BLUE, ORANGE, GREY, GREEN), strict=False):
        rollout = model.rollout(state, actions, illustrative=True)
        assert rollout.illustrative is not None
        readings = model.part("decoder")(torch.cat([state.latent[None], rollout.illustrative])).cpu().numpy()
        for axes, values in zip(plots, readings.T, strict=False):
            axes.plot(values, ":", color=colour)
            axes.plot(np.arange(rollout.steps + 1), values[: rollout.steps + 1], color=colour, label=name)
            axes.set(xlabel="chunks ahead")
    plots[0].legend(frameon=False, fontsize=8)
    return [picture(axes, name) for axes, name in zip(plots, names, strict=True)]
