"""Which of a source's columns become observations, actions and a logged state."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from plannable.data.episode import PIXELS, REWARD, SENSORS, words
from plannable.data.readers.source import Feature, Source
from plannable.data.schema import ActionDimension, Field, Schema
from plannable.runtime.errors import require

ACTION_PARTS = re.compile(r"(?i:actions?|cmd|command|ctrl)([\W_\dA-Z].*|[xyz])?|(?i:act|control)_?\d+")
ACTION_ENDING = re.compile(r"(?i).+[\W_](action|cmd|command)")
ACTION_SYMBOLS = re.compile(r"[au]_?\d+|u")  # which are actions only where nothing is named more clearly
NOT_ACTIONS = {"logprob", "prob", "noise", "mode", "mask", "pad", "mean", "std"}
NOT_ACTIONS |= {"prev", "previous", "last", "raw", "original"}
NOT_SENSED = {  # words of a name that mark bookkeeping, or what a robot could not know at that moment
    *("goal", "next", "reward", "rewards", "discount", "done", "success", "seed"),
    *(
        "terminal",
        "terminals",
        "terminated",
        "terminations",
        "truncated",
        "timeouts",
        "idx",
        "nanosec",
        "nsec",
        "nsecs",
    ),
}
BOOKKEEPING = re.compile(
    r"(?i)is_first|is_last|__index_level_0__|(.*[./])?secs?|((ep|episode)[\W_])?returns?([\W_]to[\W_]go)?"
)

TASK = re.compile(r"(?i)(.*[./])?(task([\W_]?(text|description))?|((natural_)?language[\W_]?)?instruction|prompt)")
TERMINATED = re.compile(r"(?i)(next\W|is_)?(terminated|terminations?|terminals?)")

Features = Mapping[str, Feature]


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
    """For CSV and Parquet: the column that names each row's episode, or "none"."""
    clock: str | None = None
    """The column of steps or times, by which rows are sorted and split, or "none" to take them as they come."""
    channels: tuple[int, int] | None = None
    """Of a stack of frames, or of colour with depth: the first channel to keep, and the one after the last."""
    fill_missing_chunks: bool = False
    """For Zarr: every chunk that has no file holds zeros."""
    reward: str | None = None
    """The column of rewards, or "none"."""
    task: str | None = None
    """A column of text that says what each episode achieves, or "none"."""

    def named(self, source: Source) -> list[str]:
        """Give the columns that the user has given a role."""
        patterns = filter(None, (*self.observe, self.action, self.state, self.relative_to, self.reward))
        return [name for pattern in patterns for name in _expand(pattern, source.features)]

    def resolve(self, source: Source, clocks: Collection[str] = ()) -> "Selection":
        features = source.features
        numeric = {name: x for name, x in features.items() if x.kind in ("numbers", "choices")}
        action = _expand(self.action, features) if self.action else _default_action(numeric)
        written = [name for name, x in features.items() if name.lower() in ("action", "actions") and x.kind == "text"]
        require(
            self.action or action or not written,
            f"The column {written[:1]} holds text, but actions are numbers. Save a number a column, or pass "
            "--action none.",
        )
        state = _expand(self.state, features) if self.state else _default_state(numeric, source.states)
        anchor = _expand(self.relative_to, features) if self.relative_to else ()
        for name in (*action, *state, *anchor):
            require(name in numeric, f"'{name}' holds text or images, but actions and states are numbers.")
        require(
            _width(action, features) == 1 or all(features[name].kind != "choices" for name in action),
            f"The actions {list(action)} hold several values of which some are discrete, as in a MultiDiscrete space. "
            "plannable takes one choice or continuous values. Name one column with --action, or pass --action none.",
        )
        observe = [name for pattern in self.observe for name in _expand(pattern, features)]
        for name in observe:
            require(
                features[name].kind != "depth" or (features[name].shape and not features[name].is_filmed),
                f"'{name}' holds depth images, which plannable cannot observe. Leave it out of --observe.",
            )
        groups: dict[str, tuple[str, ...]]
        if source.exported and not observe:
            groups = {name: (column,) for name, column in source.exported[1].items()}
        else:
            observe = observe or _default_observed(source, action, state, clocks)
            require(observe, f"There is nothing to observe among {list(features)}. Name some with --observe.")
            groups = _grouped(list(dict.fromkeys(observe)), features)
        require(
            not anchor or 0 < _width(action, features) <= _width(anchor, features),
            f"--relative-to needs an action column that is no wider than '{self.relative_to}'.",
        )
        single = {name: x for name, x in numeric.items() if _is_single(x) and name not in action}
        texts = {name: x for name, x in features.items() if x.kind == "text"}
        texts = {name: x for name, x in texts.items() if name == "task" or self.task or not source.exported}
        reward = _one(self.reward, REWARD, single, features, "--reward needs one column of single numbers")
        task = _one(self.task, TASK, texts, features, "--task needs one column of text")
        terminated = tuple(filter(TERMINATED.fullmatch, single))[:1]
        return Selection(groups, action, state, anchor, tuple(clocks), reward, task, terminated)


@dataclass(frozen=True)
class Selection:
    """Each entry lists the source's columns that are joined into it."""

    observations: Mapping[str, tuple[str, ...]]
    action: tuple[str, ...]
    state: tuple[str, ...]
    relative_to: tuple[str, ...]
    clocks: tuple[str, ...]
    reward: tuple[str, ...]
    task: tuple[str, ...]
    terminated: tuple[str, ...]

    @property
    def observed(self) -> list[str]:
        return [name for names in self.observations.values() for name in names]

    def describe(self, source: Source) -> dict[str, Any]:
        joined = {"action": self.action, "state": self.state, "relative_to": self.relative_to, "clock": self.clocks}
        joined |= {"reward": self.reward, "task": self.task}
        used = {*self.observed, *self.action, *self.state, *self.clocks, *self.reward, *self.task, *self.terminated}
        return {
            "columns": {"observe": self.observed, **{role: ",".join(names) or None for role, names in joined.items()}},
            "unused_columns": [name for name in source.features if name not in used],
        }

    def schema(self, source: Source, rate: float | None) -> Schema:
        """Give what the source says of the chosen columns."""
        if source.exported and self.observations.keys() == source.exported[1].keys() and not self.relative_to:
            return source.exported[0]
        features = source.features
        fields = {name: Field(keys, _names(keys, features)) for name, keys in self.observations.items()}
        names = _names(self.action, features) or [None] * _width(self.action, features)
        actions = tuple(ActionDimension(name, "relative" if self.relative_to else "unknown") for name in names)
        unused = tuple(name for name in features if name not in self.observed)
        return Schema(rate, fields, actions, self.action, _names(self.state, features), self.relative_to, unused)


def _names(columns: Iterable[str], features: Features) -> tuple[str, ...] | None:
    """Give those of the dimensions, if all of them have one. A single number is named after its column."""
    parts = [features[name].names or ((name,) if _is_single(features[name]) else None) for name in columns]
    return tuple(name for part in parts for name in part or ()) if parts and all(parts) else None


def _is_single(feature: Feature) -> bool:
    return feature.kind in ("numbers", "choices") and feature.shape in ((), (1,))


def _expand(patterns: str, features: Features) -> tuple[str, ...]:
    if patterns in features:
        return (patterns,)
    found: list[str] = []
    for pattern in map(str.strip, patterns.split(",") if patterns != "none" else ()):
        matches = [name for name in features if name == pattern or fnmatchcase(name.lower(), pattern.lower())]
        require(matches, f"There is no column '{pattern}'. Choose from {list(features)}.")
        found += matches
    return tuple(found)


def _one(given: str | None, usual: re.Pattern[str], suitable: Features, every: Features, need: str) -> tuple[str, ...]:
    names = _expand(given, every) if given else tuple(filter(usual.fullmatch, suitable))[:1]
    require(len(names) <= 1 and set(names) <= set(suitable), f"{need}. Choose from {list(suitable)}.")
    return names


def _default_action(numeric: Features) -> tuple[str, ...]:
    """A column that is plainly called action takes only its own parts with it, such as `action.gripper`."""
    whole = [name for name in numeric if name.lower() in ("action", "actions")][:1]
    likely = [name for name in numeric if not words(name) & NOT_ACTIONS]
    if whole:
        return (*whole, *filter(re.compile(r"(?i)actions?[\W_].+|grip\w*[\W_]action").fullmatch, likely))
    named = tuple(name for name in likely if ACTION_PARTS.fullmatch(name) or ACTION_ENDING.fullmatch(name))
    return named or tuple(filter(ACTION_SYMBOLS.fullmatch, likely))


def _is_sensed(name: str) -> bool:
    return not (words(name) & NOT_SENSED or any(x.fullmatch(name) for x in (BOOKKEEPING, ACTION_PARTS, ACTION_ENDING)))


def _default_state(numeric: Features, spellings: Iterable[str]) -> tuple[str, ...]:
    for spelling in spellings:
        whole = [name for name in numeric if name.lower() == spelling]
        parts = [n for n, x in numeric.items() if not x.shape and re.fullmatch(rf"(?i){spelling}[\W_\d].*", n)]
        if whole or parts:
            return tuple(whole[:1] or parts)
    return ()


def _default_observed(
    source: Source, action: Collection[str], state: Collection[str], clocks: Collection[str]
) -> list[str]:
    """A state is left to probes only where a camera can show it, or where its name says that it is the true one."""
    usable = {name: x for name, x in source.features.items() if _is_sensed(name) and name not in (*action, *clocks)}
    cameras = [name for name, x in usable.items() if x.kind == "camera"]
    others = [name for name, x in usable.items() if x.kind in ("numbers", "choices")]
    sensed = [name for name in source.sensors if name in others or (name in usable and usable[name].kind == "text")]
    sensed += [name for name in others if len(usable[name].shape) > 2 and name not in sensed]  # such as touch
    is_hidden = not source.senses_state and (cameras or any("true" in words(name) for name in state))
    apart = [name for name in sensed if name not in state or not is_hidden]
    return cameras + apart or sensed or others


def _grouped(observe: Collection[str], features: Features) -> dict[str, tuple[str, ...]]:
    cameras = [name for name in observe if features[name].kind == "camera"]
    groups: dict[str, tuple[str, ...]] = {}
    for name in observe:
        is_number = features[name].kind == "numbers" and not features[name].shape
        group = PIXELS if cameras == [name] else SENSORS if is_number else name
        groups[group] = (*groups.get(group, ()), name)
    return groups


def _width(names: Iterable[str], features: Features) -> int:
    return sum(int(np.prod(features[name].shape)) for name in names)
