"""Whether the agent does better than holding still, judged by the logged behaviour."""

from functools import partial

from plannable.audit.case import Case, Finding, Verdict, skipped
from plannable.evaluation.offline import FEWEST_STARTS, compare, obstacle
from plannable.evaluation.verdict import AGENT, LOG, PICTURE, WRONG, sentences
from plannable.heads.uncertainty import Uncertainty
from plannable.model.table import affordable

STARTS = 48
JITTER, LEAST_JITTER = 2.0, 0.1  # times the log's reversals, and of all steps
BLIND = 0.05  # of fidelity, which a wrong goal has to cost
MORE = "Log more demonstrations, with the start and the objects in varied places, and train for longer (--minutes)."


def check_offline(case: Case) -> Finding:
    model, unseen = case.model, case.corpus.seen_in(case.model.record)[1]
    if not model.codec.has_targets:
        return skipped("offline", "A log can judge an agent only if its actions are absolute targets.")
    if Uncertainty not in model.heads:
        return skipped("offline", "The model is not fitted, so it has no agent of its own.")
    if cause := obstacle(model, unseen):
        return skipped("offline", cause, "Add episodes that the model was not trained on.")
    comparison = compare(model, unseen, max(FEWEST_STARTS, affordable(model, STARTS)), seed=case.seed, cost=case.cost)
    summary, rows = comparison.summary, comparison.summary["rows"]
    figures = {"fidelity": summary["score"], **summary}
    finding = partial(Finding, "offline", figures=figures, plots={"comparison": comparison})
    text = " ".join(sentences(summary))
    if summary["verdict"] != "better":
        verdict: Verdict = "fail" if summary["verdict"] == "worse" else "warn"
        fix = f"Mend any other finding first. {MORE} A log that wanders has less to teach than one that goes to a goal."
        return finding(verdict, text, cause="no better than holding still", fix=fix)
    if rows[AGENT]["reversals"] > max(JITTER * rows[LOG]["reversals"], LEAST_JITTER):
        return finding("warn", text, cause="jittery commands", fix=f"Plan with the default planner and cost. {MORE}")
    if rows[WRONG]["fidelity"] > rows.get(PICTURE, rows[AGENT])["fidelity"] - BLIND:
        text += " But it does as well with a wrong goal, so it repeats the demonstrations whatever it is asked."
        return finding("warn", text, cause="ignored goal", fix="Log demonstrations that go to different goals.")
    return finding("pass", text)
