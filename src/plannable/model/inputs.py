"""Check the actions that users pass in, and turn it into tensors."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from plannable.data.episode import ActionSpace
from plannable.runtime.errors import PlannableError, require


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError):
        raise PlannableError(f"The {name} must be an array of numbers, not {type(values).__name__}.") from None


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
