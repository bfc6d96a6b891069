"""Check what users pass in, and turn it into tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from plannable.data.episode import ActionSpace, is_image
from plannable.runtime.errors import PlannableError, require

Observation = Any
"""An HWC uint8 image of any size, a vector, or a dict of them by name. Leading axes form a batch."""


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError):
        raise PlannableError(f"The {name} must be an array of numbers, not {type(values).__name__}.") from None


def checked_observation(
    observation: Observation, modalities: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, Tensor], torch.Size]:
    """Each modality with one batch axis, and the batch shape that it came with."""
    names = list(modalities)
    if not isinstance(observation, Mapping):
        require(len(names) == 1, f"This model observes {names}: pass a dict with those keys.")
        observation = {names[0]: observation}
    flat, batches = {}, set()
    for name, shape in modalities.items():
        require(name in observation, f"The observation has {list(observation)}, but this model needs {names}.")
        values = as_tensor(observation[name], f"observation '{name}'")
        if is_image(shape):
            wanted = "a uint8 image of shape (height, width, 3)"
            fits = values.dtype == torch.uint8 and values.ndim >= 3 and values.shape[-1] == 3
        else:
            wanted = f"{shape[0]} finite numbers"
            fits = values.shape[-1:] == shape and bool(values.isfinite().all())
        require(fits and values.numel(), f"'{name}' must be {wanted}, but is {values.dtype} {tuple(values.shape)}.")
        batches.add(values.shape[: -len(shape)])
        flat[name] = values.reshape(-1, *values.shape[-len(shape) :])
    require(len(batches) == 1, f"The modalities have different leading axes: {sorted(map(tuple, batches))}.")
    return flat, batches.pop()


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
