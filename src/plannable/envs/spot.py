"""A red Gaussian spot over black walls, drawn at any size for the price of that size.

The spot is separable and the wall mask has few distinct rows, so the resized 224 px picture is a
short sum of outer products. It differs from drawing and then resizing by rounding alone.
"""

import numpy as np
from jaxtyping import Bool, Float, UInt8

from plannable.data.images import resize_matrix

SIZE = 224
SIGMA = 7.0


class SpotRenderer:
    def __init__(self, walls: Bool[np.ndarray, "224 224"]) -> None:
        patterns, owner = np.unique(~walls, axis=0, return_inverse=True)
        self._patterns = patterns.astype(np.float32)  # the distinct rows of floor
        self._rows = (owner == np.arange(len(patterns))[:, None]).astype(np.float32)  # where each occurs
        self._floor = (~walls).astype(np.float32)
        self._resizers: dict[int, np.ndarray] = {}

    def __call__(self, positions: Float[np.ndarray, "n 2"], size: int) -> UInt8[np.ndarray, "n size size 3"]:
        offsets = np.arange(SIZE, dtype=np.float32) - positions[:, :, None].astype(np.float32)
        bells = np.exp(np.maximum(offsets**2 / np.float32(-2 * SIGMA**2), -30))  # no denormals
        x, y = (bells / bells.max(-1, keepdims=True)).transpose(1, 0, 2)
        if size == SIZE:
            alpha = y[:, :, None] * x[:, None, :]
            clear, rounding = self._floor * (1 - alpha), 0.0
        else:
            resizer = self._resizer(size)
            alpha = (y @ resizer)[:, :, None] * (x @ resizer)[:, None, :]
            down = (y[:, None] * self._rows).reshape(-1, SIZE) @ resizer
            across = (x[:, None] * self._patterns).reshape(-1, SIZE) @ resizer
            covered = down.reshape(len(y), -1, size).transpose(0, 2, 1) @ across.reshape(len(x), -1, size)
            floor = resizer.T @ self._floor @ resizer
            clear, rounding = np.maximum(floor - covered, 0), 0.5
        frames = np.empty((len(positions), size, size, 3), np.uint8)
        frames[..., 0] = 255 * (clear + alpha) + rounding
        frames[..., 1] = frames[..., 2] = (255 * clear + rounding).astype(np.uint8)
        return frames

    def _resizer(self, size: int) -> np.ndarray:
        if size not in self._resizers:
            self._resizers[size] = resize_matrix(SIZE, size)
        return self._resizers[size]
