"""The one resize, shared by import, training and planning so that they all see the same pixels."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8
from torch import Tensor

MAX_STORED_SIZE = 224


def resize(images: UInt8[Tensor, "n h w 3"], height: int, width: int) -> UInt8[Tensor, "n height width 3"]:
    """Antialiased bilinear resizing. Give it CPU tensors, for which torch has a fast uint8 kernel."""
    if images.shape[1:3] == (height, width):
        return images
    planes = F.interpolate(images.permute(0, 3, 1, 2), (height, width), mode="bilinear", antialias=True)
    return planes.permute(0, 2, 3, 1).contiguous()


def resize_matrix(source: int, target: int) -> Float[np.ndarray, "source target"]:
    """`resize` along one axis, as a linear map."""
    identity = torch.eye(source)[None, None]
    return F.interpolate(identity, (source, target), mode="bilinear", antialias=True)[0, 0].numpy()


def shrink_to_store(images: UInt8[np.ndarray, "n h w 3"]) -> UInt8[np.ndarray, "n height width 3"]:
    """Keep the aspect ratio, and bring the longer side down to at most 224 px."""
    scale = MAX_STORED_SIZE / max(images.shape[1:3])
    if scale >= 1:
        return images
    height, width = (max(1, round(side * scale)) for side in images.shape[1:3])
    return resize(torch.tensor(images), height, width).numpy()
