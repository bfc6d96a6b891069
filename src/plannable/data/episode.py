"""An episode, its space of actions, and the four kinds of observation with the arrays that stand for them."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Shaped, UInt8

from plannable.runtime.errors import require

Kind = Literal["image", "sensors", "audio", "text"]

AUDIO_RATE = 16_000  # samples a second
MIN_AUDIO_SAMPLES = 128  # in a row; anything narrower holds features rather than sound
TEXT_BYTES = 1024  # text is stored as rows of UTF-8, padded with zeros


def is_image(row_shape: tuple[int, ...]) -> bool:
    return len(row_shape) == 3


def kind_of(name: str, row_shape: tuple[int, ...], dtype: np.dtype) -> Kind:
    """Tell that of a stored column. Vectors are stored as floats, so a row of bytes is text."""
    if is_image(row_shape):
        return "image"
    if dtype == np.uint8:
        return "text"
    return "audio" if "audio" in name.lower() and row_shape[0] >= MIN_AUDIO_SAMPLES else "sensors"


def words(name: str) -> set[str]:
    """Give the words of a column's name in lower case, however they are joined."""
    return set(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)))


def is_text(values: Any) -> bool:
    values = np.asarray(values)
    return values.dtype.kind in "UST" or (values.dtype == object and isinstance(values.flat[0], str | bytes))


def text_to_rows(texts: Any, name: str) -> UInt8[np.ndarray, "*batch bytes"]:
    texts = np.asarray(texts)
    encoded = [text if isinstance(text, bytes) else str(text).encode() for text in texts.flat]
    longest = max(map(len, encoded), default=0)
    require(longest <= TEXT_BYTES, f"'{name}' holds a text of {longest:,} bytes, but the limit is {TEXT_BYTES:,}.")
    return np.array(encoded, f"S{TEXT_BYTES}").view(np.uint8).reshape(*texts.shape, TEXT_BYTES)


def rows_to_text(rows: UInt8[np.ndarray, "n bytes"]) -> Shaped[np.ndarray, "n"]:
    return np.strings.decode(np.ascontiguousarray(rows).view(f"S{TEXT_BYTES}")[:, 0], "utf-8", "replace")


PIXELS = "pixels"  # the name of a dataset's camera, when it has just one
SENSORS = "sensors"  # and that of the vector that single numbers are joined into
REWARD = re.compile(r"(?i)\W*(next[\W_]?|step[\W_]?)?(rewards?|rew)\W*")  # the names of a column of rewards


@dataclass(frozen=True)
class Episode:
    """T + 1 observations and the T actions between them. Action t *leaves* observation t."""

    observations: Mapping[str, Shaped[np.ndarray, "frames ..."]]  # uint8 HWC images, vectors, sound or text
    actions: Float[np.ndarray, "frames-1 action"] | None = None  # a discrete action is its index; None is passive
    state: Float[np.ndarray, "frames state"] | None = None  # for probes; the model never observes it
    rewards: Float[np.ndarray, "frames-1"] | None = None  # one for each action
    task: str | None = None  # a sentence that its end achieves; the model never observes it
    terminated: bool | None = None  # whether the environment ended it, so that no more reward could follow

    @property
    def frames(self) -> int:
        return max((len(values) for values in self.observations.values() if not isinstance(values, str)), default=0)

    def key(self) -> str:
        """Give a name derived from the content, so that a copy in another dataset is recognised."""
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
    """Give a name that survives resizing and re-encoding, if the actions vary enough to tell episodes apart."""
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
        vars(self).update({name: tuple(np.ravel(getattr(self, name)).tolist()) for name in ("low", "high")})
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
