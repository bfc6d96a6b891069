"""Which of a source's columns become observations, actions and a logged state."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from plannable.data.episode import PIXELS, SENSORS
from plannable.data.modalities import is_image
from plannable.data.readers.source import TEXT, Source
from plannable.runtime.errors import require

ACTION_PARTS = re.compile(r"(?i:actions?|cmd|command|ctrl)([\W_\dA-Z].*|[xyz])?|(?i:act|control)_?\d+|[au]_?\d+|u")
NOT_ACTIONS = {"logprob", "prob", "noise", "mode", "mask", "pad"}
NOT_SENSED = {  # words of a name that mark bookkeeping, or what a robot could not know at that moment
    *("goal", "next", "reward", "rewards", "return", "discount", "done", "success", "seed"),
    *("terminal", "terminals", "terminated", "truncated", "timeouts", "idx", "sec", "nanosec"),
}

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class ColumnChoice:
    """Whatever is left unset is chosen from the names and shapes. A name may be a pattern or a list: "u_*,grip"."""

    observe: tuple[str, ...] = ()
    """Columns that the model observes. By default the cameras, with the sensors of a robot log."""
    action: str | None = None
    """The column of actions, or "none" for passive episodes."""
    state: str | None = None
    """A column of true state, which serves probes and audits only, or "none"."""
    relative_to: str | None = None
    """Store actions minus the leading values of this column, for actions that are absolute targets."""
    discrete: bool = False
    """Actions are choices, numbered from 0."""
    shift_actions: int = 0
    """Pair each frame with the action this many rows later, or with a negative number earlier."""
    episode_column: str | None = None
    """For CSV and Parquet: the column that names each row's episode."""

    def resolve(self, source: Source) -> "Selection":
        shapes = source.shapes
        numeric = {name: shape for name, shape in shapes.items() if shape != TEXT and not is_image(shape)}
        action = _expand(self.action, shapes) if self.action else _default_action(numeric)
        written = [name for name in shapes if name.lower() in ("action", "actions") and shapes[name] == TEXT]
        require(
            self.action or action or not written,
            f"The column {written[:1]} holds text, but actions are numbers. Save a number a column, or pass "
            "--action none.",
        )
        state = _expand(self.state, shapes) if self.state else _default_state(numeric, source.states)
        anchor = _expand(self.relative_to, shapes) if self.relative_to else ()
        for name in (*action, *state, *anchor):
            require(name in numeric, f"'{name}' holds text or images, but actions and states are numbers.")
        observe = [name for pattern in self.observe for name in _expand(pattern, shapes)]
        observe = observe or _default_observed(source, numeric, action, state)
        require(observe, f"There is nothing to observe among the columns {list(shapes)}. Name some with --observe.")
        require(
            not anchor or 0 < _width(action, shapes) <= _width(anchor, shapes),
            f"--relative-to needs an action column that is no wider than '{self.relative_to}'.",
        )
        return Selection(_grouped(dict.fromkeys(observe), shapes), action, state, anchor)


@dataclass(frozen=True)
class Selection:
    """Each entry lists the source's columns that are joined into it."""

    observations: Mapping[str, tuple[str, ...]]
    action: tuple[str, ...]
    state: tuple[str, ...]
    relative_to: tuple[str, ...]

    def describe(self, source: Source) -> dict[str, dict[str, object] | list[str]]:
        observe = [name for names in self.observations.values() for name in names]
        joined = {"action": self.action, "state": self.state, "relative_to": self.relative_to}
        used = {*observe, *self.action, *self.state}
        return {
            "columns": {"observe": observe, **{role: ",".join(names) or None for role, names in joined.items()}},
            "unused_columns": [name for name in source.shapes if name not in used],
        }


def _expand(patterns: str, shapes: Shapes) -> tuple[str, ...]:
    if patterns in shapes:
        return (patterns,)
    found: list[str] = []
    for pattern in map(str.strip, patterns.split(",") if patterns != "none" else ()):
        matches = [name for name in shapes if name == pattern or fnmatchcase(name.lower(), pattern.lower())]
        require(matches, f"There is no column '{pattern}'. Choose from {list(shapes)}.")
        found += matches
    return tuple(found)


def _default_action(numeric: Shapes) -> tuple[str, ...]:
    whole = [name for name in numeric if name.lower() in ("action", "actions")]
    return tuple(
        whole[:1] or (name for name in numeric if ACTION_PARTS.fullmatch(name) and not _words(name) & NOT_ACTIONS)
    )


def _words(name: str) -> set[str]:
    return set(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)))


def _is_sensed(name: str) -> bool:
    return not (
        _words(name) & NOT_SENSED
        or name in ("is_first", "is_last", "__index_level_0__")
        or ACTION_PARTS.fullmatch(name)
    )


def _default_state(numeric: Shapes, spellings: Iterable[str]) -> tuple[str, ...]:
    for spelling in spellings:
        whole = [name for name in numeric if name.lower() == spelling]
        parts = [n for n, shape in numeric.items() if not shape and re.fullmatch(rf"(?i){spelling}[\W_\d].*", n)]
        if whole or parts:
            return tuple(whole[:1] or parts)
    return ()


def _default_observed(source: Source, numeric: Shapes, action: tuple[str, ...], state: tuple[str, ...]) -> list[str]:
    """A state is observed only if a robot senses it, or if there is nothing else."""
    cameras = [name for name, shape in source.shapes.items() if is_image(shape) and _is_sensed(name)]
    cameras = [name for name in cameras if "depth" not in _words(name)]
    others = [name for name in numeric if name not in action and _is_sensed(name)]
    sensed = [name for name in source.sensors if name in others or source.shapes.get(name) == TEXT]
    apart = [name for name in sensed if name not in state or source.senses_state]
    return cameras + apart or sensed or others


def _grouped(observe: Iterable[str], shapes: Shapes) -> dict[str, tuple[str, ...]]:
    cameras = [name for name in observe if is_image(shapes[name])]
    groups: dict[str, tuple[str, ...]] = {}
    for name in observe:
        group = PIXELS if cameras == [name] else name if shapes[name] else SENSORS
        groups[group] = (*groups.get(group, ()), name)
    return groups


def _width(names: Iterable[str], shapes: Shapes) -> int:
    return sum(int(np.prod(shapes[name])) for name in names)
