"""Columns as Arrow holds them, and frames as JPEG or PNG files hold them."""

import io
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from plannable.data.episode import words
from plannable.data.readers.source import FRAMES_PER_BLOCK, Feature
from plannable.runtime.errors import require


def image_blocks(files: Iterable[Any]) -> Iterator[np.ndarray]:
    remaining = iter(files)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        while block := list(islice(remaining, FRAMES_PER_BLOCK)):
            yield np.stack(list(pool.map(_decoded, block)))


def _decoded(file: Any) -> np.ndarray:
    image = Image.open(io.BytesIO(file), formats=("JPEG", "PNG", "WEBP"))
    require(
        not image.mode.startswith(("I", "F")), "it has 16-bit frames, such as depth. Leave them out with --observe."
    )
    return np.asarray(image if image.mode in ("RGB", "RGBA") else image.convert("RGB"))


def arrow_blocks(column: Any, name: str) -> Iterator[np.ndarray]:
    """Read numbers, nested lists of numbers, text, or encoded images. A null number becomes NaN."""
    import pyarrow as pa
    import pyarrow.compute as pc

    array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_floating(array.type):  # a table has many of these, each read once an episode
        yield array.to_numpy(zero_copy_only=False)
        return
    if pa.types.is_temporal(array.type):
        ticks = array.cast(pa.time64("ns") if pa.types.is_time(array.type) else array.type)
        per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[ticks.type.unit]
        yield ticks.cast(pa.int64()).to_numpy(zero_copy_only=False) / per_second
        return
    if pa.types.is_struct(array.type):
        array = array.field("bytes")
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    shape = [len(array)]
    while pa.types.is_nested(array.type):
        lengths = pc.list_value_length(array).drop_null().unique().to_pylist()
        require(len(lengths) == 1, f"the rows of '{name}' have different lengths: {sorted(lengths)[:5]}.")
        shape.append(lengths[0])
        array = array.fill_null([None] * lengths[0]).flatten() if array.null_count else array.flatten()
    if pa.types.is_binary(array.type) or pa.types.is_large_binary(array.type):
        require(not array.null_count, f"'{name}' lacks the bytes of {array.null_count} images.")
        yield from image_blocks(value.as_buffer() for value in array)
    elif pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        yield np.array(array.fill_null("").to_pylist())
    else:
        numbers = array.cast(pa.float64()) if array.null_count or pa.types.is_decimal(array.type) else array
        yield numbers.to_numpy(zero_copy_only=False).reshape(shape)


def arrow_features(first_row: Any) -> dict[str, Feature]:
    """Describe the columns that could be used: days, maps and the like are left out."""
    import pyarrow as pa

    features: dict[str, Feature] = {}
    for name in first_row.column_names:
        kind = first_row[name].type
        if pa.types.is_temporal(kind):
            features |= {name: Feature("numbers", is_seconds=True)} if hasattr(kind, "unit") else {}
        elif not pa.types.is_map(kind) and (not pa.types.is_struct(kind) or "bytes" in kind.names):
            if "depth" in words(name) and not pa.types.is_primitive(kind):  # whose frames may not decode
                features[name] = Feature("depth")
            else:
                values = next(arrow_blocks(first_row[name], name))
                features[name] = Feature.of(name, values.shape[1:], values.dtype)
    return features
