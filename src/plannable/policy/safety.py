"""What stands between a plan and a robot: limits on its commands, and a watch on its sensors. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from plannable.data.episode import ActionSpace
from plannable.data.images import picture_statistics
from plannable.data.observations import Seen
from plannable.data.schema import ActionDimension, Field, Schema
from plannable.model.recipe import Safety
from plannable.runtime.errors import require

Commands = Float[np.ndarray, "*batch action"]
Faults = dict[str, Bool[np.ndarray, "n"]]
"""The rows that have each fault, under a sentence that describes it."""


@dataclass(frozen=True)
class CommandLimits:
    """How far a command may change in one step, and which command holds still. NaN stands for one that is not known."""

    space: ActionSpace
    dimensions: Sequence[ActionDimension]
    max_change: Float[np.ndarray, "*#batch action"]
    rest: Float[np.ndarray, "action"]
    can_rest: bool  # false if every choice moves the robot

    @classmethod
    def of(cls, space: ActionSpace, schema: Schema) -> "CommandLimits":
        dimensions = schema.actions or (ActionDimension(),) * len(space.low)
        logged = [x.max_change if x.kind == "absolute" else x.max_change or None for x in dimensions]
        max_change = np.array([np.inf if change is None else change for change in logged])
        rest = np.array([x.rest for x in dimensions], np.float32)
        return cls(space, dimensions, max_change, rest, all(x.can_rest for x in dimensions))

    def tightened(self, max_change: Any = None, rest: Any = None) -> "CommandLimits":
        """Add the user's own limit, where that is smaller, and the user's own action of rest."""
        space, limits = self.space, self
        if max_change is not None:
            require(
                np.shape(max_change)[-1:] in ((), (1,), (len(space.low),)) and (np.asarray(max_change) > 0).all(),
                "max_change must be positive: one number, or one for each value of an action.",
            )
            require(
                not space.choices or np.isinf(max_change).all(), "Discrete actions have no rate of change to limit."
            )
            limits = replace(limits, max_change=np.minimum(self.max_change, max_change))
        if rest is not None:
            values = self.checked(rest, "rest")[0]
            allowed = np.clip(
                values.round() if space.choices else values, np.minimum(space.low, 0), np.maximum(space.high, 0)
            )
            require(np.allclose(values, allowed), f"rest must be an action of {space}.")
            limits = replace(limits, rest=values.astype(np.float32), can_rest=True)
        return limits

    @property
    def is_absolute(self) -> Bool[np.ndarray, "action"]:
        return np.array([x.kind == "absolute" for x in self.dimensions])

    def can_bind(self, last: Commands) -> bool:
        """Say whether some plan within the bounds would change clearly too fast. Commands are limited either way."""
        low, high = np.minimum(self.space.low, last), np.maximum(self.space.high, last)
        return not self.space.choices and bool((self.max_change < 0.98 * (high - low)).any())

    def checked(self, action: Any, name: str, count: int = 1) -> Float[np.ndarray, "count action"]:
        values = np.array(action.cpu() if hasattr(action, "cpu") else action)
        width = len(self.space.low)
        require(
            values.dtype.kind in "buif" and values.size == count * width and np.isfinite(values).all(),
            f"{name} must be {width} finite numbers{' for each of the batch' * (count > 1)}, not {action}.",
        )
        choices = self.space.choices
        require(not choices or np.isin(values, range(choices)).all(), f"{name} must be a choice below {choices}.")
        return values.reshape(count, width).astype(np.float64)

    def at_rest(self, seen: Seen, count: int) -> Float[np.ndarray, "count action"]:
        """Give the command under which a robot that gives these readings stands still."""
        is_fixed = np.equal(self.space.low, self.space.high)
        commands = np.tile(
            np.where(self.is_absolute, np.where(is_fixed, self.space.low, np.nan), self.rest), (count, 1)
        )
        for index, each in enumerate(self.dimensions):
            if each.kind == "absolute" and each.sensor and each.sensor[0] in seen:
                commands[:, index] = seen[each.sensor[0]][:, each.sensor[1]]
        return commands

    def lies_far(self, commands: Commands, seen: Seen, share: float) -> Bool[np.ndarray, "n action"]:
        """Say which targets are further from their sensors than any logged one was."""
        leads = np.array([np.inf if x.max_lead is None else x.max_lead for x in self.dimensions])
        return np.abs(commands - self.at_rest(seen, len(commands))) > share * leads + 1e-6

    def hold(self, last: Commands) -> Commands:
        """Targets stay and everything else stops at once. Values of unknown kind might be targets, so they ramp."""
        is_unknown = [x.kind == "unknown" for x in self.dimensions]
        return np.where(self.is_absolute, last, np.where(is_unknown, self.limited(self.rest, last), self.rest))

    def limited(self, wanted: Commands, last: Commands) -> Commands:
        """Limit it in float32, rounded towards `last`, so that not even rounding passes the limit."""
        last = last.astype(np.float64)
        command = np.fmin(np.fmax(wanted, last - self.max_change), last + self.max_change).astype(np.float32)
        is_beyond = np.abs(command - last) > np.where(self.max_change > 0, self.max_change, np.inf)
        return np.where(
            is_beyond, np.nextafter(command, np.where(command > last, -np.inf, np.inf).astype(np.float32)), command
        )

    def followed(self, plan: Float[np.ndarray, "*batch steps action"], last: Commands) -> np.ndarray:
        commands = []
        for wanted in np.moveaxis(plan, -2, 0):
            commands.append(last := self.limited(wanted, last))
        return np.stack(commands, -2)

    def held(self, last: Commands, steps: int) -> Float[np.ndarray, "*batch steps action"]:
        commands = []
        for _ in range(steps):
            commands.append(last := self.hold(last))
        return np.stack(commands, -2).astype(np.float32)


def faults_of(seen: Seen, schema: Schema, settings: Safety) -> tuple[Faults, Seen]:
    """Give what no working sensor would read, judging by the logged data, and the vectors with NaN in those rows."""
    faults: Faults = {}
    trusted: Seen = {}
    for name, values in seen.items():
        field = schema.fields.get(name, Field())
        if values.dtype == np.uint8 and values.ndim == 4 and field.contrast is not None:
            contrast, smoothness = picture_statistics(values)
            faults[f"'{name}' shows a blank picture"] = contrast < settings.dimmest * field.contrast
            faults[f"'{name}' shows noise"] = (smoothness < settings.noisiest) & ((field.smoothness or 0) > 0.5)
        elif values.ndim == 2:
            is_bad = faults[f"'{name}' is NaN or infinite"] = np.asarray(~(np.abs(values) < 3e38).all(1))
            if field.low and field.high:
                low, high = np.array([field.low, field.high])
                margin, is_outside = settings.margin * field.span, field.excess(values) > settings.margin
                faults[f"'{name}' lies far outside its logged range, so check its units"] = is_outside & ~is_bad
                is_blank = ((values == 0) & (np.maximum(low, -high) > margin / 10)).any(1)
                faults[f"'{name}' reads exactly zero, as a driver with no data does"] = is_blank
                is_bad = is_bad | is_outside | is_blank
            trusted[name] = np.where(is_bad[:, None], np.nan, values)
    return {fault: rows for fault, rows in faults.items() if rows.any()}, trusted


class FreezeWatch:
    """Counts, for each sensor, the commands to move since its reading last changed at all."""

    def __init__(self, schema: Schema, settings: Safety) -> None:
        self._shortest, longest = settings.freeze
        self._followers = [(index, x.sensor) for index, x in enumerate(schema.actions) if x.sensor]
        repeats = {name: x.longest_repeat for name, x in schema.fields.items() if x.longest_repeat is not None}
        self._limits = {name: min(max(2 * x, self._shortest), longest) for name, x in repeats.items()}
        self._readings: Seen = {}
        self._counts: dict[str, np.ndarray] = {}

    def see(self, seen: Seen, was_moving: Bool[np.ndarray, "n"], is_far: Bool[np.ndarray, "n action"]) -> Faults:
        """A single value counts as a sensor of its own while its target `is_far` from it."""
        watched = {f"'{name}'": (seen[name], was_moving, x) for name, x in self._limits.items() if name in seen}
        for index, (name, place) in self._followers:
            if name in seen:
                watched[f"value {place} of '{name}'"] = seen[name][:, place], is_far[:, index], self._shortest
        faults = {}
        for name, (values, should_change, limit) in watched.items():
            before, is_same = self._readings.get(name), np.zeros(len(values), bool)
            if before is not None and before.shape == values.shape:
                is_same = (values == before).reshape(len(values), -1).all(1)
            self._readings[name] = values.copy()  # since a driver may write its next frame into the same buffer
            self._counts[name] = counts = is_same * (self._counts.get(name, 0) + should_change)
            if (is_frozen := counts >= limit).any():
                faults[f"{name} is frozen: it has not changed under {limit} commands to move"] = is_frozen
        return faults

    def narrow(self, keep: Bool[np.ndarray, "n"]) -> None:
        self._readings, self._counts = (
            {name: x[keep] for name, x in d.items()} for d in (self._readings, self._counts)
        )
