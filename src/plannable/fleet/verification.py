"""Score reported transitions, find the regions where divergence persists, and decide which reports to believe."""

import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from plannable.data.transitions import ANOMALOUS, DIVERGENT, Trail
from plannable.evaluation.runner import rate
from plannable.fleet.ledger import Log
from plannable.heads.memory import Memory, assign
from plannable.model.dynamics import State
from plannable.model.recipe import Updating
from plannable.policy.local import as_state
from plannable.world.world_model import WorldModel


@dataclass(frozen=True)
class Region:
    region: int
    priority: float  # the lower end of the 95% interval of `divergent`
    divergent: float  # the share of recent transitions that diverge
    surprise: float
    transitions: int
    persistent: bool  # a trusted contributor says so, or else most contributors and at least two
    latent: list[float]  # of its most typical divergent transition, which `similar` and `draw` can show


def surprises(model: WorldModel, log: Log) -> Float[np.ndarray, "n"]:
    return _scored(model, log, model.surprise_of)


def squared_errors(model: WorldModel, log: Log) -> Float[np.ndarray, "n"]:
    return _scored(model, log, model.last_error)


@torch.no_grad()
def _scored(model: WorldModel, log: Log, score: Callable[[State], Tensor]) -> Float[np.ndarray, "n"]:
    """Each transition gets as much history as the log holds for it."""
    scores = np.zeros(len(log), np.float32)
    depths = np.minimum(log.predecessors() + 1, model.config.predictor.history)
    for depth in np.unique(depths):
        found = np.flatnonzero(depths == depth)
        for rows in np.array_split(found, len(found) // 4096 + 1):
            window = rows[:, None] + np.arange(1 - depth, 1)
            trail = Trail(np.concatenate([log.before[window], log.after[rows, None]], 1), log.actions[window])
            scores[rows] = score(as_state(model, trail)).cpu().numpy()
    return scores


class Partition:
    """Its regions depend on a model's memory alone, so that their numbers hold from one version to the next."""

    def __init__(self, model: WorldModel) -> None:
        cells, self.rules = model.heads[Memory].centres, model.recipe.updating
        chosen, gaps = [0], (cells - cells[0]).square().sum(1)
        for _ in range(min(self.rules.regions, len(cells)) - 1):
            chosen.append(int(gaps.argmax()))
            gaps = gaps.minimum((cells - cells[chosen[-1]]).square().sum(1))
        self.centres = cells[chosen]

    def locate(self, latents: Float[np.ndarray, "n latent"] | Tensor) -> Int[np.ndarray, "n"]:
        return assign(torch.as_tensor(latents).to(self.centres), self.centres).cpu().numpy()

    def rank(self, log: Log, surprise: Float[np.ndarray, "n"], trusted: Collection[str]) -> list[Region]:
        """Give the regions that have transitions, the worst first."""
        places, diverges, regions = self.locate(log.before), surprise > DIVERGENT, []
        for region in np.unique(places).tolist():
            here = np.flatnonzero(places == region)
            here = here[np.argsort(log.ids[here])]
            accounts = {
                name: here[log.contributors[here] == name][-self.rules.recent :] for name in set(log.contributors[here])
            }
            rows = np.concatenate(list(accounts.values()))
            share = rate(diverges[rows])
            odd = log.before[rows[diverges[rows]] if diverges[rows].any() else rows]
            typical = odd[np.square(odd - odd.mean(0)).sum(1).argmin()]
            persistent = _is_corroborated({name: diverges[own] for name, own in accounts.items()}, trusted, self.rules)
            mean = float(surprise[rows].mean())
            regions.append(Region(region, share.low, share.value, mean, len(rows), persistent, typical.tolist()))
        return sorted(regions, key=lambda region: (not region.persistent, -region.priority))


def _is_corroborated(accounts: dict[str, Bool[np.ndarray, "n"]], trusted: Collection[str], rules: Updating) -> bool:
    """One contributor's word may be a broken sensor or a lie."""
    voters = {name: flags for name, flags in accounts.items() if len(flags) >= rules.vote}
    attesting = {name: flags for name, flags in voters.items() if name in trusted}
    ayes = [flags for flags in (attesting or voters).values() if flags.mean() > rules.persistent]
    has_majority = 2 * len(ayes) > len(attesting or voters) and (bool(attesting) or len(ayes) >= 2)
    return has_majority and rate(np.concatenate(ayes)).low > rules.persistent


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
    """Give those who mostly diverge where nobody bears them out, or where most others find nothing wrong.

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
