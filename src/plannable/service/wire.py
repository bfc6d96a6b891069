"""Arrays in JSON: nested lists for people, or base64 for speed. The client shares this, so it needs no torch."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from plannable.runtime.errors import PlannableError, require

MAX_AXES = 6


def packed(values: Any) -> dict[str, Any]:
    array = np.asarray(values)
    require(array.dtype.kind in "buif", f"An array of numbers is needed, not one of {array.dtype}.")
    dtype = "int64" if array.dtype.kind in "iu" else "float32"
    dtype = array.dtype.name if array.dtype in (np.uint8, np.float64) else dtype
    content = array.astype(np.dtype(dtype).newbyteorder("<"), copy=False).tobytes()
    return {"dtype": dtype, "shape": array.shape, "data": base64.b64encode(content).decode()}


def listed(values: Any) -> Any:
    """Write null for NaN and infinity, which JSON lacks."""
    array = np.asarray(values)
    return (np.where(np.isfinite(array), array, None) if array.dtype.kind == "f" else array).tolist()


def unpacked(dtype: str, shape: Any, data: str) -> np.ndarray:
    try:
        values = np.frombuffer(bytearray(base64.b64decode(data, validate=True)), np.dtype(dtype).newbyteorder("<"))
    except ValueError:
        raise PlannableError(f"An array's data is not base64 of {dtype} values.") from None
    require(values.size == math.prod(shape), f"An array has {values.size} values, but the shape {tuple(shape)}.")
    require(math.prod(filter(None, shape)) < 1 << 32, f"An array has the shape {tuple(shape)}, which is too large.")
    return values.reshape(shape)


def unpack_object(content: Mapping[str, Any]) -> Any:
    """This is a hook for `json.loads`."""
    return unpacked(**content) if content.keys() == {"dtype", "shape", "data"} else content
