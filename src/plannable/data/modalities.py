"""The four kinds of observation, and the arrays that stand for them."""

import re
from typing import Any, Literal

import numpy as np
from jaxtyping import Shaped, UInt8

from plannable.runtime.errors import require

Kind = Literal["image", "sensors", "audio", "text"]

AUDIO_RATE = 16_000  # samples a second
MIN_AUDIO_SAMPLES = 128  # in a row; anything narrower holds features rather than sound
TEXT_BYTES = 1024  # text is stored as rows of UTF-8, padded with zeros


def is_image(row_shape: tuple[int, ...]) -> bool:
    return len(row_shape) == 3


def kind_of(name: str, row_shape: tuple[int, ...], dtype: np.dtype) -> Kind:
    """Of a stored column. Vectors are stored as floats, so a row of bytes is text."""
    if is_image(row_shape):
        return "image"
    if dtype == np.uint8:
        return "text"
    return "audio" if "audio" in name.lower() and row_shape[0] >= MIN_AUDIO_SAMPLES else "sensors"


def words(name: str) -> set[str]:
    """The words of a column's name in lower case, however they are joined."""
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
