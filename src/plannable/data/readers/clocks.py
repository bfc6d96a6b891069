"""Find the columns of a source that count its steps or tell its time, whatever they are called."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

import numpy as np

from plannable.data.episode import words
from plannable.data.readers.source import Source
from plannable.runtime.errors import PlannableError, require

STEP = re.compile(
    r"(?i)(.*[./])?((time|episode|ep|env|sim|global)[\W_]?)?(step|frame|tick|seq)"
    r"([\W_]*(id|idx|index|no|num|number|count))?\W*"
)
TIME = re.compile(r"(?i)(.*[./])?(time|timestamp|elapsed)([\W_]+([mnuµ]?s|sec))?\W*")
NANOSECONDS = re.compile(r"(?i)(?<![a-z])n(ano)?(sec)")
TIME_WORDS = {"time", "timestamp", "stamp", "clock", "date", "datetime", "elapsed", "unix", "utc", "uptime"}
UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **{"ms": 1e-3, "millis": 1e-3, "us": 1e-6, "micros": 1e-6, "ns": 1e-9},
    **{"min": 60.0, "minutes": 60.0, "h": 3600.0, "hours": 3600.0, "days": 86_400.0},
}
SHORTHAND = {"t", "dt", "ts", "when", "epoch", *UNITS} - {
    "s",
    "min",
    "h",
}  # which mark a clock only in a name with no other
COUNTDOWN = {"left", "remaining", "until", "to", "budget"}  # such a time runs backwards by nature
VAGUE = re.compile(r"(?i)(t|i|n|index|sample|row|count(er)?|unnamed: 0)([\W_]+id)?\W*")  # or a temperature, or a finger
# These words mark a reading, which may well rise steadily.
READINGS = {"x", "y", "z", "q", "pos", "position", "angle", "theta", "yaw", "joint", "state", "distance", "height"}
READINGS |= {"depth", "altitude", "odometer", "odom", "wheel", "encoder", "speed", "battery", "level", "pressure"}
READINGS |= {"temp", "temperature"}
PROBED_EPISODES, FEWEST_TICKS = 4, 8

Probes = Sequence[np.ndarray]
Role = Literal["step", "time", "interval", "unnamed"]


@dataclass(frozen=True)
class Clocks:
    step: str | None = None
    time: str | None = None
    unit: float | None = None  # the seconds that 1 of `time` stands for
    is_interval: bool = False  # whether `time` is that since the row before
    columns: tuple[str, ...] = ()  # every column that is a clock, and so no sensor
    addend: tuple[str, float] | None = None  # another column that holds part of the time, and what 1 of it adds

    def read(self, source: Source, episode: int) -> tuple[np.ndarray | None, np.ndarray | None]:
        steps, times = (_ticks(source, episode, name) if name else None for name in (self.step, self.time))
        if times is not None and self.addend and (rest := _ticks(source, episode, self.addend[0])) is not None:
            times = times + self.addend[1] * rest
        return steps, times.cumsum() if self.is_interval and times is not None else times


def find_clocks(source: Source, episodes: Sequence[int], chosen: str | None, taken: Sequence[str]) -> Clocks:
    """`chosen` is the user's word, and columns that are `taken` for something else are clocks only by a clear name."""
    features = source.features
    scalars = [name for name, x in features.items() if x.kind == "text" or x.shape in ((), (1,))]
    require(
        chosen in (None, "none", *scalars), f"There is no column '{chosen}' of one value a row. Choose from {scalars}."
    )
    declared = [name for name in scalars if name in source.clocks]
    found: dict[Role, dict[str, Probes]] = {"step": {}, "time": {}, "interval": {}, "unnamed": {}}
    for name in declared or (scalars if source.may_have_clocks else ()):
        if STEP.fullmatch(name) and features[name].kind != "text" and not words(name) & READINGS:
            found["step"][name] = _probed(source, episodes, name)
        elif name in (*declared, chosen) or TIME.fullmatch(name) or features[name].is_seconds:
            found["time"][name] = _probed(source, episodes, name)
        elif name not in taken and (is_hinted(name) or name in source.sensors or features[name].kind == "text"):
            ticks = _probed(source, episodes, name)
            if role := _role(name, ticks, features[name].kind == "text"):
                found[role][name] = ticks
    steps, times, intervals, unnamed = found.values()
    if times and not declared:  # beside a time, a step that neither counts nor rises is a stepper's position
        steps = {name: x for name, x in steps.items() if name == chosen or _counts(x) or _rising_share(x) > 0.85}
    vague = {
        name: x for name, x in unnamed.items() if VAGUE.fullmatch(name) or not (times or chosen or _goes_by_ones(x))
    }
    clocks = Clocks(columns=(*steps, *times, *intervals, *vague))
    if chosen == "none":
        return clocks
    candidates = {chosen: times[chosen]} if chosen in times else times or vague
    time = max(candidates, key=lambda name: sum(len(np.unique(x)) for x in candidates[name]), default=None)
    usable = [name for name, x in steps.items() if not times or declared or _counts(x)]  # unlike a slow camera's frame
    clocks = replace(clocks, step=chosen if chosen in steps else None if chosen else next(iter(usable), None))
    if time is None or (chosen and clocks.step):
        time = next(iter(intervals), None)
        unit = time and _unit(time, [x.cumsum() for x in intervals[time]])
        return replace(clocks, time=time, is_interval=True, unit=unit or None)
    is_seconds = features[time].kind == "text" or features[time].is_seconds or time in declared
    unit = 1.0 if is_seconds else _unit(time, candidates[time])
    return replace(clocks, time=time, unit=unit, addend=_addend(source, episodes, time, candidates[time], scalars))


def is_hinted(name: str) -> bool:
    """Say whether a name may be a clock's. `Ts` is how a temperature is spelt."""
    said = words(name)
    is_short = said and said <= SHORTHAND and not re.fullmatch("T[a-z]?", name)
    is_step = STEP.fullmatch(name) and not said & READINGS
    return bool(is_step or is_short or (said & TIME_WORDS and not said & COUNTDOWN))


def _role(name: str, probes: Probes, is_text: bool) -> Role | None:
    if not probes or NANOSECONDS.search(name):
        return None
    is_interval = words(name) - UNITS.keys() in ({"dt"}, {"delta", "t"}, {"delta", "time"})
    if is_interval and _steady_share(probes, 0.5) > 0.6 and not is_text:
        return "time"
    if is_interval and not (is_text or _since_1970(probes)):
        return "interval" if all((x[1:] > 0).all() for x in probes) else None
    is_date = is_text or (is_hinted(name) and _since_1970(probes))
    if is_date and all(len(np.unique(x)) == len(x) for x in probes):  # in whatever order
        return "time"
    if (is_text or is_hinted(name)) and abs(_rising_share(probes) - 0.5) > 0.3:
        return "time" if is_text or words(name) != {"t"} or _steady_share(probes, 0.5) > 0.6 else None
    rows = sum(len(x) - 1 for x in probes) + 1
    is_regular = _steady_share(probes, 0.3) > 0.85 and _rising_share(probes) > 0.95 and not words(name) & READINGS
    return "unnamed" if is_regular and rows >= (3 if VAGUE.fullmatch(name) else FEWEST_TICKS) else None


def _addend(
    source: Source, episodes: Sequence[int], time: str, probes: Probes, scalars: Sequence[str]
) -> tuple[str, float] | None:
    """Give the nanoseconds that ROS logs beside the seconds, or the date that stands beside a time of day."""
    for name in scalars:
        if name != time and NANOSECONDS.sub(r"\2", name) == time:
            return name, 1e-9
        is_daytime = source.features[time].kind == source.features[name].kind == "text" and "date" in words(name)
        if is_daytime and all(x.max() < 86_400 for x in probes) and name != time and _probed(source, episodes, name):
            return name, 1.0
    return None


def _ticks(source: Source, episode: int, name: str) -> np.ndarray | None:
    if (blocks := source.read(episode, name)) is None:
        return None
    values = np.concatenate([np.ravel(block) for block in blocks] or [np.empty(0)])
    return _seconds(values, name) if values.dtype.kind in "USO" else values.astype(np.float64, copy=False)


def _probed(source: Source, episodes: Sequence[int], name: str) -> list[np.ndarray]:
    found = []
    for episode in episodes[:PROBED_EPISODES]:
        with suppress(PlannableError):  # which reading the episode reports, if it matters
            found.append(_ticks(source, episode, name))
    return [ticks for ticks in found if ticks is not None and len(ticks) > 1]


def _seconds(texts: np.ndarray, name: str) -> np.ndarray:
    """Read dates and times in any usual spelling. Day and month are read in the order under which time jumps least."""
    import pyarrow as pa

    cells = pa.array(texts).cast(pa.string())
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy() / 1e9
    spelt = cells.to_pylist()
    has_two_orders = len({match[0] for text in spelt if (match := re.match(r"\d\d?[./-]\d\d?[./-]", text))}) > 1
    readings = [
        np.array([_parsed(text, name, first) for text in spelt]) for first in (False, True)[: 1 + has_two_orders]
    ]
    return min(readings, key=lambda seconds: np.abs(np.diff(seconds)).sum())


def _parsed(text: str, name: str, day_first: bool) -> float:
    from dateutil import parser

    try:
        if match := re.fullmatch(r"(\d+):(\d\d[.,]\d+)", text):  # as a spreadsheet shows minutes and seconds
            return 60 * int(match[1]) + float(match[2].replace(",", "."))
        require(re.search(r"\d[-:./]\d", text), "")
        return parser.parse(text, default=datetime(1970, 1, 1, tzinfo=UTC), dayfirst=day_first).timestamp()
    except ValueError, OverflowError:
        raise PlannableError(f"'{name}' holds '{text}', which is no time. Mend it, or pass --clock none.") from None


def _changes(probes: Probes) -> np.ndarray:
    return np.concatenate([np.diff(ticks) for ticks in probes] or [np.empty(0)])


def _rising_share(probes: Probes) -> float:
    changes = _changes(probes)
    return float((changes[changes != 0] > 0).mean()) if changes.any() else 0.5


def _steady_share(probes: Probes, tolerance: float) -> float:
    """Give the share of the rows on which it changes by its usual amount, which no action then affects."""
    changes = _changes(probes)
    return float((np.abs(changes - np.median(changes)) < tolerance * abs(np.median(changes))).mean())


def _counts(probes: Probes) -> bool:
    """Say whether it mostly goes by ones, or else numbers each row once."""
    return _goes_by_ones(probes) or all(len(np.unique(x)) == len(x) and not (x % 1).any() for x in probes)


def _goes_by_ones(probes: Probes) -> bool:
    """A count under a name of its own, such as an encoder's, may well be a reading."""
    return all((np.diff(x) == 1).mean() > 0.6 for x in probes)


def _since_1970(probes: Probes) -> float | None:
    """Give the unit in which the values are dates of our time, if there is one."""
    return next((unit for unit in (1.0, 1e-3, 1e-6, 1e-9) if 5e8 < np.median(probes[0]) * unit < 5e9), None)


def _unit(name: str, probes: Probes) -> float | None:
    """Tell it from the name or a date's size. A bare number is seconds only if rows come faster than one in 1."""
    if named := words(name.replace("µ", "u")) & UNITS.keys():
        return UNITS[min(named)]
    if not probes:
        return None
    period = abs(np.median(np.diff(probes[0])))
    is_whole_seconds = abs((period * 86_400 + 0.5) % 1 - 0.5) < 0.01 and period < 1e-3
    if 25_000 < np.median(probes[0]) < 75_000 and (period < 9e-5 or is_whole_seconds):  # a spreadsheet's days
        return 86_400.0
    return _since_1970(probes) or (1.0 if period < 0.9 and (probes[0] % 1).any() else None)
