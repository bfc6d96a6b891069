"""What a camera's pictures look like at a glance, which shows up one that is upside down or of another scene."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

CELLS = 8  # along each side of a thumbnail


class Appearance(nn.Module):
    """Measures the Mahalanobis distance of a thumbnail, in which a small object counts for next to nothing."""

    mean: Tensor
    whitening: Tensor  # scaled so that the limit lies at 1

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(3 * CELLS**2))
        self.register_buffer("whitening", torch.zeros(3 * CELLS**2, 3 * CELLS**2))

    def calibrate(self, seen: Tensor, unseen: Tensor, floor: float, margin: float) -> None:
        """Fit it to some thumbnails, and put the limit at `margin` times the distance of those of other episodes.

        No direction counts as varying by less than `floor`, and no distance below that of one floor in each is far.
        """
        variances, axes = (x.to(seen) for x in torch.linalg.eigh(seen.cpu().double().T.cov()))
        self.mean.copy_(seen.mean(0))
        self.whitening.copy_(axes * (variances.clamp_min(0) + floor**2).rsqrt())
        self.whitening /= (margin * self(torch.cat([seen, unseen])).quantile(0.99)).clamp_min(1)

    def forward(self, thumbnails: Float[Tensor, "n values"]) -> Float[Tensor, "n"]:
        with torch.autocast(thumbnails.device.type, enabled=False):
            return ((thumbnails - self.mean) @ self.whitening).square().mean(1).sqrt()


def thumbnail(pictures: Float[Tensor, "n h w 3"]) -> Float[Tensor, "n values"]:
    stride = [side // CELLS for side in pictures.shape[1:3]]
    return F.avg_pool2d(pictures.permute(0, 3, 1, 2), stride)[..., :CELLS, :CELLS].flatten(1).float()
