"""The interface of one modality's encoder, and the projector that makes one latent from all of them.

A missing modality's features are filled in from the others', so its latent lies in the same space.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Float, Int, Shaped, UInt8
from torch import Tensor, nn

from plannable.data.corpus import Corpus
from plannable.data.images import resize
from plannable.model.layers import Projector, mlp
from plannable.model.recipe import ENCODERS, ModelConfig, Options, Recipe, Registry, changed

Present = Bool[Tensor, "n modalities"]
Shape = tuple[int, ...]
DOUBTFUL = 0.25  # the novelty from which a modality is out of distribution, however familiar the others are
REGISTERED = Registry["type[Encoder]"]("encoder")


@dataclass(frozen=True)
class Window:
    """One modality's part of a training batch. At least three frames lie a chunk apart, and the last may come later."""

    prepared: Shaped[Tensor, "n frames ..."]  # before augmentation
    offsets: Int[Tensor, "n frames 2"]  # of the augmentation
    features: Float[Tensor, "n frames features"]
    latents: Float[Tensor, "n frames latent"]  # whose gradient stops at the features
    chunks: Float[Tensor, "n frames-1 chunk"]
    present: Bool[Tensor, "n"]  # whether the episode has this modality
    is_active: Bool[Tensor, "n"]  # and whether it has actions


class Encoder(nn.Module):
    """Turns one modality into features. A subclass with a `name` can be chosen in a recipe.

    It first prepares its input, with nothing that training changes, so that training can cache the result.
    """

    name: ClassVar[str] = ""
    is_heavy: ClassVar[bool] = False  # whether it is worth running in bfloat16
    notices_novelty: ClassVar[bool] = False  # whether it defines `with_novelty`
    exact: int = 0  # its last features, which enter the latent unchanged
    features: int

    class Settings(Options):
        """Its fields are saved with the model."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            REGISTERED.add(cls.name, cls)

    def __init__(self, shape: Shape, settings: Any) -> None:
        super().__init__()
        self.shape, self.settings = shape, settings

    @classmethod
    def configure(cls, settings: Any, corpus: Corpus, modality: str, recipe: Recipe) -> tuple[Shape, Any]:
        """Return the shape of a row as the model takes it, and the settings with all that the data decides."""
        return corpus.observations[modality].row_shape, settings

    def load_pretrained(self) -> None:
        """Take the weights that a new model starts from."""

    def prepare(self, raw: Shaped[Tensor, "n ..."]) -> Shaped[Tensor, "n ..."]:
        """Turn what the user gave, on the CPU, into what `forward` takes."""
        return raw.float()

    def restore(self, prepared: Tensor) -> Tensor:
        """Turn prepared sensor readings back into the user's own units."""
        return prepared

    def adapt(self, sample: Callable[[], Tensor]) -> None:
        """Take input statistics from a sample of the prepared training data."""

    def calibrate(self, sample: Callable[[], Tensor], unseen: Callable[[], Tensor]) -> None:
        """Learn what is usual from samples of the prepared training and held-out data, once the weights are final."""

    def with_novelty(self, prepared: Tensor) -> tuple[Float[Tensor, "n features"], Float[Tensor, "n"] | float]:
        """Give the features, and how unlike the training data each row is: 0 if it is usual, and 1 if far outside."""
        return self(prepared), 0.0

    def augment(self, prepared: Tensor, offsets: Int[Tensor, "n 2"]) -> Tensor:
        """Vary a training batch. A picture is seen from so many pixels further down and to the right."""
        return prepared

    def reconstruction_head(self, config: ModelConfig) -> nn.Module | None:
        """Make the module that maps latents and prepared rows to this modality's own loss, one value a row."""
        return None

    def window_losses(self, config: ModelConfig) -> nn.Module | None:
        """Make the module that maps a `Window` to named losses, if this modality has any that span time."""
        return None

    def compilable(self) -> Iterable[nn.Module]:
        """List the layers that are worth compiling for training on a GPU."""
        return ()


class ImageEncoder(Encoder):
    """Takes frames of bytes, of its own shape, to which it resizes any others."""

    def prepare(self, raw: UInt8[Tensor, "n h w 3"]) -> Shaped[Tensor, "n ..."]:
        return resize(raw, *self.shape[:2])

    def augment(self, prepared: Tensor, offsets: Int[Tensor, "n 2"]) -> Tensor:
        return shifted(prepared, offsets)


def shifted(images: UInt8[Tensor, "n h w 3"], offsets: Int[Tensor, "n 2"]) -> UInt8[Tensor, "n h w 3"]:
    """This is the augmentation of DrQ (Kostrikov et al., 2021). Edges wrap round, so that it is a copy of bytes."""
    count, height, width, channels = images.shape
    size = height * width * channels
    starts = (offsets[:, 0] * width + offsets[:, 1]) * channels % size
    starts += torch.arange(count, device=images.device) * 2 * size
    return images.flatten(1).repeat(1, 2).flatten().unfold(0, size, 1)[starts].view_as(images)


def chosen(entry: Mapping[str, Any]) -> tuple[type[Encoder], Any]:
    """Look up the class and the settings that an entry of a recipe or a configuration names."""
    kind = REGISTERED[entry.get("name", "")]
    return kind, changed(kind.Settings(), {key: x for key, x in entry.items() if key != "name"}, f".{kind.name}")


class ObservationEncoder(nn.Module):
    """A narrow latent maps any input to some familiar state, even a frame of noise.

    So under `novelty`, its last value is kept at zero for usual inputs, and takes others away from all known latents.
    """

    owners: Tensor  # the modality of each feature
    exact: Tensor  # the features that are the latent's first values

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.named: dict[str, Encoder] = {}
        for name, shape in config.modalities.items():
            kind, settings = chosen(config.encoders.get(name) or {"name": ENCODERS[config.kind(name)]})
            self.named[name] = kind(shape, settings)
        self.branches = nn.ModuleList(self.named.values())  # by position, since names may hold dots
        widths = torch.tensor([branch.features for branch in self.named.values()])
        self.register_buffer("owners", torch.repeat_interleave(widths), persistent=False)
        features = len(self.owners)
        exact = [
            index
            for branch, end in zip(self.named.values(), widths.cumsum(0).tolist(), strict=True)
            for index in range(end - branch.exact, end)
        ]
        self.register_buffer("exact", torch.tensor(exact, dtype=torch.long), persistent=False)
        self.has_novelty = config.novelty
        self.projector = Projector(features, config.projector, config.latent - config.novelty - len(exact))
        self.filler = mlp(features + len(widths), 256, 256, features) if config.fills else None

    def forward(self, *prepared: Shaped[Tensor, "n ..."], present: Present | None = None) -> Float[Tensor, "n latent"]:
        """An empty input is a modality that every row lacks. `present` says so row by row."""
        found = [
            x.with_novelty(rows) if len(rows) else (None, 0.0)
            for x, rows in zip(self.named.values(), prepared, strict=True)
        ]
        features = self._joined([part for part, _ in found])
        if present is None and not all(map(len, prepared)):
            present = torch.stack([self.owners.new_full((len(features),), len(x)) > 0 for x in prepared], 1)
        latents = self.fuse(features, present)
        for index, (_, novelty) in enumerate(found if self.has_novelty else ()):
            latents[:, -1] += latents.shape[1] ** 0.5 * novelty * (1 if present is None else present[:, index])
        return latents

    def features(self, *prepared: Shaped[Tensor, "n ..."]) -> Float[Tensor, "n features"]:
        return self._joined(
            [x(rows) if len(rows) else None for x, rows in zip(self.named.values(), prepared, strict=True)]
        )

    def _joined(self, found: list[Tensor | None]) -> Float[Tensor, "n features"]:
        rows = max(len(x) for x in found if x is not None)
        parts = [
            torch.zeros(rows, branch.features, device=self.owners.device) if x is None else x
            for branch, x in zip(self.named.values(), found, strict=True)
        ]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]

    def fuse(self, features: Float[Tensor, "n features"], present: Present | None) -> Float[Tensor, "n latent"]:
        if present is not None and self.filler is not None:
            features = torch.where(present[:, self.owners], features, self.fill(features, present))
        latents = self.projector(features).float()
        if len(self.exact):
            latents = torch.cat([features[:, self.exact].float(), latents], 1)
        return nn.functional.pad(latents, (0, 1)) if self.has_novelty else latents

    def fill(self, features: Float[Tensor, "n features"], present: Present) -> Float[Tensor, "n features"]:
        """Give what the modalities that are present say of all the features."""
        assert self.filler is not None
        return self.filler(torch.cat([features * present[:, self.owners], present], -1))


def some_of(present: Present) -> Present:
    """Give a random subset of each row's modalities, never an empty one."""
    draws = torch.rand_like(present, dtype=torch.float32) * present
    return present & ((draws > 0.75) | (draws == draws.amax(1, keepdim=True)))
