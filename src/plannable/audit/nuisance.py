"""Whether latents carry what no action changes, such as the light, which a goal from another day would not share."""

from functools import partial

import numpy as np
from jaxtyping import Float
from scipy.linalg import eigh

from plannable.audit.case import Case, Finding

UNMOVED = 0.01  # of a direction's variance, below which other actions leave it as it is
FAILS, WARNS = 0.25, 0.1  # of the latents' variance
LASTS = 0.6  # of that part's variance, which lies between episodes if it is a condition of each


def unmoved_part(
    latents: Float[np.ndarray, "n latent"], effects: Float[np.ndarray, "m latent"]
) -> Float[np.ndarray, "n latent"]:
    """Keep the part of the centred latents that lies along directions in which the `effects` are negligible."""
    centred = latents - latents.mean(0)
    total = centred.T @ centred / len(centred)
    floor = (1e-4 * np.trace(total) / len(total) + 1e-30) * np.eye(len(total))
    ratios, directions = eigh(effects.T @ effects / len(effects) + floor, total + floor)
    directions = directions[:, ratios < UNMOVED]
    return centred @ directions @ directions.T @ total


def check_nuisance(case: Case) -> Finding:
    held, model = case.held, case.model
    own, other = (model.predict(case.start, chunks)[:, -1] for chunks in (case.chunks, case.chunks.roll(1, 0)))
    latents, effects = (x.cpu().double().nan_to_num(0, 0, 0).numpy() for x in (held.latents, (own - other) / 2**0.5))
    unmoved, lengths = unmoved_part(latents, effects), held.corpus.lengths
    means = np.add.reduceat(unmoved, lengths.cumsum() - lengths) / lengths[:, None]
    variance = latents.var(0).sum() + 1e-30
    share = float(unmoved.var(0).sum() / variance)
    lasting = float(np.average(np.square(means).sum(1), weights=lengths) / variance)
    finding = partial(Finding, "nuisance", figures={"unmoved_share": share, "between_episodes": lasting})
    summary = f"{share:.0%} of the latents' variance is in what no action changes"
    if share < WARNS:
        return finding("pass", f"{summary}.")
    if lasting < LASTS * share:
        fix = "Either something in view moves by itself, or the predictor misses the actions' effect. Train for longer."
        return finding("warn", f"{summary}, though it varies within episodes.", cause="nuisance in the latent", fix=fix)
    return finding(
        "fail" if lasting > FAILS else "warn",
        f"{summary}, and {lasting:.0%} in what also lasts a whole episode. Where a goal differs in that, no plan can "
        "bring the latents together, however well the model predicts.",
        cause="nuisance in the latent",
        fix="Train with the default preset, which drops it from pictures. Leave out sensors that no action affects, "
        "with `plannable import --observe`. Otherwise take each goal under the conditions of its episode.",
    )
