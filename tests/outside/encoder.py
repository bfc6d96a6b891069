"""An encoder that lives outside the package: random Fourier features, with a loss of its own."""

import torch
from torch import nn

import plannable


class Fourier(plannable.Encoder):
    name = "fourier"

    class Settings(plannable.Options):
        waves: int = 16

    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.features = 2 * settings.waves
        self.register_buffer("frequencies", torch.randn(shape[0], settings.waves))

    def adapt(self, sample):
        self.frequencies /= 2 * sample().std(0)[:, None]

    def reconstruction_head(self, config):
        return ReadBack(config.latent, self.shape[0])

    def forward(self, readings):
        phases = readings @ self.frequencies
        return torch.cat([phases.sin(), phases.cos()], 1)


class ReadBack(nn.Linear):
    def forward(self, latents, readings):
        return (super().forward(latents) - readings).square().mean(1)
