"""Encode the sound that goes with a frame, from its log-mel spectrogram."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from plannable.data.episode import AUDIO_RATE
from plannable.model.encoders.base import Shape
from plannable.model.encoders.sensors import VectorEncoder
from plannable.model.recipe import Options


class AudioEncoder(VectorEncoder):
    name = "log_mel"

    class Settings(Options):
        features: int = 128
        window: int = 512  # samples
        hop: int = 160
        bands: int = 48
        slices: int = 4  # of time, into which a row of any length is pooled
        floor: float = 1e-6  # of a band's power, so that silence has a logarithm

    def __init__(self, shape: Shape, settings: Settings) -> None:
        super().__init__(shape, settings, settings.bands * settings.slices, shared_scale=True)

    def prepare(self, raw: Float[Tensor, "n samples"]) -> Float[Tensor, "n features"]:
        return log_mel(raw.float(), self.settings).half()


def log_mel(samples: Float[Tensor, "n samples"], settings: AudioEncoder.Settings) -> Float[Tensor, "n features"]:
    with torch.autocast("cpu", enabled=False):
        size, window = settings.window, torch.hann_window(settings.window)
        spectrum = torch.stft(samples, size, settings.hop, window=window, pad_mode="constant", return_complex=True)
        power = _filters(size, settings.bands) @ (spectrum.real.square() + spectrum.imag.square()) / size
        return (F.adaptive_avg_pool1d(power, settings.slices) + settings.floor).log().flatten(1)


@functools.cache
def _filters(window: int, bands: int) -> Float[Tensor, "bands frequencies"]:
    """Make triangles that are evenly spaced on the mel scale."""
    mels = np.log1p(np.fft.rfftfreq(window, 1 / AUDIO_RATE) / 700)
    centres, width = np.linspace(0, mels[-1], bands + 2, retstep=True)
    return torch.tensor(np.maximum(1 - np.abs(mels - centres[1:-1, None]) / width, 0), dtype=torch.float32)
