"""Same-candidate selection: with the dynamics and the candidates fixed, which cost picks well."""

from functools import partial

from plannable.audit.case import Case, Evidence, Finding, Verdict, skipped

MISRANKS, WEAK = 0.5, 0.7  # of the gain that the truly best candidate has over a random one


def check_selection(case: Case) -> Finding:
    if (pool := case.pool) is None:
        return skipped(
            "selection",
            "Too few logged episodes come near each other to compare their futures.",
            "Log more episodes, or with a simulator pass --env.",
        )
    judged = {name: pool.judge(cost) for name, cost in case.costs.items()}
    own, best = judged[case.cost], max(judged, key=lambda name: judged[name]["gain"])
    figures = {"gain": own["gain"], "cost": case.cost, "costs": judged, "unit": pool.unit}
    figures |= {"best_distance": pool.truth.min(1).mean(), "mean_distance": pool.truth.mean(), "pool": pool.truth.shape}
    source = f"the suite “{case.world.suite_name}”" if case.world else "logged futures"
    summary = (
        f"On {source}, the cost “{case.cost}” ranks candidates at a Spearman of {own['spearman']:.2f} against their "
        f"true outcomes, and its choice gains {own['gain']:.0%} of what the best would."
    )
    evidence: Evidence = "measured" if case.world else "conditional"
    assumes = None if case.world else "that the shortest logged route between two states is the shortest there is"
    finding = partial(Finding, "selection", figures=figures, evidence=evidence, assumes=assumes)
    if own["gain"] >= WEAK:
        return finding("pass", summary)
    if is_beaten := judged[best]["gain"] > own["gain"] + 0.2:
        fix = f"Plan with --cost {best}, whose choice gains {judged[best]['gain']:.0%}."
    elif "reach" not in judged:
        fix = "Fit a cost that knows of routes: plannable fit MODEL DATA, then plan with --cost reach."
    else:
        fix = "No cost does much better, so improve prediction first, or log more routes between such states."
    # Where every fitted cost does as badly, the fault is not in the choice of one.
    is_firm = (case.world is not None or case.held.states is not None) and (is_beaten or "reach" not in judged)
    verdict: Verdict = "fail" if own["gain"] < MISRANKS and is_firm else "warn"
    return finding(verdict, summary, cause="misranking cost", fix=fix)
