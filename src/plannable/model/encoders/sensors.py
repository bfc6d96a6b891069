"""An MLP over standardised vectors, which encodes sensors and is the base of the audio and text encoders."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from plannable.data.corpus import Corpus
from plannable.model.encoders.base import Encoder, Shape
from plannable.model.layers import Standardise, mlp
from plannable.model.recipe import ModelConfig, Options, Recipe


class VectorEncoder(Encoder):
    def __init__(self, shape: Shape, settings: Any, inputs: int, shared_scale: bool) -> None:
        super().__init__(shape, settings)
        self.features = settings.features
        self.standardise = Standardise(inputs, shared_scale)
        self.layers = mlp(inputs, self.features, self.features)

    def adapt(self, sample: Callable[[], Tensor]) -> None:
        self.standardise.adapt(sample())

    def forward(self, prepared: Float[Tensor, "n inputs"]) -> Float[Tensor, "n features"]:
        return self.layers(self.standardise(prepared))


class SensorEncoder(VectorEncoder):
    name = "mlp"
    kept: Tensor

    class Settings(Options):
        features: int = 128
        offset: tuple[float, ...] = ()  # taken off readings that are too large for float32
        exact: tuple[int, ...] = ()  # the readings that enter the latent unchanged, since they follow targets

    @classmethod
    def configure(cls, settings: Settings, corpus: Corpus, modality: str, recipe: Recipe) -> tuple[Shape, Settings]:
        column, low = corpus.observations[modality], corpus.schema.fields[modality].low
        return column.row_shape, replace(settings, offset=low) if low and column.dtype == np.float64 else settings

    def __init__(self, shape: Shape, settings: Settings) -> None:
        super().__init__(shape, settings, shape[0], shared_scale=False)
        self._offset, self.exact = np.array(settings.offset), len(settings.exact)
        self.features += self.exact
        self.register_buffer("kept", torch.tensor(settings.exact, dtype=torch.long), persistent=False)

    def forward(self, prepared: Float[Tensor, "n sensors"]) -> Float[Tensor, "n features"]:
        readings = self.standardise(prepared)
        features = self.layers(readings)
        return torch.cat([features, readings[:, self.kept]], 1) if self.exact else features

    def prepare(self, raw: Float[Tensor, "n sensors"]) -> Float[Tensor, "n sensors"]:
        return (raw.double() - torch.from_numpy(self._offset) if self._offset.size else raw).float()

    def restore(self, prepared: Tensor) -> Tensor:
        """Readings that need float64 come on the CPU, since not every device has it."""
        return prepared.cpu().double() + torch.from_numpy(self._offset) if self._offset.size else prepared

    def reconstruction_head(self, config: ModelConfig) -> nn.Module | None:
        return SensorReconstruction(config.latent, self)


class SensorReconstruction(nn.Module):
    """Measures the error of reading the sensors off a latent, linearly, so that probes and distances see them too."""

    def __init__(self, latent: int, encoder: SensorEncoder) -> None:
        super().__init__()
        self.standardise = encoder.standardise
        self.read = nn.Linear(latent, len(encoder.standardise.mean))

    def forward(self, latents: Float[Tensor, "n latent"], readings: Float[Tensor, "n sensors"]) -> Float[Tensor, "n"]:
        return F.mse_loss(self.read(latents), self.standardise(readings), reduction="none").mean(1)
