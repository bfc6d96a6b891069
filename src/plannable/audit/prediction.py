"""Errors by horizon, and whether the actions belong to other frames than those that they are paired with."""

from functools import partial

import torch

from plannable.audit.case import Case, Evidence, Finding
from plannable.data.alignment import STEPS_PER_EPISODE, check_alignment
from plannable.heads.uncertainty import Uncertainty
from plannable.model.metrics import prediction_errors
from plannable.world.world_model import POOR

WEAK = 0.4  # of the error of "nothing changes"
NO_BETTER = 0.9  # of the error under shuffled actions


def check_prediction(case: Case) -> Finding:
    held, rows = case.held, case.windows
    states = None if held.states is None else held.states[rows]
    errors = prediction_errors(case.model.predictor, held.latents[rows], held.chunks(rows[:, :-1]), case.probe, states)
    names = ("error", "shuffled_error", "error_by_chunk", "shuffled_by_chunk", "predicted_state_r2")
    figures, plots = {name: errors[name] for name in names if name in errors}, {}
    if Uncertainty in case.model.heads:
        trace = case.model.trace(case.start, case.chunks)
        figures["refused"] = float((trace.ood_score[:, -1] > 1).float().mean())
        plots["ood_score"] = (
            trace.ood_score.clamp_max(1e9).quantile(trace.ood_score.new_tensor([0.05, 0.5, 0.95]), 0).cpu().numpy()
        )
    unsure = None if case.is_unseen else "that the model was not trained on these episodes"
    evidence: Evidence = "conditional" if unsure else "measured"
    finding = partial(Finding, "prediction", figures=figures, evidence=evidence, assumes=unsure, plots=plots)
    error, shuffled = errors["error"], errors["shuffled_error"]
    summary = (
        f"After {errors['chunks']} chunks the error is {error:.2g} of that of “nothing changes”, and {shuffled:.2g} "
        "with shuffled actions."
    )
    logged = check_alignment(case.corpus.episodes(STEPS_PER_EPISODE)).shift
    if shift := logged if abs(logged) > 1 else _better_offset(case) or logged:
        return finding(
            "fail" if abs(shift) > 1 else "warn",
            f"The actions are shifted: changes are best explained by the action {abs(shift)} row(s) "
            f"{'later' if shift > 0 else 'earlier'}. {summary}",
            cause="shifted actions",
            fix=f"plannable import SOURCE --shift-actions {shift} --out DATA, and retrain if the model saw these.",
        )
    more = "Train for longer or on more episodes. Where one frame hides velocities, add --history 2."
    if not error < POOR:
        return finding("fail", summary, cause="poor prediction", fix=more)
    if error > NO_BETTER * shuffled:
        return finding("fail", f"{summary} The true actions are no help.", cause="ignored actions", fix=more)
    return finding("warn", summary, cause="poor prediction", fix=more) if error > WEAK else finding("pass", summary)


def _better_offset(case: Case) -> int:
    """Give the rows by which to move the actions, if that halves the model's own error over one chunk."""
    held, block, known = case.held, case.model.action_block, case.known
    if held.most_chunks(known + 4) < known + 4:
        return 0
    rows = held.windows(known + 5, len(case.windows) // 4)[:, 2:-2]
    offsets = range(-2 * block, 3 * block, block)
    errors = [
        case.model.predictor.rollout(held.latents[rows[:, :-1]], held.chunks(rows[:, :-1] + offset))[:, 0]
        for offset in offsets
    ]
    misses = (torch.stack(errors) - held.latents[rows[:, -1]]).square().mean((1, 2))
    return int(offsets[int(misses.argmin())]) if misses.min() < misses[2] / 2 else 0
