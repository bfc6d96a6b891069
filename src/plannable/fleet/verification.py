"""Score logged transitions, and find the regions of the latent space where divergence persists."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from plannable.data.transitions import DIVERGENT, Trail
from plannable.evaluation.statistics import rate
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
        """The regions that have transitions, the worst first."""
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
