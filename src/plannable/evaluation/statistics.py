"""95% intervals for success rates, and for differences between rates on the same goals."""

import math
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool

Z = 1.959963984540054


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{100 * self.value:.0f}% ({100 * self.low:.0f} to {100 * self.high:.0f})"


def rate(outcomes: Bool[np.ndarray, "n"]) -> Estimate:
    """It is the score interval of Wilson (1927), which stays honest at 0% and 100%."""
    n, p = len(outcomes), float(np.mean(outcomes))
    centre = (p + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * math.sqrt(p * (1 - p) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return Estimate(p, min(p, max(0.0, centre - half)), max(p, min(1.0, centre + half)))


def paired_difference(first: Bool[np.ndarray, "n"], second: Bool[np.ndarray, "n"]) -> Estimate:
    """Take the second rate from the first. The method of Newcombe (1998) combines their intervals and correlation."""
    a, b = rate(first), rate(second)
    phi = float(np.corrcoef(first, second)[0, 1]) if first.std() and second.std() else 0.0

    def margin(x: float, y: float) -> float:
        return math.sqrt(max(x * x - 2 * phi * x * y + y * y, 0.0))

    gap = a.value - b.value
    return Estimate(
        gap, gap - margin(a.value - a.low, b.high - b.value), gap + margin(a.high - a.value, b.value - b.low)
    )
