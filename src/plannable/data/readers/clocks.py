"""Find the columns of a source that count its steps or tell its time, whatever they are called."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np

from plannable.data.modalities import words
from plannable.data.readers.source import Source
from plannable.runtime.errors import PlannableError, require

STEP = re.compile(r"(?i)(.*[./])?(time[\W_]?)?(step|frame|tick|seq)([\W_]*(id|idx|index|no|num|number|count))?\W*")
TIME = re.compile(r"(?i)(.*[./])?(time|timestamp|elapsed)([\W_]+([mnuµ]?s|sec))?\W*")
TIME_WORDS = {
    "time",
    "timestamp",
    "stamp",
    "clock",
    "date",
    "datetime",
    "elapsed",
    "epoch",
    "unix",
    "utc",
    "ts",
    "when",
}
TIME_WORDS |= {"sec", "secs", "seconds", "ms", "millis", "micros", "us", "ns", "dt", "uptime"}
COUNTDOWN = {"left", "remaining", "until", "to", "budget"}  # such a time runs backwards by nature
VAGUE = re.compile(r"(?i)(t|i|n|index|sample|row|count(er)?|unnamed: 0)([\W_]+id)?\W*")  # or a temperature, or a finger
SPATIAL = {"x", "y", "z", "q", "pos", "position", "angle", "theta", "yaw", "joint", "state", "distance", "frame"}
UNITS = {
    "s": 1.0,
    "sec": 1.0,
    "secs": 1.0,
    "seconds": 1.0,
    "ms": 1e-3,
    "millis": 1e-3,
    "us": 1e-6,
    "micros": 1e-6,
    "ns": 1e-9,
}
PROBED_EPISODES, FEWEST_TICKS = 4, 8


@dataclass(frozen=True)
class Clocks:
    step: str | None = None
    time: str | None = None
    unit: float | None = None  # the seconds that 1 of `time` stands for
    is_interval: bool = False  # whether `time` is that since the row before
    columns: tuple[str, ...] = ()  # every column that is a clock, and so no sensor

    def read(self, source: Source, episode: int) -> tuple[np.ndarray | None, np.ndarray | None]:
        steps, times = (_ticks(source, episode, name) if name else None for name in (self.step, self.time))
        return steps, times.cumsum() if self.is_interval and times is not None else times


def find_clocks(source: Source, episodes: Sequence[int], chosen: str | None, taken: Sequence[str]) -> Clocks:
    """`chosen` is the user's word, and columns that are `taken` for something else are clocks only by a clear name."""
    scalars = [name for name, x in source.features.items() if x.kind == "text" or x.shape in ((), (1,))]
    require(
        chosen in (None, "none", *scalars), f"There is no column '{chosen}' of one value a row. Choose from {scalars}."
    )
    declared = [name for name in scalars if name in source.clocks]
    steps: list[str] = []
    times: dict[str, list[np.ndarray]] = {}
    unnamed: dict[str, list[np.ndarray]] = {}
    intervals: list[str] = []
    for name in declared or (scalars if source.may_have_clocks else ()):
        is_hinted = name == chosen or bool(words(name) & TIME_WORDS and not words(name) & COUNTDOWN)
        if STEP.fullmatch(name) and source.features[name].kind != "text":
            steps.append(name)
        elif name in (*declared, chosen) or TIME.fullmatch(name) or source.features[name].is_seconds:
            times[name] = _probed(source, episodes, name)
        elif name not in taken and (is_hinted or name in source.sensors or source.features[name].kind == "text"):
            ticks = _probed(source, episodes, name)
            if is_hinted and _runs_one_way(ticks):
                times[name] = ticks
            elif (
                words(name) in ({"dt"}, {"delta", "t"}, {"delta", "time"})
                and ticks
                and all((x[1:] > 0).all() for x in ticks)
            ):
                intervals.append(name)
            elif _runs_one_way(ticks) and source.features[name].kind == "text":
                times[name] = ticks
            elif _is_regular(ticks, 3 if VAGUE.fullmatch(name) else FEWEST_TICKS) and not words(name) & SPATIAL:
                unnamed[name] = ticks
    vague = {name: ticks for name, ticks in unnamed.items() if VAGUE.fullmatch(name) or not (times or _counts(ticks))}
    found = Clocks(columns=(*steps, *times, *intervals, *vague))
    if chosen == "none":
        return found
    candidates = {chosen: times[chosen]} if chosen in times else times or vague
    time = max(candidates, key=lambda name: sum(len(np.unique(x)) for x in candidates[name]), default=None)
    step = chosen if chosen in steps else None if chosen else next(iter(steps), None)
    if time is None or (chosen and step):
        return replace(found, step=step, time=next(iter(intervals), None), is_interval=True, unit=1.0)
    is_seconds = source.features[time].kind == "text" or source.features[time].is_seconds or time in declared
    return replace(found, step=step, time=time, unit=1.0 if is_seconds else _unit(time, candidates[time]))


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
    """Of dates and times in any usual spelling."""
    import pyarrow as pa
    from dateutil import parser

    cells = pa.array(texts).cast(pa.string())
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy() / 1e9
    spelt = cells.to_pylist()
    is_dotted = re.match(r"\d\d?\.\d\d?\.", spelt[0]) is not None
    seconds, epoch = np.empty(len(spelt)), datetime(2000, 1, 1, tzinfo=UTC)
    for row, text in enumerate(spelt):
        try:
            if match := re.fullmatch(r"(\d+):(\d\d[.,]\d+)", text):  # as a spreadsheet shows minutes and seconds
                seconds[row] = 60 * int(match[1]) + float(match[2].replace(",", "."))
            else:
                require(re.search(r"\d[-:./]\d", text), "")
                seconds[row] = parser.parse(text, default=epoch, dayfirst=is_dotted).timestamp()
        except (ValueError, OverflowError):
            raise PlannableError(f"'{name}' holds '{text}', which is no time. Mend it, or pass --clock none.") from None
    return seconds


def _runs_one_way(probes: Sequence[np.ndarray]) -> bool:
    changes = np.concatenate([np.diff(ticks) for ticks in probes] or [np.empty(0)])
    rising, falling = (changes > 0).sum(), (changes < 0).sum()
    return bool(rising + falling and min(rising, falling) <= 0.15 * max(rising, falling))


def _is_regular(probes: Sequence[np.ndarray], fewest: int) -> bool:
    """Whether it rises by the same amount on nearly every row of every episode, which no action then affects."""
    changes = np.concatenate([np.diff(ticks) for ticks in probes] or [np.empty(0)])
    usual = np.median(changes) if len(changes) + 1 >= fewest else 0.0
    return bool(usual > 0 and (np.abs(changes - usual) < 0.3 * usual).mean() > 0.85 and (changes > 0).mean() > 0.95)


def _counts(probes: Sequence[np.ndarray]) -> bool:
    """A count under a name of its own, such as an encoder's, may well be a reading."""
    return all((np.diff(ticks) == 1).mean() > 0.5 for ticks in probes)


def _unit(name: str, probes: Sequence[np.ndarray]) -> float | None:
    """From the name, or from the size of a date. A bare number is seconds only if rows come faster than one in 1."""
    if named := words(name.replace("µ", "u")) & UNITS.keys():
        return UNITS[min(named)]
    if not probes:
        return None
    size, period = np.median(probes[0]), abs(probes[0][-1] - probes[0][0]) / len(probes[0])
    for unit in (1.0, 1e-3, 1e-6, 1e-9):
        if 5e8 < size * unit < 5e9:  # since 1970
            return unit
    if 25_000 < size < 75_000 and period < 1e-3:  # a spreadsheet's days since 1900
        return 86_400.0
    return 1.0 if period < 0.9 and (probes[0] % 1).any() else None
