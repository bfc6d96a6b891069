"""From latents back to sensor readings, with bands over sampled futures."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from plannable.model.branches import Standardise
from plannable.model.config import MAX_CHUNKS
from plannable.model.layers import mlp
from plannable.model.rollouts import Rollout

Readings = dict[str, Float[Tensor, "*batch sensors"]]


@dataclass(frozen=True)
class Forecast:
    """By modality, per chunk, in the sensors' own units. Whatever the rollout does not vouch for is NaN."""

    low: Readings
    median: Readings
    high: Readings
    rollout: Rollout


class SensorDecoder(nn.Module):
    error: Tensor  # the deviation of a decoded reading from the true one
    widening: Tensor  # of the bands, by chunk and sensor, to the coverage that they claim

    def __init__(self, latent: int, sensors: dict[str, int]) -> None:
        super().__init__()
        self.spec = {"latent": latent, "sensors": sensors}
        self.sensors = sensors
        total = sum(sensors.values())
        self.layers, self.standardise = mlp(latent, 128, 128, total), Standardise(total)
        self.register_buffer("error", torch.zeros(total))
        self.register_buffer("widening", torch.ones(MAX_CHUNKS, total))

    def forward(self, latents: Float[Tensor, "*batch latent"]) -> Float[Tensor, "*batch sensors"]:
        return self.layers(latents) / self.standardise.scale + self.standardise.mean

    def by_name(self, readings: Float[Tensor, "*batch sensors"]) -> Readings:
        return dict(zip(self.sensors, readings.split(list(self.sensors.values()), -1), strict=True))

    def bands(
        self, futures: Float[Tensor, "*batch samples chunks latent"], level: float, generator: torch.Generator
    ) -> Float[Tensor, "3 *batch chunks sensors"]:
        """The lower edge, the median and the upper edge."""
        readings = self(futures)
        readings += self.error * torch.randn(readings.shape[-3:], generator=generator, device=readings.device)
        ranks = [round(share * (readings.shape[-3] - 1)) for share in ((1 - level) / 2, 0.5, (1 + level) / 2)]
        edges = readings.sort(-3).values[..., ranks, :, :].movedim(-3, 0)
        return edges[1] + (edges - edges[1]) * self.widening[: readings.shape[-2]]
