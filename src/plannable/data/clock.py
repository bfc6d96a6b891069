"""Put an episode's rows in the order of their clock, split them at real gaps, and bring rates together.

Every reader's rows pass through here. A gap is a lasting shift of the clock: a tick that comes late and is made up for
by the next ones is jitter.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float, Int

from plannable.data.schema import differ
from plannable.runtime.errors import PlannableError, require

LOST = 0.75  # of a period. A clock that loses this much for good has a gap
SPREADS = 5  # and so many robust deviations of its jitter, if that is more
CATCH_UP = 3  # ticks on either side that may make up for a late one
COARSEST = 0.016  # seconds: the tick of Windows' clock
SUSTAINED = 10  # ticks for which another rate has to last to count as one

Ticks = Float[np.ndarray, "rows"]
Rows = slice | Int[np.ndarray, "kept"]


@dataclass(frozen=True)
class Timeline:
    """Runs are unbroken stretches of an episode's rows, once those are in `order`."""

    runs: Sequence[Rows] = (slice(0, None),)
    order: Int[np.ndarray, "rows"] | None = None  # None if the rows are stored in order
    period: float | None = None  # in the clock's own unit
    extremes: tuple[float, float] | None = None  # the shortest and the longest period, if the rate varies
    rows: int | None = None  # where a clock counts them
    ticks: int = 0  # that the period was measured on
    times: Ticks | None = None  # in order
    stutter: float | None = None  # the longer intervals, if short gaps are so many that they are part of the rate


def timeline(steps: Ticks | None, times: Ticks | None) -> Timeline:
    """Steps say more surely than times which row follows which, but either may show a gap."""
    rows = max((len(x) for x in (steps, times) if x is not None), default=0) or None
    steps, times = (None if x is None or len(x) < 2 or x.min() == x.max() else x for x in (steps, times))
    for name, clock in (("step", steps), ("time", times)):
        require(clock is None or np.isfinite(clock).all(), f"it has a row with no {name}.")
    leader = times if steps is None else steps
    if leader is None:
        return Timeline(rows=rows)
    order = _order(leader, is_count=steps is not None)
    if order is not None:
        steps, times = (None if x is None else x[order] for x in (steps, times))
    line, breaks = Timeline(order=order, rows=rows, times=times), np.zeros(len(leader) - 1, bool)
    if steps is not None:
        strides = np.diff(steps)
        require(strides.all(), f"a step occurs twice, {_AMBIGUOUS}")
        breaks |= _gaps(strides) | (strides < 0)
    if times is not None:
        intervals = _intervals(times)
        breaks |= _gaps(intervals) | (intervals < 0)
        breaks |= (intervals == 0) & (steps is None and (intervals == 0).mean() < 0.03)  # a row that was written twice
        usual = intervals[~breaks]
        period = float(usual.mean()) if len(usual) else None
        skips = intervals[breaks & (intervals > 0) & (intervals < 3.5 * (period or 0))]
        stutter = float(np.quantile(skips, 0.9)) if len(skips) > max(5, len(intervals) / 10) else None
        line = replace(line, period=period, extremes=_extremes(intervals), ticks=len(usual), stutter=stutter)
    edges = [0, *(np.flatnonzero(breaks) + 1).tolist(), None]
    return replace(line, runs=list(map(slice, edges[:-1], edges[1:], strict=True)))


def at_one_rate(
    lines: Mapping[int, Timeline], unit: float | None, may_resample: bool, rate: float | None
) -> tuple[dict[int, Timeline | PlannableError], float | None]:
    """Give each episode's timeline at the common rate, or why it cannot have that, and the rate. A tick lasts `unit`
    seconds.

    Rows can be left out only where no actions lie between them. Then `rate`, or else the slowest, is the common one.
    """
    if may_resample:
        lines = {i: replace(x, extremes=(x.period or 0, x.stutter)) if x.stutter else x for i, x in lines.items()}
    timed = [line for line in lines.values() if line.period]
    if not timed:
        return dict(lines), None
    periods = np.repeat([line.period or 0 for line in timed], [min(line.ticks, 50) for line in timed])
    common = float(np.quantile(periods, 0.5, method="lower"))

    def is_off(line: Timeline) -> bool:
        return line.extremes is not None or differ(line.period, common, slack=1 / max(line.ticks, 1))

    def spelt(period: float) -> str:
        return f"{1 / (period * unit):.4g} Hz" if unit else f"one row in {period:.4g}"

    if may_resample:
        slowest = max([common, *(max(line.extremes or [line.period or 0]) for line in timed if is_off(line))])
        common = 1 / (rate * unit) if rate and unit else slowest
        require(common > slowest or not differ(common, slowest), f"--rate is above the data's {spelt(slowest)}.")
    results: dict[int, Timeline | PlannableError] = dict(lines)
    for index, line in lines.items():
        if line.period and is_off(line):
            found = " and then ".join(map(spelt, line.extremes or [line.period]))
            cause = f"it runs at {found}, but the data's rate is {spelt(common)}, and actions mean something else at "
            fault = PlannableError(cause + "another rate. Import each rate by itself, with --episodes.")
            results[index] = _resampled(line, common) if may_resample else fault
    return results, float(f"{1 / (common * unit):.4g}") if unit else None


_AMBIGUOUS = "so two episodes may share its label. Name all the labelling columns: --episode-column A,B."


def _order(clock: Ticks, is_count: bool) -> Int[np.ndarray, "rows"] | None:
    """Rows that are reversed or out of place are sorted.

    A clock that restarts is not, since that would mix two runs.
    """
    changes = np.diff(clock)
    if changes.min() >= 0:
        return None
    rows = np.arange(len(clock))[:: -1 if (changes < 0).sum() > (changes > 0).sum() else 1]
    changes, order = np.diff(clock[rows]), rows[np.argsort(clock[rows], kind="stable")]
    spacings, is_shuffled = np.diff(clock[order]), (changes < 0).mean() > 1 / 3
    if is_count or is_shuffled:
        require(spacings.all() or not is_shuffled, f"its rows are out of order and some share a tick, {_AMBIGUOUS}")
        return order if spacings.all() else rows if rows[0] else None
    falls = np.flatnonzero(changes < 0)
    if (
        np.diff([-1, *falls, len(changes)]).min() >= SUSTAINED
        and (changes[falls] < -SUSTAINED * np.median(changes)).all()
    ):
        return rows if rows[0] else None  # long runs, each of which starts afresh
    close = 0.6 * np.median(changes[changes > 0]) if (changes > 0).any() else 0.0
    overlaps = (spacings <= close).sum() > ((changes >= 0) & (changes <= close)).sum()
    return order if not overlaps else rows if rows[0] else None


def _intervals(times: Ticks) -> Ticks:
    """A clock that is coarser than the rows gives many the same time, and they are spread evenly over its tick.

    One that is a little finer than the rows takes a double tick at even spacing, which is rounding and no gap.
    """
    intervals = np.diff(times)
    tick = np.quantile(intervals, 0.1, method="lower")
    if 0 < tick < COARSEST and intervals.max() > 1.9 * tick:
        kinds = [np.abs(intervals / tick - count) < 0.05 for count in (1, 2)]
        spacings, is_rounded = [np.diff(np.flatnonzero(kind)) for kind in kinds], kinds[0] | kinds[1]
        is_even = all(len(x) >= 4 and np.ptp(x) <= 2 for x in spacings)
        if is_even and is_rounded.mean() > 0.9 and np.ptp(np.flatnonzero(min(kinds, key=np.sum))) > len(intervals) / 2:
            return np.where(is_rounded, intervals[is_rounded].mean(), intervals)
    if intervals.all() or (intervals == 0).mean() < 0.2:
        return intervals
    ends = np.flatnonzero(intervals)
    tick, counts = np.median(np.abs(intervals[ends])), np.diff(ends)
    period = tick / (counts.mean() if len(counts) else len(times) / 2)
    return np.where((intervals < 0) | (intervals > 1.5 * tick), intervals, period)


def _gaps(intervals: Ticks) -> Bool[np.ndarray, "rows"]:
    if intervals.max() <= 1.5 * intervals.min() or not (intervals > 0).any():
        return np.zeros(len(intervals), bool)
    period = np.quantile(intervals[intervals > 0], 0.5, method="lower")
    excess = intervals - period
    limit = max(LOST * period, SPREADS * 1.48 * np.quantile(np.abs(excess), 0.5, method="lower"))
    is_late = excess > limit
    made_up = np.convolve(np.where(is_late | (intervals < 0), 0, excess), np.ones(2 * CATCH_UP + 1))[CATCH_UP:-CATCH_UP]
    return is_late & (excess + np.minimum(made_up, 0) > LOST * period)


def _extremes(intervals: Ticks) -> tuple[float, float] | None:
    """Give the shortest and the longest period that the clock sustains, if they are different rates."""
    if len(intervals) < 2 * SUSTAINED or intervals.max() <= 1.3 * intervals.min():
        return None
    stretches = np.lib.stride_tricks.sliding_window_view(intervals, SUSTAINED)[:: SUSTAINED // 2]
    low, middle, high = np.quantile(stretches, [0.1, 0.5, 0.9], axis=1)
    steady = middle[(low > 0) & (high < 1.15 * low)]
    return (float(steady.min()), float(steady.max())) if len(steady) and steady.max() > 1.3 * steady.min() else None


def _resampled(line: Timeline, period: float) -> Timeline:
    """Keep the row nearest each tick of the slower clock. Where there is none, or the clock restarts, the run ends."""
    assert line.times is not None
    runs: list[Rows] = []
    for rows in np.split(np.arange(len(line.times)), np.flatnonzero(np.diff(line.times) < 0) + 1):
        for part in np.split(rows, np.flatnonzero(np.diff(line.times[rows]) > (1 + LOST) * period) + 1):
            times = line.times[part]
            grid = np.arange(times[0], times[-1] + np.diff(times).min(initial=period) / 2 + period / 1e3, period)
            runs.append(np.unique(part[np.rint(np.interp(grid, times, np.arange(len(times)))).astype(int)]))
    return replace(line, runs=runs, period=period, extremes=None)
