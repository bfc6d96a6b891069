"""Success by cost, beside the baselines."""

from collections.abc import Sequence

import numpy as np

from plannable.evaluation.evaluate import Result
from plannable.evaluation.statistics import Estimate, rate
from plannable.report.page import BLUE, GREY, Picture, Section, new_plot, picture


def success_section(results: Sequence[Result]) -> Section:
    suites: dict[str, dict[str, Estimate]] = {}
    for result in results:
        suites.setdefault(result.suite.name, {})[result.cost] = result.success
    for result in results:
        suites[result.suite.name] |= {n.replace("_", " "): rate(o.success) for n, o in result.baselines.items()}
    first = results[0]
    rows = [[name, *(str(rates[name]) for rates in suites.values())] for name in suites[first.suite.name]]
    return Section(
        "Success by cost",
        f"Every row faces the same {len(first.suite)} goals a suite, with the same number of steps. "
        "The agent sees images only. Intervals are 95% Wilson intervals.",
        [_bars(name, rates, len(first.baselines)) for name, rates in suites.items()],
        [["Cost", *suites], *rows],
    )


def _bars(suite: str, rates: dict[str, Estimate], baselines: int) -> Picture:
    value, low, high = 100 * np.array([[r.value, r.low, r.high] for r in rates.values()]).T
    axes, colours = new_plot(4.4, 2.4), [BLUE] * (len(rates) - baselines) + [GREY] * baselines
    axes.barh(list(rates), value, xerr=[value - low, high - value], color=colours, capsize=3)
    axes.set(xlim=(0, 101), xlabel="goals reached (%)")
    axes.invert_yaxis()
    return picture(axes, f"The suite “{suite}”")
