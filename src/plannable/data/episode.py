"""The records that every reader, environment and store agrees on."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float, Shaped

from plannable.data.modalities import is_text, text_to_rows
from plannable.runtime.errors import require

PIXELS = "pixels"  # the name of a dataset's camera, when it has just one
SENSORS = "sensors"  # and that of the vector that single numbers are joined into


@dataclass(frozen=True)
class Episode:
    """T + 1 observations and the T actions between them. Action t *leaves* observation t."""

    observations: Mapping[str, Shaped[np.ndarray, "frames ..."]]  # uint8 HWC images, vectors, sound or text
    actions: Float[np.ndarray, "frames-1 action"] | None = None  # a discrete action is its index; None is passive
    state: Float[np.ndarray, "frames state"] | None = None  # for probes; the model never observes it

    @property
    def frames(self) -> int:
        return max((len(values) for values in self.observations.values() if not isinstance(values, str)), default=0)

    def key(self) -> str:
        """A name derived from the content, so that a copy in another dataset is recognised."""
        digest = hashlib.blake2b(digest_size=8)
        for name, values in sorted(self.observations.items()):
            sample = values[[0, len(values) // 2, -1]]
            digest.update((text_to_rows(sample, name) if is_text(sample) else narrowed(sample)).tobytes())
        if self.actions is not None:
            digest.update(narrowed(self.actions).tobytes())
        return digest.hexdigest()


def narrowed(values: np.ndarray) -> np.ndarray:
    """Keys and checksums are those of float32 values, whichever precision a column is stored at."""
    return values.astype(np.float32) if values.dtype == np.float64 else values


def motion_key(actions: Float[np.ndarray, "steps action"]) -> str | None:
    """A name that survives resizing and re-encoding the frames, if the actions vary enough to tell episodes apart."""
    values = np.ascontiguousarray(actions, np.float32)
    changes = np.count_nonzero((values[1:200] != values[:-1][:199]).any(1))
    is_telling = changes >= (2 if (values[:200] % 1).any() else 12)
    return hashlib.blake2b(values.data, digest_size=8).hexdigest() if is_telling else None


@dataclass(frozen=True)
class ActionSpace:
    """The bounds of one raw action, or with `choices` the number of discrete actions."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    choices: int | None = None

    def __post_init__(self) -> None:
        require(
            len(self.low) == len(self.high) and np.less_equal(self.low, self.high).all(),
            f"The action bounds {self.low} to {self.high} do not form a box.",
        )

    @classmethod
    def discrete(cls, choices: int) -> "ActionSpace":
        return cls((0.0,), (choices - 1.0,), choices)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "ActionSpace":
        return cls(tuple(content["low"]), tuple(content["high"]), content["choices"])

    @property
    def width(self) -> int:
        """How many numbers the model sees per raw action. A discrete action is one-hot."""
        return self.choices or len(self.low)
