"""Whether latents vary, and whether actions change what is predicted."""

from functools import partial

from plannable.audit.case import Case, Finding
from plannable.model.metrics import effective_rank, variances
from plannable.training.monitor import COLLAPSED_BELOW
from plannable.training.objectives import random_directions, sigreg

NEGLIGIBLE = 1e-6  # of the largest variance
IGNORED = 0.02  # of a logged change


def check_collapse(case: Case) -> Finding:
    latents, model = case.held.latents, case.model
    spectrum = variances(latents)
    sample, variance = latents[case.held.windows(1, 512)], float(spectrum.mean())
    own, other = (model.predict(case.start, chunks)[:, -1] for chunks in (case.chunks, case.chunks.roll(1, 0)))
    change = (latents[case.windows[:, -1]] - case.start.latent).square().mean()
    figures = {
        "effective_rank": effective_rank(latents),
        "variance": variance,
        "sigreg": float(sigreg(sample, random_directions(latents.shape[1], 256, latents.device))),
        "action_effect": float((own - other).square().mean() / (change + 1e-30)),
    }
    finding = partial(Finding, "collapse", figures=figures, plots={"spectrum": spectrum.numpy()})
    floor = 1e-8 * float(latents.square().mean()) if model.is_wrapped else COLLAPSED_BELOW
    directions = int((spectrum > NEGLIGIBLE * spectrum[0]).sum())
    needed = min(2, latents.shape[1], 2 if case.held.states is None else case.held.states.shape[1])
    if variance <= floor or directions < needed:
        return finding(
            "fail",
            f"The encoder has collapsed: latents have a variance of {variance:.2g}, along {directions} direction(s).",
            cause="collapsed encoder",
            fix="Check that the observations change. Then raise --sigreg or lower --learning-rate.",
        )
    if figures["action_effect"] < IGNORED:
        return finding(
            "fail",
            f"The predictor ignores actions: other actions move its prediction by {figures['action_effect']:.1%} of "
            "what really changes.",
            cause="ignored actions",
            fix="Check that the actions belong to these frames. Then train for longer, or with a higher --inverse or "
            "--action-block.",
        )
    return finding(
        "pass",
        f"Latents spread over {figures['effective_rank']:.1f} of their {latents.shape[1]} dimensions, and other "
        "actions give other predictions.",
    )
