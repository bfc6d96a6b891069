"""Decode latents into sensor readings, with bands over sampled futures that are calibrated on held-out episodes."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from plannable.heads.base import Fitting, Head, Trained
from plannable.heads.noise import Noise
from plannable.model.latent_model import LatentModel
from plannable.model.layers import Standardise, mlp
from plannable.model.recipe import MAX_CHUNKS
from plannable.model.table import LatentTable, affordable, draw
from plannable.model.trainer import Losses, Objective

Readings = dict[str, Float[Tensor, "*batch sensors"]]


class SensorDecoder(Head):
    name = "decoder"
    error: Tensor  # the deviation of a decoded reading from the true one
    widening: Tensor  # of the bands, by chunk and sensor, to the coverage that they claim

    class Settings(Trained):
        steps: float = 0.5
        batch: int = 512
        learning_rate: float = 4e-3
        hidden: int = 128
        level: float = 0.9  # at which bands are calibrated
        windows: tuple[int, int] = (96, 768)  # that calibrate all chunks,
        closely_calibrated: int = 5  # and so many first ones
        futures: int = 64  # of each window

    def __init__(self, settings: Settings, latent: int, sensors: dict[str, int]) -> None:
        super().__init__(settings, latent=latent, sensors=sensors)
        self.sensors = sensors
        total = sum(sensors.values())
        self.layers, self.standardise = mlp(latent, settings.hidden, settings.hidden, total), Standardise(total)
        self.register_buffer("error", torch.zeros(total))
        self.register_buffer("widening", torch.ones(MAX_CHUNKS, total))

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self | None:
        sensors = model.config.sensors
        if not (sensed := sensors and table.having(sensors)):
            return None
        if sensed.readings(sensors).shape[1:] != (sum(sensors.values()),):  # an encoder prepares features of its own
            return None
        head = cls(settings, model.config.latent, sensors).to(model.device)
        fitting.train(DecoderObjective(head, sensed))
        if held := fitting.held.having(sensors):
            head._calibrate(model, held, fitting.heads[Noise])
        return head

    def forward(self, latents: Float[Tensor, "*batch latent"]) -> Float[Tensor, "*batch sensors"]:
        return self.layers(latents) / self.standardise.scale + self.standardise.mean

    def by_name(self, readings: Float[Tensor, "*batch sensors"]) -> Readings:
        return dict(zip(self.sensors, readings.split(list(self.sensors.values()), -1), strict=True))

    def bands(
        self, futures: Float[Tensor, "*batch samples chunks latent"], level: float, generator: torch.Generator
    ) -> Float[Tensor, "3 *batch chunks sensors"]:
        """Give the lower edge, the median and the upper edge."""
        readings = self(futures)
        readings += self.error * torch.randn(readings.shape[-3:], generator=generator, device=readings.device)
        ranks = [round(share * (readings.shape[-3] - 1)) for share in ((1 - level) / 2, 0.5, (1 + level) / 2)]
        edges = readings.sort(-3).values[..., ranks, :, :].movedim(-3, 0)
        return edges[1] + (edges - edges[1]) * self.widening[: readings.shape[-2]]

    def _calibrate(self, model: LatentModel, held: LatentTable, noise: Noise) -> None:
        """Stretch each band until its share of the outcomes falls inside, by split conformal prediction (Lei et al.,
        2018).
        """
        readings = held.readings(self.sensors)
        generator = torch.Generator(model.device).manual_seed(0)
        self.error.copy_((self(held.latents) - readings).square().mean(0).sqrt())
        longest = held.most_chunks(MAX_CHUNKS)
        widening = torch.ones_like(self.widening)
        lengths = longest, min(longest, self.settings.closely_calibrated)
        for chunks, count in zip(lengths, self.settings.windows, strict=True):
            stretches = []
            for rows in held.windows(chunks + 1, affordable(model, count)).split(16):
                normal = noise.draw((len(rows), self.settings.futures, chunks), generator)
                futures = noise.futures(model, held.state(rows[:, :1]), held.chunks(rows[:, :-1]), normal)
                low, median, high = self.bands(futures, self.settings.level, generator)
                miss = readings[rows[:, 1:]] - median
                stretches.append(miss.abs() / torch.where(miss > 0, high - median, median - low).clamp_min(1e-12))
            widening[:chunks] = torch.cat(stretches).quantile(self.settings.level, 0)
        widening[longest:] = widening[longest - 1]
        self.widening.copy_(widening)


class DecoderObjective(Objective):
    def __init__(self, head: SensorDecoder, table: LatentTable) -> None:
        super().__init__()
        self.head, self.latents, self.readings = head, table.latents, table.readings(head.sensors)
        self.rows = torch.arange(len(table), device=table.latents.device)
        self.head.standardise.adapt(self.readings)

    def forward(self) -> Losses:
        rows = draw(self.rows, self.head.settings.batch)
        with torch.autocast(rows.device.type, enabled=False):  # bands can be narrower than bfloat16's steps
            return {
                "readings": F.mse_loss(self.head.layers(self.latents[rows]), self.head.standardise(self.readings[rows]))
            }
