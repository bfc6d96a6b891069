"""Sections on how training went, and on how often and how an agent reaches its goals."""

from collections.abc import Mapping

import numpy as np

from plannable.envs.pusht.drawing import draw
from plannable.evaluation.evaluate import Result
from plannable.evaluation.statistics import Estimate, rate
from plannable.report.page import BLUE, GREY, Picture, Section, new_plot, picture
from plannable.world.world_model import WorldModel


def training_section(model: WorldModel) -> Section:
    curve, final = model.record["curve"], model.record["held_out"]
    steps = [point["step"] for point in curve]
    errors, straightness = new_plot(), new_plot()
    errors.semilogy(steps, [point["shuffled_error"] for point in curve], color=GREY, label="shuffled actions")
    errors.semilogy(steps, [point["error"] for point in curve], color=BLUE, label="true actions")
    errors.set(xlabel="training step", ylabel="error over “nothing changes”")
    errors.legend(frameon=False)
    straightness.plot(steps, [point["straightness"] for point in curve], color=BLUE)
    straightness.set(xlabel="training step", ylabel="cosine of successive velocities")
    return Section(
        "Training",
        f"On {final['episodes']} held-out episodes, the finished model's error after {final['chunks']} chunks is "
        f"{final['error']:.3f} of that of “nothing changes”, and {final['shuffled_error']:.2f} with shuffled actions.",
        [picture(errors, "Held-out prediction error"), picture(straightness, "Straightness of latent paths")],
    )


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


ATTEMPTS, FRAMES, SIZE = 3, 6, 160


def attempts_section(result: Result) -> Section:
    pictures, outcome = [], result.outcome
    for index in range(min(ATTEMPTS, len(result.suite))):
        steps = np.linspace(0, outcome.steps[index], FRAMES).astype(int)
        states = np.concatenate([outcome.paths[index, steps], result.suite.goals[index, None]])
        axes = new_plot(9, 1.6)
        axes.imshow(np.concatenate(list(draw(states, SIZE)), 1))
        axes.set_xticks(SIZE * (np.arange(FRAMES + 1) + 0.5), [*(f"step {step}" for step in steps), "the goal"])
        axes.set_yticks([])
        pictures.append(picture(axes, "Reached" if outcome.success[index] else "Not reached"))
    text = f"The first goals of {result.suite.name}. The green T is scenery: the goal is the image on the right."
    return Section("Attempts", text, pictures, columns=1)
