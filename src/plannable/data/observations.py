"""Check an observation as a robot gives it, under the model's names or those of its recordings. It needs no torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from plannable.data.episode import MIN_AUDIO_SAMPLES, Kind, is_text
from plannable.data.images import resized
from plannable.data.schema import Field, Schema
from plannable.runtime.errors import PlannableError, require

Observation = Any
"""An HWC uint8 image of any size, a vector, a sound, a text, or a dict of them by name. Leading axes form a batch."""

Seen = dict[str, np.ndarray]
"""A checked observation: each modality that is given, with one batch axis."""


@dataclass(frozen=True)
class Inputs:
    """What a model observes."""

    shapes: Mapping[str, tuple[int, ...]]  # of one row, by modality
    kinds: Mapping[str, Kind]
    fills: bool  # whether it can do without some of them
    schema: Schema

    def named(self, observation: Observation) -> dict[str, Any]:
        """Give the modalities that are given, under the model's names. Other entries may come along."""
        names = list(self.shapes)
        if not isinstance(observation, Mapping):
            meant = names if len(names) == 1 else [name for name in names if self.kinds[name] == "image" and self.fills]
            require(len(meant) == 1, f"This model observes {names}: pass a dict with those keys.")
            return {meant[0]: observation}
        entries, found = flattened(observation), {}
        known = {*names, *(key for each in self.schema.unused for key in (each, each.partition("/")[2]))}
        for name in names:
            field = self.schema.fields.get(name, Field())
            short = tuple(key.removeprefix("observations/") for key in field.keys)  # as Minari's environment has them
            for keys in filter(None, [(name,), field.keys, short, field.names]):
                if name not in found and all(entries.get(key) is not None for key in keys):
                    parts = [entries[key] for key in keys]
                    is_whole = len(keys) == 1 and (
                        keys[0] == name or self.shapes[name] != (1,) or np.shape(parts[0])[-1:] == (1,)
                    )
                    found[name] = parts[0] if is_whole else np.stack([_array(x, name) for x in parts], -1)
                    known.update(keys)
        require(  # a misspelt name must not pass for a missing one
            len(found) == len(names) or (self.fills and found and known >= entries.keys()),
            f"The observation has {list(entries)}, but this model {'takes' if self.fills else 'needs'} {names}.",
        )
        return found

    def checked(self, observation: Observation, must_be_finite: bool = True) -> tuple[Seen, tuple[int, ...]]:
        """Give the observation, and the batch shape that it came with. One text may stand for a whole batch."""
        rows = {name: self._checked(name, given, must_be_finite) for name, given in self.named(observation).items()}
        own = {name: {"image": 3, "text": 0}.get(self.kinds[name], 1) for name in rows}
        batches = {name: values.shape[: values.ndim - own[name]] for name, values in rows.items()}
        shapes = {batch for name, batch in batches.items() if batch or own[name]} or {()}
        require(len(shapes) == 1, f"The modalities have different leading axes: {sorted(shapes)}.")
        batch = shapes.pop()
        rows |= {name: np.broadcast_to(values, batch) for name, values in rows.items() if not own[name]}
        return {name: x.reshape(math.prod(batch), *x.shape[len(batch) :]) for name, x in rows.items()}, batch

    def stacked(self, name: str, rows: Sequence[Any]) -> np.ndarray:
        """Give one modality of several observations on a new last batch axis. Pictures take the first one's size."""
        checked = [self._checked(name, row, must_be_finite=True) for row in rows]
        if self.kinds[name] == "image" and all(x.ndim == 3 for x in checked):
            checked = [resized(x, checked[0].shape[:2]) for x in checked]
        require(len({x.shape for x in checked}) == 1, f"The examples of '{name}' have different shapes.")
        return np.stack(checked, {"image": -4, "text": -1}.get(self.kinds[name], -2))

    def _checked(self, name: str, given: Any, must_be_finite: bool) -> np.ndarray:
        kind, shape = self.kinds[name], self.shapes[name]
        if kind == "text":
            require(is_text(given), f"'{name}' must be text, but is {type(given).__name__}.")
            return np.asarray(given)
        values = _array(given, name)
        if kind == "image":
            wanted = "a uint8 image of shape (height, width, 3)"
            fits = values.dtype == np.uint8 and values.ndim >= 3 and values.shape[-1] == 3
        elif kind == "audio":
            wanted, fits = f"at least {MIN_AUDIO_SAMPLES} finite samples", values.shape[-1:] >= (MIN_AUDIO_SAMPLES,)
        else:
            for axes in range(values.ndim + 1):  # a single number, or an array of readings such as touch
                if (
                    values.shape[-1:] != shape
                    and math.prod(values.shape[values.ndim - axes :]) == shape[0]
                    and (axes or not values.ndim)
                ):
                    values = values.reshape(*values.shape[: values.ndim - axes], -1)
                    break
            wanted, fits = f"{shape[0]} finite numbers", values.shape[-1:] == shape
        fits = fits and (kind == "image" or not must_be_finite or bool((np.abs(values) < 3e38).all()))
        require(fits and values.size, f"'{name}' must be {wanted}, but is {values.dtype} {values.shape}.")
        return values


def flattened(entries: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts give names such as `arm/joints`."""
    flat: dict[str, Any] = {}
    for key, value in entries.items():
        flat |= flattened(value, f"{prefix}{key}/") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def _array(given: Any, name: str) -> np.ndarray:
    try:
        if hasattr(given, "detach"):  # a tensor, on any device and of any precision
            given = (given.float() if given.is_floating_point() and given.element_size() < 4 else given).detach().cpu()
        values = np.asarray(given)
    except TypeError, ValueError:
        values = np.empty(0, object)
    if values.dtype.kind not in "buif":
        raise PlannableError(f"The observation '{name}' must be an array of numbers, not {type(given).__name__}.")
    return values
