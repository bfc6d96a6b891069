"""Decide which reported transitions to believe, and which old data they supersede."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from plannable.data.transitions import ANOMALOUS, DIVERGENT
from plannable.loop.log import Log
from plannable.loop.verification import PERSISTENT, REGIONS, VOTE, Atlas, surprises
from plannable.model.world_model import WorldModel

SUSPECT = 0.5  # the share of a contributor's transitions that diverge where nobody bears them out
FEWEST_CALM = 20  # transitions in calm regions that it takes to judge a contributor by them
HELD_OUT_OF, STRETCH = 5, 64  # one in so many stretches of an episode, each of so many chunks


@dataclass(frozen=True)
class Curated:
    train: Log
    held: Log
    priority: Float[np.ndarray, "train"]
    superseded: list[int]  # regions
    suspects: list[str]  # contributors whose transitions were all left out


def curate(base: WorldModel, current: WorldModel, atlas: Atlas, log: Log, trusted: Collection[str]) -> Curated:
    scores, original = surprises(current, log), surprises(base, log)
    diverges = np.minimum(scores, original) > DIVERGENT
    suspects = _suspects(
        log, atlas.locate(log.before), diverges, _in_persistent(atlas, log, original, trusted), trusted
    )
    believed = ~np.isin(log.contributors, suspects)
    log, scores, original = log[believed], scores[believed], original[believed]
    changed = _in_persistent(atlas, log, scores, trusted)
    places = atlas.locate(log.before)
    kept = changed | (scores < ANOMALOUS)  # a lone anomaly is an accident, not the world
    for region in np.unique(places[changed]):
        rows = np.flatnonzero(places == region)
        rows = rows[np.argsort(log.ids[rows])]
        since = np.cumsum(((scores[rows] > DIVERGENT) - PERSISTENT)[::-1])[::-1].argmax()
        kept[rows[:since]] = False  # from before the change
    log, scores, original = log[kept], scores[kept], original[kept]
    names = zip(log.contributors, log.episodes, log.steps // STRETCH, strict=True)
    held = np.array(
        [zlib.crc32(repr((who, name, int(part))).encode()) % HELD_OUT_OF == 0 for who, name, part in names], bool
    )
    _, who, counts = np.unique(log.contributors, return_inverse=True, return_counts=True)
    priority = (1 + np.minimum(original, ANOMALOUS)) / counts[who]  # a flood from one contributor counts no more
    superseded = [region.region for region in atlas.rank(log, original, trusted) if region.persistent]
    return Curated(log[~held], log[held], priority[~held], superseded, suspects)


def _suspects(
    log: Log,
    places: Int[np.ndarray, "n"],
    diverges: Bool[np.ndarray, "n"],
    is_borne_out: Bool[np.ndarray, "n"],
    trusted: Collection[str],
) -> list[str]:
    """Those who mostly diverge where nobody bears them out, or where most others find nothing wrong.

    Without the second test, garbage would pass whenever half of it fell where the world has really changed.
    """
    names, who = np.unique(log.contributors, return_inverse=True)
    counts, odd = np.zeros((2, REGIONS, len(names)))
    np.add.at(counts, (places, who), 1)
    np.add.at(odd, (places, who), diverges)
    votes = counts >= VOTE
    is_calm = (2 * (votes & (odd <= PERSISTENT * counts)).sum(1) > votes.sum(1))[places] & ~is_borne_out

    def is_suspect(own: Bool[np.ndarray, "n"]) -> bool:
        is_contradicted = (own & is_calm).sum() >= FEWEST_CALM and diverges[own & is_calm].mean() > SUSPECT
        return bool(is_contradicted or (diverges & ~is_borne_out)[own].mean() > SUSPECT)

    return [name for index, name in enumerate(names) if name not in trusted and is_suspect(who == index)]


def _in_persistent(atlas: Atlas, log: Log, scores: np.ndarray, trusted: Collection[str]) -> Bool[np.ndarray, "n"]:
    persistent = [region.region for region in atlas.rank(log, scores, trusted) if region.persistent]
    return np.isin(atlas.locate(log.before), persistent)
