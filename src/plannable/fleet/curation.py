"""Decide which reported transitions to believe, and which old data they supersede."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from plannable.data.transitions import ANOMALOUS, DIVERGENT
from plannable.fleet.ledger import Log
from plannable.fleet.verification import Partition, surprises
from plannable.model.recipe import Updating
from plannable.world.world_model import WorldModel


@dataclass(frozen=True)
class Curated:
    train: Log
    held: Log
    priority: Float[np.ndarray, "train"]
    superseded: list[int]  # regions
    suspects: list[str]  # contributors whose transitions were all left out


def curate(base: WorldModel, current: WorldModel, partition: Partition, log: Log, trusted: Collection[str]) -> Curated:
    rules, scores, original = base.recipe.updating, surprises(current, log), surprises(base, log)
    diverges = np.minimum(scores, original) > DIVERGENT
    suspects = _suspects(
        log, partition.locate(log.before), diverges, _in_persistent(partition, log, original, trusted), trusted, rules
    )
    believed = ~np.isin(log.contributors, suspects)
    log, scores, original = log[believed], scores[believed], original[believed]
    changed = _in_persistent(partition, log, scores, trusted)
    places = partition.locate(log.before)
    kept = changed | (scores < ANOMALOUS)  # a lone anomaly is an accident, not the world
    for region in np.unique(places[changed]):
        rows = np.flatnonzero(places == region)
        rows = rows[np.argsort(log.ids[rows])]
        since = np.cumsum(((scores[rows] > DIVERGENT) - rules.persistent)[::-1])[::-1].argmax()
        kept[rows[:since]] = False  # from before the change
    log, scores, original = log[kept], scores[kept], original[kept]
    names = zip(log.contributors, log.episodes, log.steps // rules.stretch, strict=True)
    held = np.array(
        [zlib.crc32(repr((who, name, int(part))).encode()) % rules.held_out_of == 0 for who, name, part in names], bool
    )
    _, who, counts = np.unique(log.contributors, return_inverse=True, return_counts=True)
    priority = (1 + np.minimum(original, ANOMALOUS)) / counts[who]  # a flood from one contributor counts no more
    superseded = [region.region for region in partition.rank(log, original, trusted) if region.persistent]
    return Curated(log[~held], log[held], priority[~held], superseded, suspects)


def _suspects(
    log: Log,
    places: Int[np.ndarray, "n"],
    diverges: Bool[np.ndarray, "n"],
    is_borne_out: Bool[np.ndarray, "n"],
    trusted: Collection[str],
    rules: Updating,
) -> list[str]:
    """Those who mostly diverge where nobody bears them out, or where most others find nothing wrong.

    Without the second test, garbage would pass whenever half of it fell where the world has really changed.
    """
    names, who = np.unique(log.contributors, return_inverse=True)
    counts, odd = np.zeros((2, rules.regions, len(names)))
    np.add.at(counts, (places, who), 1)
    np.add.at(odd, (places, who), diverges)
    votes = counts >= rules.vote
    is_calm = (2 * (votes & (odd <= rules.persistent * counts)).sum(1) > votes.sum(1))[places] & ~is_borne_out

    def is_suspect(own: Bool[np.ndarray, "n"]) -> bool:
        is_contradicted = (own & is_calm).sum() >= rules.fewest and diverges[own & is_calm].mean() > rules.suspect
        return bool(is_contradicted or (diverges & ~is_borne_out)[own].mean() > rules.suspect)

    return [name for index, name in enumerate(names) if name not in trusted and is_suspect(who == index)]


def _in_persistent(
    partition: Partition, log: Log, scores: np.ndarray, trusted: Collection[str]
) -> Bool[np.ndarray, "n"]:
    persistent = [region.region for region in partition.rank(log, scores, trusted) if region.persistent]
    return np.isin(partition.locate(log.before), persistent)
