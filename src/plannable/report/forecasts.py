"""Futures of several action sequences from one state, in the sensors' own units."""

from collections.abc import Mapping, Sequence

import numpy as np

from plannable.model.decoder import Forecast
from plannable.report.page import BLUE, GREY, ORANGE, Section, new_plot, picture


def forecast_section(
    forecasts: Mapping[str, Forecast], modality: str, sensors: Sequence[str], start: np.ndarray, block: int
) -> Section:
    pictures = []
    for index, sensor in enumerate(sensors):
        axes = new_plot(4.4, 3.6)
        for (name, forecast), colour in zip(forecasts.items(), (BLUE, ORANGE, GREY), strict=True):
            edges = (forecast.low, forecast.median, forecast.high)
            low, median, high = (np.append(start[index], x[modality][:, index].cpu().numpy()) for x in edges)
            time, vouched = block * np.arange(len(median)), forecast.rollout.steps
            axes.fill_between(time, low, high, color=colour, alpha=0.2, linewidth=0)
            if vouched:
                axes.plot(time, median, color=colour, label=name)
            if forecast.rollout.stop == "uncertain":
                axes.plot(
                    time[vouched], median[vouched], "X", color=colour, markersize=10, label=f"{name}: outside the data"
                )
        axes.set(xlabel="step", ylabel=sensor)
        axes.legend(frameon=False, fontsize=9, loc="lower left", bbox_to_anchor=(0, 1))
        pictures.append(picture(axes, sensor))
    rows = [
        [
            name,
            f"{f.rollout.steps} of {len(f.rollout.epistemic)}",
            f"{f.rollout.epistemic[-1] / f.rollout.ceiling:,.2f}",
        ]
        for name, f in forecasts.items()
    ]
    text = "Lines are medians, and bands hold 90% of outcomes. A cross marks where the model stops predicting."
    return Section(
        "Futures",
        text,
        pictures,
        [["Actions", "Chunks predicted", "Epistemic uncertainty over its ceiling"], *rows],
        columns=2,
    )
