"""What someone with a robot wants to see first: the agent's commands against the logged ones, joint by joint."""

import numpy as np

from plannable.evaluation.offline import Comparison
from plannable.evaluation.verdict import AGENT, HOLD, LINE, LOG, table
from plannable.report.page import BLUE, GREY, ORANGE, Picture, Section, new_plot, picture

SHOWN_VALUES, SHOWN_STARTS = 6, 4


def arm_sections(comparison: Comparison) -> list[Section]:
    summary, paths = comparison.summary, comparison.paths
    rows = summary["rows"]
    text = (
        "The agent takes over at a logged moment, with a later frame as its goal. The error is that of its first "
        f"{comparison.block} commands. Fidelity compares whole paths, whatever their pace: 100% is the log's own, and "
        "0% is holding still. A jump is a share of the largest logged change in a step. Intervals hold 95%."
    )
    errors = zip(*(rows[name]["error_by_value"] for name in (AGENT, HOLD, LINE)), strict=True)
    joints = [["Joint", "Agent", "Holding still", "Straight line", "Beats holding still"]]
    joints += [
        [name, *(f"{x:.2g}" for x in own), "yes" if own[0] < own[1] else "no" if own[1] else "never moves"]
        for name, own in zip(comparison.names, errors, strict=True)
    ]
    moved = (np.ptp(paths[LOG], axis=1) / comparison.scale).mean(0)
    starts = np.unique(np.linspace(0, len(comparison.steps) - 1, SHOWN_STARTS).astype(int))
    pictures: list[Picture] = []
    for value in sorted(np.argsort(-moved)[:SHOWN_VALUES]):
        axes = new_plot(3.6, 2.4)
        for place, start in enumerate(starts):
            time = np.arange(paths[LOG].shape[1]) + place * 1.1 * paths[LOG].shape[1]
            for name, colour, style in ((LOG, ORANGE, "-"), (AGENT, BLUE, "-"), (HOLD, GREY, ":")):
                axes.plot(time, paths[name][start, :, value], style, color=colour, label=None if place else name)
        axes.set(xticks=[], xlabel=f"{len(starts)} starts, {summary['ahead']} steps each")
        if not pictures:
            axes.legend(frameon=False, fontsize=8, ncols=3, loc="lower left", bbox_to_anchor=(0, 1))
        pictures.append(picture(axes, comparison.names[value]))
    moments = "; ".join(f"episode {comparison.episodes[i]}, step {comparison.steps[i]}" for i in starts)
    return [
        Section("The agent against the log", text, table=table(summary), leads=True),
        Section("Planned and logged commands", f"The joints that move most, from {moments}.", pictures, leads=True),
        Section("Each joint", "The root mean square error over the first chunk, in the joint's own unit.", (), joints),
    ]
