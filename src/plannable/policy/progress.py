"""Tell from one decision to the next whether an agent has reached its goal, or is stuck. It needs no torch."""

import numpy as np
from jaxtyping import Bool, Float

from plannable.model.recipe import Safety


class Record:
    """Counts the decisions since a figure last fell clearly below its least so far: by a `share`, or by `enough`."""

    def __init__(self, count: int, share: float, enough: float = np.inf) -> None:
        self.least, self.age = np.full(count, np.nan), np.zeros(count, int)
        self._share, self._enough = share, enough

    def see(self, values: Float[np.ndarray, "n"], forgets: Bool[np.ndarray, "n"]) -> None:
        is_lower = forgets | ~(values >= self.least - np.minimum(self._share * self.least, self._enough))
        self.least, self.age = np.where(is_lower, values, self.least), np.where(is_lower, 0, self.age + 1)

    def narrow(self, keep: Bool[np.ndarray, "n"]) -> None:
        self.least, self.age = self.least[keep], self.age[keep]


class ProgressWatch:
    """How near a goal's picture can be matched is not known beforehand, so an agent near it goes on while it gains."""

    def __init__(self, count: int, settings: Safety) -> None:
        self._settings = settings
        self._remaining, self._gap = Record(count, *settings.progress), Record(count, settings.closing)
        self.is_reached, self.is_stuck = np.zeros((2, count), bool)
        self.drifts = np.zeros(count, bool)  # whether a hold has failed to keep it at the goal
        self._latest = np.zeros(count)

    def see(self, gaps: Float[np.ndarray, "n"], remaining: Float[np.ndarray, "n"]) -> None:
        """`gaps` are squared distances from the goal over its radius. Where `remaining` is NaN, nothing is told."""
        settings, was_reached, is_near = self._settings, self.is_reached, (gaps <= 1) & np.isfinite(remaining)
        self._gap.see(gaps.clip(max=1), ~is_near)
        self._remaining.see(remaining, was_reached)
        has_arrived = ((gaps <= settings.exactly) & (self._latest <= 1)) | (self._gap.age >= settings.settling)
        self.is_reached = is_near & (has_arrived | was_reached)
        self.is_stuck = (self._remaining.age >= settings.patience) & ~self.is_reached
        self.drifts, self._latest = self.drifts | (was_reached & ~self.is_reached), gaps

    def narrow(self, keep: Bool[np.ndarray, "n"]) -> None:
        self._remaining.narrow(keep)
        self._gap.narrow(keep)
        self.is_reached, self.is_stuck = self.is_reached[keep], self.is_stuck[keep]
        self.drifts, self._latest = self.drifts[keep], self._latest[keep]
