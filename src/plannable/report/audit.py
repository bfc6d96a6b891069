"""An audit as a page: the verdicts first, then the evidence for them."""

from pathlib import Path

import numpy as np
import torch

from plannable.audit.running import Audit
from plannable.evaluation.verdict import VERDICTS
from plannable.report import futures, latents
from plannable.report.arm import arm_sections
from plannable.report.page import BLUE, GREY, ORANGE, Picture, Section, new_plot, picture, write_report
from plannable.runtime.files import StrPath, check_no_file

NAMED_EPISODES = 40


def write_audit(audit: Audit, out: StrPath, *, overwrite: bool = False) -> None:
    check_no_file(Path(out), overwrite)
    write_report(Path(out), "Audit of a world model", _lead(audit), audit_sections(audit), audit.findings)


def headline(audit: Audit) -> list[str]:
    if audit.leading is None:
        return ["No check fails or warns."]
    count = f"{len(audit.failed)} of {len(audit.findings)} checks fail" if audit.failed else "No check fails"
    return [f"{count}. Start with “{audit.leading.check}”: {audit.leading.cause}."]


def _lead(audit: Audit) -> list[str]:
    case, verdict = audit.case, audit["offline"].figures.get("verdict")
    numbers = np.unique(audit["offline"].figures.get("episodes", case.held.numbers)).tolist()
    listed = ", ".join(map(str, numbers[:NAMED_EPISODES])) + ", …" * (len(numbers) > NAMED_EPISODES)
    return [
        *([VERDICTS[verdict]] if verdict else []),
        *headline(audit),
        f"Model: {audit.path or 'given in memory'}. Data: {', '.join(map(str, case.corpus.paths))}. "
        f"Held-out episodes, counted from 0: {listed}.",
    ]


@torch.no_grad()
def audit_sections(audit: Audit) -> list[Section]:
    comparison = audit["offline"].plots.get("comparison")
    sections = [
        *(arm_sections(comparison) if comparison else ()),
        futures.what_if_section(audit.case),
        latents.space_section(audit),
        _prediction(audit),
        latents.landscape_section(audit.case),
        _selection(audit),
        latents.gauge_section(audit["gauge"]),
        _data(audit),
    ]
    return [section for section in sections if section]


def _prediction(audit: Audit) -> Section:
    finding, errors = audit["prediction"], new_plot()
    chunks = np.arange(1, len(finding.figures["error_by_chunk"]) + 1)
    errors.plot(chunks, finding.figures["shuffled_by_chunk"], "o-", color=GREY, label="shuffled actions")
    errors.plot(chunks, finding.figures["error_by_chunk"], "o-", color=BLUE, label="true actions")
    errors.set(xlabel="chunks ahead", ylabel="error over “nothing changes”", xticks=chunks, ylim=(0, None))
    errors.legend(frameon=False)
    pictures = [picture(errors, "Error by horizon")]
    if "ood_score" in finding.plots:
        scores, (low, median, high) = new_plot(), finding.plots["ood_score"]
        scores.fill_between(chunks, low, high, color=BLUE, alpha=0.2, linewidth=0, label="90% of rollouts")
        scores.plot(chunks, median, "o-", color=BLUE, label="median")
        scores.axhline(1, color=ORANGE, label="refused above")
        scores.set(xlabel="chunks ahead", ylabel="uncertainty over its ceiling", xticks=chunks, yscale="log")
        scores.legend(frameon=False)
        pictures.append(picture(scores, "Uncertainty by horizon"))
    text = f"Open-loop rollouts of logged actions, from {len(audit.case.windows):,} held-out moments."
    return Section("Prediction", text, pictures)


def _selection(audit: Audit) -> Section | None:
    if (pool := audit.case.pool) is None:
        return None
    figures, pictures = audit["selection"].figures, list[Picture]()
    ranks = {name: pool.scores(cost).argsort(1).argsort(1) for name, cost in audit.case.costs.items()}
    excess = pool.truth - pool.truth.min(1, keepdims=True)
    for name, rank in ranks.items():
        axes = new_plot(3.0, 2.4)
        ordered = np.take_along_axis(excess, rank.argsort(1), 1)
        low, median, high = np.quantile(ordered, [0.1, 0.5, 0.9], 0)
        places = np.arange(1, len(median) + 1)
        axes.fill_between(places, low, high, color=BLUE, alpha=0.2, linewidth=0)
        axes.plot(places, median, color=BLUE)
        axes.set(
            xlabel="rank by the cost", ylabel=f"{pool.unit} beyond the best", ylim=(0, np.quantile(excess, 0.99) + 1e-9)
        )
        pictures.append(picture(axes, name))
    rows = [
        [name, f"{x['spearman']:.2f}", f"{x['best_percentile']:.0f}", f"{x['chosen_distance']:.3g}", f"{x['gain']:.0%}"]
        for name, x in figures["costs"].items()
    ]
    return Section(
        "Candidate rankings",
        f"Every cost scores the same {pool.truth.shape[1]} candidates in each of {len(pool.truth)} problems. Under "
        "a good cost, the true distance climbs steadily from zero. The best candidates end "
        f"{figures['best_distance']:.3g} {pool.unit} from their goals, and random ones "
        f"{figures['mean_distance']:.3g}. Bands hold 80% of the problems.",
        pictures,
        [["Cost", "Spearman", "Percentile of the best", f"Chosen, {pool.unit}", "Gain"], *rows],
    )


def _data(audit: Audit) -> Section:
    case = audit.case
    tasks = dict.fromkeys(str(task) for origin in case.corpus.origins for task in origin.get("tasks", ()))
    shapes = {name: " × ".join(map(str, column.row_shape)) for name, column in case.corpus.observations.items()}
    rows = [["Observation", "Kind", "Shape of a row"], *([x, case.corpus.kinds[x], shapes[x]] for x in shapes)]
    text = (
        f"Probes are fitted on {len(case.train.corpus):,} episodes, and figures come from "
        f"{len(case.held.corpus):,} others"
        + (", which the model never trained on." if case.is_unseen else ", which the model may have trained on.")
        + (f" Tasks: {' · '.join(tasks)}" if tasks else "")
    )
    return Section("The data", text, table=rows)
