"""Maps that keep N(0, I) exactly: each shell of radius is turned by an angle of its own."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from scipy import optimize, stats
from torch import Tensor

from plannable.planning.guard import Chart


@dataclass(frozen=True)
class Twist:
    """T(z) = R(angle + strength · α(‖z‖²)) z, where α(s) = height · exp(−((s − centre) / width)²) − level."""

    planes: Float[Tensor, "planes 2 latent"]  # orthonormal pairs; each turns from its first axis to its second
    centre: float
    width: float
    height: float = 1.0
    level: float = 0.0
    strength: float = 1.0
    angle: float = 0.0

    def angles(self, shells: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch"]:
        bump = self.height * (-((shells - self.centre) / self.width).square()).exp()
        return self.angle + self.strength * (bump - self.level)

    def __call__(self, latents: Float[Tensor, "*batch latent"]) -> Float[Tensor, "*batch latent"]:
        first, second = self.planes.to(latents).unbind(1)
        x = latents @ first.T
        y = latents @ second.T
        angles = self.angles(latents.square().sum(-1, keepdim=True))
        shrink, sine = angles.cos() - 1, angles.sin()
        return latents + (shrink * x - sine * y) @ first + (sine * x + shrink * y) @ second

    def displacement(self) -> float:
        """E‖T(z) − z‖² over N(0, I). A shell's mass is spread evenly, so it is an integral over the radius."""
        planes, _, latent = self.planes.shape
        bump = self.centre + self.width * np.linspace(-6, 6, 241)
        shells = np.union1d(np.linspace(0, math.sqrt(latent) + 8, 400) ** 2, bump[bump > 0])
        nodes, weights = np.polynomial.legendre.leggauss(3)
        halves = np.diff(shells)[:, None] / 2
        s = shells[:-1, None] + halves * (1 + nodes)
        turned = 4 * np.sin(self.angles(torch.from_numpy(s)).numpy() / 2) ** 2
        return float((halves * weights * stats.chi2.pdf(s, latent) * turned * s).sum() * 2 * planes / latent)

    def within(self, budget: float) -> "Twist":
        """At the strength whose displacement is the budget, or else at that of half a turn."""
        strongest = math.pi / abs(self.height)
        if replace(self, strength=strongest).displacement() <= budget:
            return replace(self, strength=strongest)
        found = optimize.brentq(lambda s: replace(self, strength=s).displacement() - budget, 0, strongest, rtol=1e-3)
        return replace(self, strength=found)


def plane_through(first: Float[Tensor, "latent"], second: Float[Tensor, "latent"]) -> Float[Tensor, "1 2 latent"]:
    return torch.linalg.qr(torch.stack([first, second], 1).cpu()).Q.T[None].to(first.device)


def random_twist(latents: Float[Tensor, "n latent"], rng: np.random.Generator) -> Twist:
    """In a plane that the data occupies, on a shell that it occupies, from very thin to as wide as the data."""
    first, second, third = latents[rng.integers(len(latents), size=3)]
    spread = float(latents.square().sum(1).std()) + 1e-9
    width, height = spread * 10 ** rng.uniform(-1.5, 0.3), rng.choice([-1.0, 1.0])
    return Twist(plane_through(first, second), float(third.square().sum()), width, float(height))


def local_metric(chart: Chart, latent: Float[Tensor, "latent"]) -> Float[Tensor, "latent latent"]:
    """G = DTᵀDT."""
    derivative = torch.autograd.functional.jacobian(chart, latent)
    return derivative.T @ derivative


def margin(chart: Chart, better: Tensor, worse: Tensor, goal: Tensor) -> float:
    """C(a⁻) − C(a⁺) under the `latent` cost. Below zero, the choice has flipped."""
    return float((chart(worse) - chart(goal)).square().sum() - (chart(better) - chart(goal)).square().sum())


def flipping_strength(twist: Twist, better: Tensor, worse: Tensor, goal: Tensor) -> float | None:
    """The least strength, up to the twist's own, at which the margin vanishes."""

    def at(strength: float) -> float:
        return margin(replace(twist, strength=strength), better, worse, goal)

    ladder = np.linspace(0, twist.strength, 33)
    rung = next((i for i, strength in enumerate(ladder) if at(strength) < 0), None)
    return None if rung is None else 0.0 if rung == 0 else optimize.brentq(at, ladder[rung - 1], ladder[rung])
