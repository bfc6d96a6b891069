"""Success by cost, beside the baselines."""

from collections.abc import Mapping

import numpy as np

from plannable.evaluation.evaluate import Result
from plannable.evaluation.statistics import Estimate, rate
from plannable.report.page import BLUE, GREY, Picture, Section, new_plot, picture

DEFAULT = "default agent"


def success_section(results: Mapping[str, Mapping[str, Result]]) -> Section:
    """`results` is by suite, and then by row. Rows other than DEFAULT are costs under plain CEM."""
    suites = {}
    for suite, rows in results.items():
        first = next(iter(rows.values()))
        baselines = {name.replace("_", " "): rate(outcome.success) for name, outcome in first.baselines.items()}
        suites[suite] = {name: result.success for name, result in rows.items()} | baselines
    return Section(
        "Success",
        f"Every row faces the same {len(first.suite)} goals a suite, and agents see images only. A row that is named "
        "after a cost uses plain CEM. Intervals are 95% Wilson intervals.",
        [_bars(name, rates, len(baselines)) for name, rates in suites.items()],
        [["", *suites], *([name, *(str(rates[name]) for rates in suites.values())] for name in suites[suite])],
    )


def _bars(suite: str, rates: dict[str, Estimate], baselines: int) -> Picture:
    value, low, high = 100 * np.array([[r.value, r.low, r.high] for r in rates.values()]).T
    axes = new_plot(4.4, 2.4)
    colours = [BLUE] * (len(rates) - baselines) + [GREY] * baselines
    axes.barh(list(rates), value, xerr=[value - low, high - value], color=colours, capsize=3)
    axes.set(xlim=(0, 101), xlabel="goals reached (%)")
    axes.invert_yaxis()
    return picture(axes, f"The suite “{suite}”")
