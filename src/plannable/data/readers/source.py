"""What a reader offers, and how its columns become observations, actions and a logged state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from plannable.data.episode import is_image
from plannable.runtime.errors import require


@dataclass(frozen=True)
class Source:
    """A foreign dataset whose columns all have one row per frame."""

    format: str
    shapes: Mapping[str, tuple[int, ...]]  # of one row, by column
    lengths: Sequence[int]  # frames, by episode
    read: Callable[[int, str], np.ndarray]  # one column of one episode, with images as stored


@dataclass(frozen=True)
class ColumnChoice:
    """Which columns to use. Whatever is left unset is chosen from the names and shapes."""

    observe: tuple[str, ...] = ()
    """Columns that the model observes. By default every camera, or with no camera every vector."""
    action: str | None = None
    """The column of actions."""
    state: str | None = None
    """A column of true state, kept for probes only."""
    relative_to: str | None = None
    """Store actions minus the leading values of this column, for actions that are absolute targets."""

    def resolve(self, source: Source) -> "ColumnChoice":
        shapes = source.shapes
        for name in (*self.observe, self.action, self.state, self.relative_to):
            require(name is None or name in shapes, f"There is no column '{name}'. Choose from {list(shapes)}.")
        action = self.action or _named(shapes, "action", "actions")
        cameras = tuple(name for name, shape in shapes.items() if is_image(shape))
        observe = self.observe or cameras or tuple(name for name in shapes if name != action)
        require(observe, f"Nothing to observe among the columns {list(shapes)}.")
        if self.relative_to:
            require(
                action and np.prod(shapes[self.relative_to]) >= np.prod(shapes[action]),
                f"--relative-to needs an action column that is no wider than '{self.relative_to}'.",
            )
        return ColumnChoice(observe, action, self.state or _named(shapes, "state", "states"), self.relative_to)


def _named(shapes: Mapping[str, object], *names: str) -> str | None:
    return next((name for name in shapes if name.lower() in names), None)
