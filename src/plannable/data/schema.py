"""What the data means: its rate, its names, the kind of its actions, and how its sensors behaved.

Datasets and models both store a schema. Joins, `fit`, agents and the server check against it.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from plannable.runtime.errors import require

ActionKind = Literal["absolute", "relative", "discrete", "unknown"]
Names = Sequence[str] | None

SAME_RATE = 0.1  # the share by which two rates may differ and still count as one


@dataclass(frozen=True)
class Field:
    """One observed modality. Whatever is `None` is not known, and is not checked."""

    keys: tuple[str, ...] = ()  # the source's own columns that were joined into it
    names: tuple[str, ...] | None = None  # of a vector's dimensions
    low: tuple[float, ...] | None = None  # the logged range of a vector
    high: tuple[float, ...] | None = None
    contrast: float | None = None  # the least that a camera's sampled frames had
    smoothness: float | None = None  # likewise, the least correlation between neighbouring pixels
    longest_repeat: int | None = None  # of one reading under commands to move; None if it often stands still

    @property
    def span(self) -> Float[np.ndarray, "values"]:
        """A value that hardly moved in the data may well rest elsewhere today, by as much as the others move."""
        low, high = np.array([self.low, self.high])
        return np.maximum(high - low, np.maximum(np.median(high - low), 0.1 * np.abs(high))) + 1e-6

    def excess(self, values: np.ndarray) -> Float[np.ndarray, "n"]:
        """Say by how many of its spans each row's worst reading lies outside the logged range, if there is one."""
        if not (self.low and self.high):
            return np.zeros(len(values))
        return np.asarray((np.abs(values - values.clip(self.low, self.high)) / self.span).max(1))


@dataclass(frozen=True)
class ActionDimension:
    """An absolute value says where to be, so repeating it holds still. A relative one says how to move, so 0 does."""

    name: str | None = None
    kind: ActionKind = "unknown"
    sensor: tuple[str, int] | None = None  # the modality and the dimension that follow an absolute target
    max_change: float | None = None  # the largest from one logged command to the next
    max_lead: float | None = None  # the furthest that a logged target lay from its sensor
    activity: float = 0.0  # the typical size of a relative value, or of an absolute one's change
    rest: float = 0.0  # of discrete actions, the choice under which the least moved
    can_rest: bool = True  # false if that choice moves the robot about as much as any


@dataclass(frozen=True)
class Declared:
    """What the user says of the data. Whatever is left unset is inferred."""

    rate: float | None = None
    """Steps a second, where the source has no clock or a wrong one. Videos are brought to this rate."""
    action_kind: str | None = None
    """absolute (targets) or relative (velocities, changes, forces), or a list with one of them for each dimension."""
    target_of: str | None = None
    """The observed vector whose leading values follow absolute targets."""
    max_change: tuple[float, ...] = ()
    """How far an agent may change a command in one step: one number, or one for each dimension."""


@dataclass(frozen=True)
class Schema:
    rate: float | None = None  # steps a second
    fields: Mapping[str, Field] = field(default_factory=dict)  # by modality
    actions: tuple[ActionDimension, ...] = ()
    action_keys: tuple[str, ...] = ()  # the source's own columns
    state_names: tuple[str, ...] | None = None
    relative_to: tuple[str, ...] = ()  # the source's columns that were subtracted from its targets
    unused: tuple[str, ...] = ()  # the source's other columns, which an observation may carry along

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Schema":
        def frozen(record: Mapping[str, Any]) -> dict[str, Any]:
            return {name: tuple(x) if isinstance(x, list) else x for name, x in record.items()}

        fields = {name: Field(**frozen(x)) for name, x in content["fields"].items()}
        actions = tuple(ActionDimension(**frozen(x)) for x in content["actions"])
        nested: dict[str, Any] = {"fields": fields, "actions": actions}
        return cls(**frozen(content) | nested)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def action_names(self) -> tuple[str, ...] | None:
        names = tuple(x.name for x in self.actions if x.name)
        return names if names and len(names) == len(self.actions) else None

    @property
    def action_kind(self) -> ActionKind:
        """The kind of most of the dimensions that move."""
        kinds = [x.kind for x in self.actions if x.max_change != 0] or [x.kind for x in self.actions]
        known: list[ActionKind] = [kind for kind in kinds if kind != "unknown"]
        return max(sorted(set(known), reverse=True), key=known.count) if known else "unknown"

    def summary(self) -> str:
        """Give a few lines for the user to check."""
        lines = [f"Rate: {self.rate:.4g} Hz." if self.rate else "Rate: unknown."]
        groups: dict[str, list[str]] = {}
        for index, each in enumerate(self.actions):
            followed = f" targets for '{each.sensor[0]}'" if each.sensor else " targets" * (each.kind == "absolute")
            groups.setdefault(each.kind.replace("unknown", "of unknown kind") + followed, []).append(
                each.name or str(index)
            )
        if groups:
            parts = [kind + f" ({', '.join(names)})" * (len(groups) > 1) for kind, names in groups.items()]
            lines.append(f"Actions: {'; '.join(parts)}.")
        if changes := [x.max_change for x in self.actions if x.max_change]:
            span = " to ".join(dict.fromkeys(f"{x:.3g}" for x in (min(changes), max(changes))))
            lines.append(f"Largest change of a command in one step: {span}.")
        return "\n".join(lines)

    def reordered(self, like: "Schema", clash: str) -> tuple["Schema", dict[str | None, list[int]]]:
        """Put the dimensions in the order of `like`, and also give those orders by modality (`None` for actions).

        It refuses rates, kinds of action and names that contradict `like`. `clash` says who the two sides are.
        """
        require(
            not differ(self.rate, like.rate),
            f"{clash} have different rates: {self.rate or 0:.4g} Hz and {like.rate or 0:.4g} Hz. A model knows one "
            "rate. Use data of one rate, or import videos again with --rate.",
        )
        orders: dict[str | None, list[int]] = {}
        fields, actions = dict(self.fields), self.actions
        for name in fields.keys() & like.fields.keys():
            if order := name_order(fields[name].names, like.fields[name].names, f"{clash} name the values of '{name}'"):
                listed = {key: getattr(fields[name], key) for key in ("names", "low", "high")}
                moved: dict[str, Any] = {key: x and tuple(x[i] for i in order) for key, x in listed.items()}
                fields[name], orders[name] = replace(fields[name], **moved, keys=like.fields[name].keys), order
        if order := name_order(self.action_names, like.action_names, f"{clash} name their actions"):
            actions, orders[None] = tuple(actions[i] for i in order), order
        actions = tuple(
            replace(x, sensor=(x.sensor[0], orders[x.sensor[0]].index(x.sensor[1])))
            if x.sensor and x.sensor[0] in orders
            else x
            for x in actions
        )
        kinds = self.action_kind, like.action_kind
        require(
            set(kinds) != {"absolute", "relative"},
            f"{clash} have different kinds of action: {kinds[0]} and {kinds[1]}. Import both with the same "
            "--relative-to, or if a kind was inferred wrongly, with --action-kind.",
        )
        return replace(self, fields=fields, actions=actions), orders

    def joined(self, other: "Schema") -> "Schema":
        """Give the schema of both sets of episodes together. `other` is already in this one's order."""
        fields = {**other.fields, **self.fields}
        for name in self.fields.keys() & other.fields.keys():
            ours, theirs = self.fields[name], other.fields[name]
            fields[name] = Field(
                ours.keys or theirs.keys,
                ours.names or theirs.names,
                ours.low and theirs.low and tuple(map(min, ours.low, theirs.low, strict=False)),
                ours.high and theirs.high and tuple(map(max, ours.high, theirs.high, strict=False)),
                _known(min, ours.contrast, theirs.contrast),
                _known(min, ours.smoothness, theirs.smoothness),
                None if theirs.longest_repeat is None else _known(max, ours.longest_repeat, theirs.longest_repeat),
            )
        actions = (
            tuple(map(_joined_dimension, self.actions, other.actions, strict=False)) or self.actions or other.actions
        )
        unused = tuple(dict.fromkeys([*self.unused, *other.unused]))
        return replace(self, rate=self.rate or other.rate, fields=fields, actions=actions, unused=unused)


def differ(rate: float | None, other: float | None, slack: float = 0.0) -> bool:
    """Say whether two rates, or two periods, are both known and are not the same."""
    return bool(rate and other and max(rate, other) > (1 + SAME_RATE + slack) * min(rate, other))


def name_order(names: Names, wanted: Names, clash: str) -> list[int] | None:
    """Say where each wanted name lies among `names`, unless they are in order already.

    Two sources may spell the same dimensions differently, so names that have nothing in common say nothing.
    """
    if not names or not wanted or len(names) != len(wanted):
        return None
    ours, theirs = ([name.casefold() for name in side] for side in (names, wanted))
    if not set(ours) & set(theirs) and sorted(_stems(ours)) == sorted(_stems(theirs)):  # as in cmd_x and action_x
        ours, theirs = _stems(ours), _stems(theirs)
    if ours == theirs or not set(ours) & set(theirs):
        return None
    require(
        sorted(ours) == sorted(theirs) and len(set(ours)) == len(ours),
        f"{clash} differently: {list(names)} and {list(wanted)}. Rename them in the source, or choose the same ones.",
    )
    return [ours.index(name) for name in theirs]


def _stems(names: list[str]) -> list[str]:
    """Drop the words that all of them share."""
    parts = [re.findall(r"[^\W\d_]+|\d+", name) for name in names]
    return [" ".join(word for word in own if not all(word in other for other in parts)) for own in parts]


def _known(choose: Callable[[Iterable[Any]], Any], *values: Any) -> Any:
    return choose(known) if (known := [x for x in values if x is not None]) else None


def _joined_dimension(ours: ActionDimension, theirs: ActionDimension) -> ActionDimension:
    """A dimension that stood still on one side showed nothing of its kind there."""
    first, second = (theirs, ours) if ours.kind == "unknown" or ours.max_change == 0 else (ours, theirs)
    return ActionDimension(
        ours.name or theirs.name,
        second.kind if first.kind == "unknown" else first.kind,
        first.sensor or (second.sensor if first.kind == second.kind else None),
        _known(max, ours.max_change, theirs.max_change),
        _known(max, ours.max_lead, theirs.max_lead),
        first.activity,
        first.rest,
        first.can_rest,
    )
