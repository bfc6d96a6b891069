"""Log-mel features of the sound that goes with a frame."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from plannable.data.modalities import AUDIO_RATE

WINDOW, HOP, BANDS = 512, 160, 48
SLICES = 4  # of time, into which a row of any length is pooled
MEL_FEATURES = BANDS * SLICES
FLOOR = 1e-6  # of a band's power, so that silence has a logarithm


def log_mel(samples: Float[Tensor, "n samples"]) -> Float[Tensor, "n features"]:
    with torch.autocast("cpu", enabled=False):
        spectrum = torch.stft(
            samples, WINDOW, HOP, window=torch.hann_window(WINDOW), pad_mode="constant", return_complex=True
        )
        power = _filters() @ (spectrum.real.square() + spectrum.imag.square()) / WINDOW
        return (F.adaptive_avg_pool1d(power, SLICES) + FLOOR).log().flatten(1)


@functools.cache
def _filters() -> Float[Tensor, "bands frequencies"]:
    """Triangles that are evenly spaced on the mel scale."""
    mels = np.log1p(np.fft.rfftfreq(WINDOW, 1 / AUDIO_RATE) / 700)
    centres, width = np.linspace(0, mels[-1], BANDS + 2, retstep=True)
    return torch.tensor(np.maximum(1 - np.abs(mels - centres[1:-1, None]) / width, 0), dtype=torch.float32)
