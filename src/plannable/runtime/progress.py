"""Report how far a job is, and limit its steps and time. Library code never prints: it reports to a callback."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

Progress = Callable[[str, float, str], None]
"""Called with a task's name, the fraction of it that is done, and a short note."""


def silent(task: str, done: float, note: str) -> None:
    """Report nothing."""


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
