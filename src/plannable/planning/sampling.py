"""The one sampling loop. CEM, iCEM and MPPI differ only in how they propose and how they refit."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.planning.problem import Candidates, Plan, Problem, check_settings, one_hot_of
from plannable.runtime.errors import require
from plannable.tasks.observation import Costs


@dataclass(frozen=True)
class SamplingPlanner:
    samples: int = 128
    iterations: int = 4
    elites: int = 12
    horizon: int = 3
    spread: float = 1.0  # the first deviation, in normalised action units
    hold: float = 0.8  # the share of the noise that a chunk's actions have in common
    survivors: int = 0  # the best candidates, which compete again in the next iteration

    @property
    def kept(self) -> int:
        """Elites that carry over to the next iteration."""
        return self.survivors

    def __post_init__(self) -> None:
        check_settings(self.horizon, samples=self.samples, iterations=self.iterations, elites=self.elites)
        require(self.elites <= self.samples, f"{self.elites} elites cannot come from {self.samples} samples.")
        require(0 <= self.hold <= 1 and self.spread > 0, "hold must lie in [0, 1], and spread be positive.")

    def at_most(self, samples: int, iterations: int) -> Self:
        samples, iterations = min(self.samples, samples), min(self.iterations, iterations)
        return replace(self, samples=samples, iterations=iterations, elites=min(self.elites, samples // 8 + 1))

    def colour(self, noise: Float[Tensor, "*batch horizon block action"]) -> Tensor:
        """Correlate unit noise over time. White noise mostly cancels within a chunk, and explores little."""
        block = noise.shape[-2]
        own = (1 - self.hold) ** 0.5
        common = (1 + self.hold * (block - 1)) ** 0.5 - own
        return torch.add(own * noise, noise.mean(-2, keepdim=True), alpha=common)

    def weigh(self, costs: Float[Tensor, "problems elites"]) -> Float[Tensor, "problems elites"]:
        """Give each elite's share in the refit. They come best first."""
        return torch.full_like(costs, 1 / self.elites)

    def blend(self, old: Tensor, new: Tensor) -> Tensor:
        return new

    def plan(self, problem: Problem, generator: torch.Generator | None = None, guess: Tensor | None = None) -> Plan:
        low, high = problem.bounds
        mean = problem.first_guess(self.horizon, guess)[:, None]
        std, elites = torch.full_like(mean, self.spread) * problem.unit, mean[:, :0]
        for _ in range(self.iterations):
            shape = (len(mean), self.samples, self.horizon, problem.block, len(problem.low))
            noise = self.colour(torch.randn(shape, generator=generator, device=mean.device))
            noise[:, 0] = 0  # the mean itself competes
            if problem.discrete:
                candidates = _draw_one_hot(mean, noise)
            else:
                candidates = torch.addcmul(mean, std, noise.flatten(-2)).clamp_(low, high)
            if kept := min(self.kept, elites.shape[1], self.samples - 1):
                candidates[:, 1 : 1 + kept] = elites[:, :kept]
            elites, weights = self._select(candidates, problem.score(candidates))
            centre = (weights * elites).sum(1, keepdim=True)
            deviation = (weights * (elites - centre).square()).sum(1, keepdim=True).sqrt()
            mean, std = self.blend(mean, centre), self.blend(std, deviation)
        # The best candidate was really scored, whereas a mean of elites can fall between two routes.
        return Plan(elites[:, 0])

    def _select(self, candidates: Candidates, costs: Costs) -> tuple[Candidates, Float[Tensor, "problems elites 1 1"]]:
        best, order = costs.topk(self.elites, largest=False)
        return candidates.take_along_dim(order[..., None, None], 1), self.weigh(best)[..., None, None]


def _draw_one_hot(shares: Tensor, noise: Float[Tensor, "*batch block choices"]) -> Float[Tensor, "*batch chunk"]:
    """Use the Gumbel-max trick on correlated noise, so that a discrete action also tends to be held."""
    gumbel = -torch.special.ndtr(noise).clamp(1e-7, 1 - 1e-7).log().neg().log()
    logits = (shares.unflatten(-1, noise.shape[-2:]) + 0.01).log()
    return one_hot_of(logits + gumbel)


@dataclass(frozen=True)
class CEM(SamplingPlanner):
    """The cross-entropy method (Rubinstein, 1999) refits a Gaussian to the best candidates."""


@dataclass(frozen=True)
class ICEM(SamplingPlanner):
    """Improved CEM (Pinneri et al., 2020) has noise that is coloured along the plan, surviving elites and momentum."""

    exponent: float = 2.0  # the noise's power falls as frequency to this power
    keep: float = 0.3  # the share of elites that survives
    momentum: float = 0.1

    @property
    def kept(self) -> int:
        return int(self.keep * self.elites)

    def colour(self, noise: Tensor) -> Tensor:
        steps = noise.shape[-3] * noise.shape[-2]
        frequencies = torch.fft.fftfreq(steps, device=noise.device).abs().clamp_min(1 / steps)
        gains = frequencies ** (-self.exponent / 2)
        gains = (gains / gains.square().mean().sqrt())[: steps // 2 + 1, None]
        return torch.fft.irfft(gains * torch.fft.rfft(noise.flatten(-3, -2), dim=-2), steps, -2).reshape(noise.shape)

    def blend(self, old: Tensor, new: Tensor) -> Tensor:
        return new.lerp(old, self.momentum)


@dataclass(frozen=True)
class MPPI(SamplingPlanner):
    """Model predictive path integral control (Williams et al., 2017) weighs candidates by exp(-cost / temperature)."""

    elites: int = 32
    temperature: float = 0.5  # in units of the elites' median excess cost, so that a cost's scale is irrelevant

    def weigh(self, costs: Tensor) -> Tensor:
        excess = (costs - costs[:, :1]).nan_to_num(0, 1e30)
        return (-excess / (self.temperature * excess.median(1, keepdim=True).values + 1e-12)).softmax(1)
