"""The one resize, shared by import, training and planning so that they all see the same pixels.

torch is imported on use, since most imports resize nothing.
"""

from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, UInt8

from plannable.runtime.errors import PlannableError, require

if TYPE_CHECKING:
    from torch import Tensor

MAX_STORED_SIZE = 224
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")
OVERSHOOT, DARKEST = 1.1, 20  # fractions whose largest lies between these are depths, say, and no image


def resize(images: "UInt8[Tensor, 'n h w 3']", height: int, width: int) -> "UInt8[Tensor, 'n height width 3']":
    """Resize bilinearly, with antialiasing. Give it CPU tensors, for which torch has a fast uint8 kernel."""
    import torch.nn.functional as F

    if images.shape[1:3] == (height, width):
        return images
    planes = F.interpolate(images.permute(0, 3, 1, 2), (height, width), mode="bilinear", antialias=True)
    return planes.permute(0, 2, 3, 1).contiguous()


def resize_matrix(source: int, target: int) -> Float[np.ndarray, "source target"]:
    """Express `resize` along one axis, as a linear map."""
    scale = source / target
    offsets = np.arange(source)[:, None] + 0.5 - (np.arange(target) + 0.5) * scale
    weights = np.maximum(1 - np.abs(offsets) / max(scale, 1), 0)
    return (weights / weights.sum(0)).astype(np.float32)


def fitted_size(height: int, width: int, longest: int = MAX_STORED_SIZE) -> tuple[int, int]:
    """Keep the aspect ratio, and bring the longer side down to at most `longest`."""
    scale = min(1.0, longest / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def shrink(images: UInt8[np.ndarray, "n h w 3"], longest: int = MAX_STORED_SIZE) -> UInt8[np.ndarray, "n _ _ 3"]:
    size = fitted_size(images.shape[1], images.shape[2], longest)
    if size == images.shape[1:3]:
        return images
    import torch

    return resize(torch.from_numpy(np.require(images, requirements=["C", "W"])), *size).numpy()


def resized(picture: UInt8[np.ndarray, "h w 3"], size: tuple[int, ...]) -> UInt8[np.ndarray, "_ _ 3"]:
    """Resize one picture where torch may be missing. At its own size, it is unchanged."""
    from PIL import Image

    return np.asarray(Image.fromarray(picture).resize((size[1], size[0]), Image.Resampling.BILINEAR))


def read_picture(path: str | PathLike[str]) -> UInt8[np.ndarray, "h w 3"]:
    """A photo is turned the way that its camera was held."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return np.array(ImageOps.exif_transpose(image).convert("RGB"))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise PlannableError(f"The picture {path} cannot be read ({error}).") from None


def picture_statistics(frames: UInt8[np.ndarray, "n h w 3"]) -> tuple[Float[np.ndarray, "n"], Float[np.ndarray, "n"]]:
    """Give each frame's contrast, and the correlation of neighbouring pixels.

    A dead camera lacks one, and noise the other.
    """
    rows = frames[:, :: max(1, frames.shape[1] // 16)].astype(np.float32)
    rows = rows.reshape(len(rows), -1, 3)
    rows -= (np.ones(rows.shape[1], np.float32) @ rows)[:, None] / rows.shape[1]
    flat = rows.reshape(len(rows), -1)
    power = np.vecdot(flat, flat)
    return np.sqrt(power / flat.shape[1]), np.where(power > 1, np.vecdot(flat[:, 3:], flat[:, :-3]) / (power + 1), 1)


def as_rgb_bytes(
    images: np.ndarray, name: str, channels: tuple[int, int] | None = None
) -> UInt8[np.ndarray, "n h w 3"]:
    """Accept floats in 0–255 or 0–1, channels first or last, and grey or opaque RGBA frames.

    Any other layout needs `channels` to say which to keep. The frames of a stack count as further channels.
    """
    if images.ndim == 3:
        images = images[..., None]
    if images.shape[-3] < min(images.shape[-2:]) and images.shape[-1] > 4:
        images = np.moveaxis(images, -3, -1)
    if images.ndim == 5:
        images = np.moveaxis(images, 1, -2).reshape(len(images), *images.shape[2:4], -1)
    if channels and images.shape[-1] not in (1, 3):
        images = images[..., slice(*channels)]
    if images.shape[-1] == 4 and (images[..., 3] == (1 if images.max() <= OVERSHOOT else 255)).all():
        images = images[..., :3]
    count = images.shape[-1]
    require(
        count in (1, 3),
        f"'{name}' has {count} channels, as a stack of frames or colour with depth does, but a camera has 1 or 3. Name "
        "those to keep, such as --channels "
        f"{'0 3' if count == 4 else f'{count - (1 if count % 3 else 3)} {count}'}, or "
        "leave it out with --observe.",
    )
    if images.dtype != np.uint8:
        low, high = images.min(), images.max()
        require(
            low >= 0 and high <= 255 and (high <= OVERSHOOT or high > DARKEST or not (images % 1).any()),
            f"'{name}' has values from {low} to {high}, but images lie in 0–255 or 0–1. "
            "Choose other columns with --observe.",
        )
        images = np.rint(np.minimum(images, 1) * 255 if high <= OVERSHOOT else images).astype(np.uint8)
    return images.repeat(3, -1) if images.shape[-1] == 1 else images
