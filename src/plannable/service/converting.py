"""From the bodies of requests to arrays, and from results to answers."""

import base64
import io
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from fastapi import Response
from PIL import Image

from plannable.data.episode import TEXT_BYTES
from plannable.data.observations import Inputs
from plannable.data.transitions import Trail
from plannable.policy.interface import Profile
from plannable.runtime.errors import PlannableError, require
from plannable.service.access import Limits, Refusal, at_most
from plannable.service.schemas import Packed, Picture, Query, Report, State
from plannable.service.wire import MAX_AXES, listed, packed, unpacked


def numbers(
    given: Packed | list[Any] | float, name: str, dtype: type = np.float32, may_lack: bool = False
) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            values = unpacked(**vars(given)) if isinstance(given, Packed) else given
            array: np.ndarray = np.asarray(values, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        cause = error if isinstance(error, PlannableError) else "It must be nested lists of numbers, of even lengths."
        raise PlannableError(f"'{name}' cannot be read. {cause}") from None
    require(
        array.ndim <= MAX_AXES and (np.isfinite(array) | (may_lack & np.isnan(array))).all(),
        f"'{name}' must be finite, with at most {MAX_AXES} axes.",
    )
    return array


def trail_of(given: State | Report, profile: Profile) -> Trail:
    latents = numbers(given.latents, "latents")
    require(latents.ndim >= 2, f"latents must have the shape (..., frames, {profile.latent}), not {latents.shape}.")
    actions = None if given.actions is None else numbers(given.actions, "actions")
    if actions is None or not actions.size:
        actions = np.zeros((*latents.shape[:-2], 0, profile.action_block, len(profile.space.low)), np.float32)
    return Trail(latents, actions)


def decoded(observations: list[Any], inputs: Inputs, limits: Limits) -> list[dict[str, Any]]:
    """Give each as arrays by name. A bare one is of the first camera."""
    names, pictures = list(inputs.shapes), _Pictures(limits.image_pixels)
    default = next((name for name in names if inputs.kinds[name] == "image"), names[0])
    aliases = {
        x.keys[0]: name for name, x in inputs.schema.fields.items() if len(x.keys) == 1 and x.keys[0] not in names
    }

    def modality(name: str, given: Any) -> np.ndarray:
        name = aliases.get(name, name)
        require(name in names, f"The observation has '{name}', but this model takes {names}.")
        if isinstance(given, Picture):
            return pictures.decode(given, name)
        if inputs.kinds[name] == "text":
            return _texts(given, name, limits.batch)
        require(not isinstance(given, str), f"""'{name}' must be an array, or for a picture {{"image": BASE64}}.""")
        return _pixels(given, name) if inputs.kinds[name] == "image" else numbers(given, name, np.float64)

    named = (each if isinstance(each, Mapping) else {default: each} for each in observations)
    return [
        {
            aliases.get(name, name): modality(name, given)
            for name, given in each.items()
            if name not in inputs.schema.unused
        }
        for each in named
    ]


class _Pictures:
    """Those of one request. Each counts against the limit by its header, before it is decoded."""

    def __init__(self, limit: int) -> None:
        self._limit, self._pixels = limit, 0

    def decode(self, given: Picture, name: str) -> np.ndarray:
        try:
            image = Image.open(io.BytesIO(base64.b64decode(given.image, validate=True)), formats=("PNG", "JPEG"))
            self._pixels += math.prod(image.size)
            at_most(self._pixels, self._limit, "pixels")
            return np.array(image.convert("RGB"))
        except Refusal:
            raise
        except Image.DecompressionBombError:
            raise Refusal(413, f"'{name}' has far more pixels than the limit of {self._limit:,}.") from None
        except OSError, ValueError, SyntaxError:
            raise PlannableError(f"'{name}' is no whole PNG or JPEG in base64.") from None


def _texts(given: Any, name: str, most: int) -> np.ndarray:
    texts = [given] if isinstance(given, str) else given
    is_text = isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)
    require(is_text, f"'{name}' must be text, or a list of texts.")
    at_most(len(texts), most, "texts")
    at_most(max(map(len, texts)), TEXT_BYTES, "characters in one text")
    return np.array(given)


def _pixels(given: Packed | list[Any], name: str) -> np.ndarray:
    array = unpacked(**vars(given)) if isinstance(given, Packed) else numbers(given, name)
    fits = array.dtype == np.uint8 or ((array >= 0) & (array <= 255) & (array % 1 == 0)).all()
    require(fits, f"'{name}' must hold whole numbers from 0 to 255.")
    return array.astype(np.uint8, copy=False)


def answer(content: Any, query: Query) -> Response:
    def plain(value: Any) -> Any:
        array = value.cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
        return packed(array) if query.packed and array.ndim and array.dtype.kind in "uif" else listed(array)

    return Response(json.dumps(content, default=plain), media_type="application/json")
