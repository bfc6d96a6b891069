"""Observations to one latent: a branch per modality, and a projector over their features.

A missing modality's features are filled in from the others', so its latent lies in the same space.
"""

from collections.abc import Mapping

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn

from plannable.model import branches
from plannable.model.config import ModelConfig
from plannable.model.layers import Projector, mlp

Present = Bool[Tensor, "n modalities"]


class Encoder(nn.Module):
    owners: Tensor  # the modality of each feature

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.named: Mapping[str, branches.Branch] = {name: _branch(name, config) for name in config.modalities}
        self.branches = nn.ModuleList(self.named.values())  # by position, since names may hold dots
        widths = torch.tensor([branch.features for branch in self.named.values()])
        self.register_buffer("owners", torch.repeat_interleave(widths), persistent=False)
        features = len(self.owners)
        self.projector = Projector(features, config.projector, config.latent)
        self.filler = mlp(features + len(widths), 256, 256, features) if config.fills else None

    def forward(self, *prepared: Shaped[Tensor, "n ..."], present: Present | None = None) -> Float[Tensor, "n latent"]:
        """An empty input is a modality that every row lacks. `present` says so row by row."""
        features = self.features(*prepared)
        if present is None and not all(map(len, prepared)):
            present = torch.stack([self.owners.new_full((len(features),), len(x)) > 0 for x in prepared], 1)
        return self.fuse(features, present)

    def features(self, *prepared: Shaped[Tensor, "n ..."]) -> Float[Tensor, "n features"]:
        rows = max(map(len, prepared))
        parts = [
            branch(x) if len(x) else torch.zeros(rows, branch.features, device=self.owners.device)
            for branch, x in zip(self.named.values(), prepared, strict=True)
        ]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def fuse(self, features: Float[Tensor, "n features"], present: Present | None) -> Float[Tensor, "n latent"]:
        if present is not None and self.filler is not None:
            features = torch.where(present[:, self.owners], features, self.fill(features, present))
        return self.projector(features).float()

    def fill(self, features: Float[Tensor, "n features"], present: Present) -> Float[Tensor, "n features"]:
        """What the modalities that are present say of all the features."""
        assert self.filler is not None
        return self.filler(torch.cat([features * present[:, self.owners], present], -1))


def some_of(present: Present) -> Present:
    """A random subset of each row's modalities, never an empty one."""
    draws = torch.rand_like(present, dtype=torch.float32) * present
    return present & ((draws > 0.75) | (draws == draws.amax(1, keepdim=True)))


def _branch(name: str, config: ModelConfig) -> branches.Branch:
    size = config.modalities[name][0]
    match config.kind(name), config.encoder:
        case "audio", _:
            return branches.AudioBranch()
        case "text", _:
            return branches.TextBranch(config.sentence_encoder, config.sentence_width)
        case "sensors", _:
            return branches.SensorBranch(size, offset=config.offsets.get(name, ()))
        case "image", "conv":
            return branches.ConvBranch(size, config.channels, config.edges)
    return (branches.ViTBranch if config.encoder == "vit" else branches.DinoBranch)(size, config.vit)
