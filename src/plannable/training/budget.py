"""Limits on steps and time."""

import math
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """A run ends at whichever limit it meets first."""

    steps: float = math.inf
    seconds: float = math.inf

    def used(self, steps: int, seconds: float) -> float:
        return max(steps / self.steps, seconds / max(self.seconds, 1e-3))


@dataclass(frozen=True)
class Clock:
    """Hands out shares of whatever time remains until a deadline."""

    deadline: float

    @classmethod
    def start(cls, minutes: float | None) -> "Clock":
        return cls(time.monotonic() + 60 * minutes if minutes else math.inf)

    def share(self, fraction: float) -> float:
        return max(self.deadline - time.monotonic(), 0.0) * fraction
