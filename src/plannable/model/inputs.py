"""Check what users pass in, and turn it into tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from plannable.data.episode import ActionSpace
from plannable.data.modalities import MIN_AUDIO_SAMPLES, is_text, text_to_rows
from plannable.model.config import ModelConfig
from plannable.runtime.errors import PlannableError, require

Observation = Any
"""An HWC uint8 image of any size, a vector, a sound, a text, or a dict of them by name. Leading axes form a batch."""


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError):
        raise PlannableError(f"The {name} must be an array of numbers, not {type(values).__name__}.") from None


def checked_observation(observation: Observation, config: ModelConfig) -> tuple[dict[str, Tensor], torch.Size]:
    """Each modality that is given, with one batch axis, and the batch shape that it came with."""
    names = list(config.modalities)
    if not isinstance(observation, Mapping):
        cameras = [name for name in names if config.kind(name) == "image" and config.fills]
        meant = names if len(names) == 1 else cameras
        require(len(meant) == 1, f"This model observes {names}: pass a dict with those keys.")
        observation = {meant[0]: observation}
    given = [name for name in names if observation.get(name) is not None]
    unknown = [name for name in observation if name not in names]
    require(
        given == names or (config.fills and given and not unknown),  # a misspelt name must not pass for a missing one
        f"The observation has {list(observation)}, but this model {'takes' if config.fills else 'needs'} {names}.",
    )
    rows = {name: _checked_modality(name, observation[name], config) for name in given}
    batches = {name: values.shape[: -len(config.modalities[name])] for name, values in rows.items()}
    shapes = {batch for name, batch in batches.items() if batch or name not in config.text} or {torch.Size()}
    require(len(shapes) == 1, f"The modalities have different leading axes: {sorted(map(tuple, shapes))}.")
    batch = shapes.pop()  # one text may stand for the whole batch
    row_shapes = {name: values.shape[len(batches[name]) :] for name, values in rows.items()}
    return {n: x.expand(*batch, *row_shapes[n]).reshape(-1, *row_shapes[n]) for n, x in rows.items()}, batch


def _checked_modality(name: str, given: Any, config: ModelConfig) -> Tensor:
    kind, shape = config.kind(name), config.modalities[name]
    if kind == "text":
        require(is_text(given), f"'{name}' must be text, but is {type(given).__name__}.")
        return torch.from_numpy(text_to_rows(given, name))
    values = as_tensor(given, f"observation '{name}'")
    if kind == "image":
        wanted = "a uint8 image of shape (height, width, 3)"
        fits = values.dtype == torch.uint8 and values.ndim >= 3 and values.shape[-1] == 3
    else:
        wanted = f"at least {MIN_AUDIO_SAMPLES} finite samples" if kind == "audio" else f"{shape[0]} finite numbers"
        sized = values.shape[-1:] >= (MIN_AUDIO_SAMPLES,) if kind == "audio" else values.shape[-1:] == shape
        fits = sized and bool(values.float().isfinite().all())
    require(fits and values.numel(), f"'{name}' must be {wanted}, but is {values.dtype} {tuple(values.shape)}.")
    return values


def checked_actions(actions: Any, space: ActionSpace, block: int) -> Float[Tensor, "*batch steps action"]:
    """Whole chunks of raw actions. Discrete ones may come as bare indices."""
    values = as_tensor(actions, "actions").float()
    if space.choices and (values.ndim == 1 or values.shape[-1:] != (1,)):
        values = values[..., None]
    width = len(space.low)
    require(
        values.ndim >= 2 and values.shape[-1] == width and values.numel() and values.shape[-2] % block == 0,
        f"Actions must have the shape (chunks * {block}, {width}), but have {tuple(values.shape)}.",
    )
    require(values.isfinite().all(), "The actions hold NaN or infinity.")
    if space.choices:
        known = torch.isin(values, torch.arange(space.choices).to(values))
        require(known.all(), f"Discrete actions must be whole numbers from 0 to {space.choices - 1}.")
    return values


def check_broadcast(state: torch.Size, other: torch.Size, name: str) -> None:
    """A state's batch axes come first, and further axes of `other` are alternatives for each state."""
    require(
        all(a == b or 1 in (a, b) for a, b in zip(state, other, strict=False)),
        f"The state has the batch shape {tuple(state)}, which does not lead that of the {name}, {tuple(other)}.",
    )
