"""Infer a schema from episodes.

The kind of each action dimension comes from how the world answered it. A target is followed by a sensor in the same
units. A relative command is followed by the *change* of a sensor. With no such sensor, the scene moves either when the
command changes or when it is large. Names decide only what behaviour cannot, such as a velocity that has its own
sensor.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float

from plannable.data.episode import ActionSpace, Episode
from plannable.data.images import picture_statistics
from plannable.data.modalities import is_image, kind_of, words
from plannable.data.schema import ActionDimension, ActionKind, Declared, Field, Schema
from plannable.runtime.errors import require

SAMPLED_STEPS, SAMPLED_EPISODES, WIDEST = 6000, 60, 256
FILMED_STEPS = 60  # of each sampled episode, for what is measured on frames
LAGS = (1, 3, 8)  # steps after which a sensor may have caught up with its target
FOLLOWS = 0.7  # the largest error of a sensor against its target, over the target's deviation
RATE_WORDS = {"vel", "velocity", "speed", "twist", "torque", "tau", "force", "effort", "thrust", "throttle", "rpm"}
RATE_WORDS |= {"qvel", "omega", "vx", "vy", "vz", "wx", "wy", "wz", "dq", "qd", "qdot", "accel", "acceleration"}
POSITION_WORDS = {"pos", "position", "angle", "axis", "joint", "actuator"}  # beside which "linear" names no velocity

Sensor = tuple[str | None, int]  # a modality, or None for the logged state, and one of its dimensions


def infer_schema(
    episodes: Sequence[Episode],
    space: ActionSpace | None,
    named: Schema | None = None,
    declared: Declared | None = None,
) -> Schema:
    """`named` holds what the source itself says, and `declared` what the user does."""
    named, declared = named or Schema(), declared or Declared()
    require(declared.rate is None or 0 < declared.rate < np.inf, f"--rate must be positive, but is {declared.rate}.")
    acted = [episode for episode in episodes if episode.actions is not None]
    sample = _sampled([episode for episode in acted if episode.observations] or episodes)
    actions = _dimensions(acted, sample, space, named, declared) if acted and space else ()
    fields = {}
    for name in dict.fromkeys(name for episode in episodes for name in episode.observations):
        holders = [episode for episode in episodes if name in episode.observations]
        fields[name] = _measured(named.fields.get(name, Field()), name, holders, actions)
    return replace(named, rate=declared.rate or named.rate, fields=fields, actions=actions)


def is_moving(
    commands: Float[np.ndarray, "*batch action"], before: np.ndarray, dimensions: Sequence[ActionDimension]
) -> Bool[np.ndarray, "*batch"]:
    """Whether each command, which follows the one `before`, asks for a clear movement."""
    is_absolute, activity, rest = np.array([(x.kind == "absolute", x.activity or np.inf, x.rest) for x in dimensions]).T
    return np.asarray((np.abs(commands - np.where(is_absolute, before, rest)) > activity / 2).any(-1))


def _sampled(episodes: Sequence[Episode]) -> list[Episode]:
    """The beginnings of episodes from all over the data."""
    chosen = episodes[:: -(-len(episodes) // SAMPLED_EPISODES) or 1]
    steps = SAMPLED_STEPS // max(len(chosen), 1) + 100
    return [
        Episode(
            {name: values[: steps + 1] for name, values in each.observations.items()},
            None if each.actions is None else each.actions[:steps],
            None if each.state is None else each.state[: steps + 1],
        )
        for each in chosen
    ]


def _groups(arrays: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Many short episodes at a time: their rows, and the row at which each but the first begins."""
    count = max(1, 100_000 // max(map(len, arrays)))
    for first in range(0, len(arrays), count):
        group = arrays[first : first + count]
        yield np.concatenate(group), np.cumsum([len(x) for x in group[:-1]], dtype=int)


def _measured(field: Field, name: str, episodes: Sequence[Episode], actions: Sequence[ActionDimension]) -> Field:
    first = episodes[0].observations[name]
    if first.dtype.kind == "U" or kind_of(name, first.shape[1:], first.dtype) == "audio":
        return field
    columns = [episode.observations[name] for episode in episodes]
    if is_image(first.shape[1:]):
        some = columns[:: -(-len(columns) // SAMPLED_EPISODES)]
        frames = np.concatenate([x[np.linspace(0, len(x) - 1, 240 // len(some)).astype(int)] for x in some])
        contrast, smoothness = (float(x.min()) for x in picture_statistics(frames))
        field = replace(field, contrast=contrast, smoothness=smoothness)
    else:
        ranges = np.array([(rows.min(0), rows.max(0)) for rows, _ in _groups(columns)])
        field = replace(field, low=tuple(ranges[:, 0].min(0).tolist()), high=tuple(ranges[:, 1].max(0).tolist()))
    acted = _sampled([episode for episode in episodes if episode.actions is not None]) if actions else []
    return replace(field, longest_repeat=_longest_repeat(name, acted, actions))


def _longest_repeat(name: str, episodes: Sequence[Episode], dimensions: Sequence[ActionDimension]) -> int | None:
    """In steps under commands to move, as an agent counts them."""
    longest = repeats = total = 0
    for episode in episodes:
        assert episode.actions is not None
        values = episode.observations[name]
        values = values[:FILMED_STEPS] if is_image(values.shape[1:]) else values
        actions = episode.actions[: len(values) - 1]
        same = _repeats(values)
        moving = is_moving(actions, np.concatenate([actions[:1], actions[:-1]]), dimensions)
        longest = max(longest, int(np.bincount(np.cumsum(~same), same & moving).max()))
        repeats, total = repeats + int((same & moving).sum()), total + int(moving.sum())
    return longest if 4 * repeats < 3 * total else None


def _repeats(values: np.ndarray) -> Bool[np.ndarray, "steps"]:
    """A glance tells most frames apart, so that few are compared whole."""
    rows = values.reshape(len(values), -1)
    glance = rows[:, :: 1 + rows.shape[1] // 500 * 3]
    same = (glance[1:] == glance[:-1]).all(1)
    if glance.shape != rows.shape:
        same[same] = [np.array_equal(rows[step], rows[step + 1]) for step in np.flatnonzero(same)]
    return same


def _dimensions(
    acted: Sequence[Episode], sample: Sequence[Episode], space: ActionSpace, named: Schema, declared: Declared
) -> tuple[ActionDimension, ...]:
    width = len(space.low)
    given = named.actions if len(named.actions) == width else (ActionDimension(),) * width
    if space.choices:
        require(not declared.action_kind and not declared.max_change, "Discrete actions have no other kind or limit.")
        rest, can_rest = _Evidence(sample, named, [None]).calmest()
        return (replace(given[0], kind="discrete", activity=1.0, rest=rest, can_rest=can_rest),)
    low, high, change = np.full(width, np.inf), np.full(width, -np.inf), np.zeros(width)
    for rows, firsts in _groups([episode.actions for episode in acted if episode.actions is not None]):
        steps = np.abs(np.diff(rows, axis=0))
        steps[firsts - 1] = 0
        low, high = np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))
        change = np.maximum(change, steps.max(0, initial=0))
    change = np.where(change > 0, change, high - low)  # a command that changes only between episodes
    change = np.array(
        [logged if x.max_change is None else x.max_change for x, logged in zip(given, change, strict=True)]
    )
    if declared.max_change:
        require(
            len(declared.max_change) in (1, width) and all(0 < x < np.inf for x in declared.max_change),
            f"--max-change takes 1 or {width} positive numbers, not {list(declared.max_change)}.",
        )
        change = np.broadcast_to(declared.max_change, width)
    evidence = _Evidence(sample, named, [x.name for x in given])
    kinds = _declared_kinds(declared, width) or [x.kind for x in given]
    if "unknown" in kinds:
        inferred = evidence.kinds(low, high)
        kinds = [found if kind == "unknown" else kind for kind, found in zip(kinds, inferred, strict=True)]
    followed = _declared_sensors(declared, sample, width) or (evidence.followers() if "absolute" in kinds else {})
    dimensions = []
    for index, kind in enumerate(kinds):
        name, place = (not declared.target_of and given[index].sensor) or followed.get(index, (None, 0))
        sensor = (name, place) if name is not None and kind == "absolute" else None
        activity = (evidence.changes if kind == "absolute" else evidence.commands)[:, index]
        dimensions.append(
            ActionDimension(
                given[index].name,
                kind,
                sensor,
                float(change[index]),
                sensor and _max_lead(acted, index, sensor),
                float(np.sqrt(np.square(activity).mean())) if high[index] > low[index] else 0.0,
            )
        )
    return tuple(dimensions)


def _max_lead(episodes: Sequence[Episode], index: int, sensor: tuple[str, int]) -> float:
    logs = ((x.actions, x.observations.get(sensor[0])) for x in episodes[:: len(episodes) // 200 + 1])
    gaps = [np.abs(a[:, index] - s[:-1, sensor[1]]).max() for a, s in logs if a is not None and s is not None]
    return float(max(gaps, default=0))


def _declared_kinds(declared: Declared, width: int) -> list[ActionKind]:
    spelt = declared.action_kind or ("absolute" if declared.target_of else "")
    kinds: list[ActionKind] = [kind.strip().lower() for kind in spelt.split(",") if spelt]  # type: ignore[misc]
    require(
        len(kinds) in (0, 1, width) and set(kinds) <= {"absolute", "relative"},
        f"--action-kind is absolute, relative, or a list of {width} of those, not '{spelt}'.",
    )
    return kinds * width if len(kinds) == 1 else kinds


def _declared_sensors(declared: Declared, sample: Sequence[Episode], width: int) -> dict[int, Sensor]:
    if declared.target_of is None:
        return {}
    vectors = {name: x.shape[1] for each in sample for name, x in each.observations.items() if x.ndim == 2}
    require(declared.target_of in vectors, f"--target-of must be one of the observed vectors, {list(vectors)}.")
    return {index: (declared.target_of, index) for index in range(min(width, vectors[declared.target_of]))}


class _Evidence:
    """Sampled steps, with what every sensor read before and after each command."""

    def __init__(self, sample: Sequence[Episode], named: Schema, action_names: Sequence[str | None]) -> None:
        first = sample[0]
        vectors = [name for name, x in first.observations.items() if x.ndim == 2 and x.dtype.kind == "f"]
        self._sample = [x for x in sample if x.observations.keys() >= first.observations.keys()]
        has_state = all(x.state is not None for x in self._sample)

        def readings(episode: Episode) -> np.ndarray:
            parts = [*(episode.observations[name] for name in vectors), *[episode.state] * has_state]
            return np.concatenate([np.empty((episode.frames, 0)), *(x[:, :WIDEST] for x in parts if x is not None)], 1)

        self.sensors: list[Sensor] = [(n, i) for n in vectors for i in range(first.observations[n][0, :WIDEST].size)]
        logs = [readings(episode) for episode in self._sample]
        self.sensors += [(None, i) for i in range(logs[0].shape[1] - len(self.sensors))]
        taken = [np.asarray(episode.actions, np.float64) for episode in self._sample]
        self.commands = np.concatenate(taken)
        self.changes = np.concatenate([np.diff(x, axis=0, prepend=x[:1]) for x in taken])
        self._moves = np.concatenate([np.diff(x, axis=0) for x in logs])
        self._later = [
            np.concatenate([x[np.minimum(np.arange(len(x) - 1) + lag, len(x) - 1)] for x in logs]) for lag in LAGS
        ]
        self._action_names = [name or "" for name in action_names]
        self._sensor_names = [_sensor_name(named, *sensor) for sensor in self.sensors]

    def followers(self) -> dict[int, Sensor]:
        """For each dimension that looks like a target, the sensor that follows it. Observed sensors come first."""
        return {index: self.sensors[column] for index, column in self._matches().items()}

    def kinds(self, low: np.ndarray, high: np.ndarray) -> list[ActionKind]:
        matches, steps = self._matches(), len(self.commands)
        drives = np.abs(_correlations(self.commands, self._moves)) - 2 / np.sqrt(steps)
        is_smooth = self.changes.var(0) < 0.3 * self.commands.var(0)
        trackers = self._trackers() | matches
        is_other = ~np.isin(self._later[0].sum(0), self._later[0].sum(0)[list(trackers.values())])  # nor a copy of one
        resembles = _correlations(self.commands, self._later[1]).max(1, initial=0) > 0.8
        is_switch = np.array([len(np.unique(x)) == 2 for x in self.commands.T]) & is_smooth
        kinds: list[ActionKind] = []
        for index, name in enumerate(self._action_names):
            said = words(name) | (words(self._sensor_names[trackers[index]]) if index in trackers else set())
            is_named = said & RATE_WORDS or "delta" in words(name)
            is_named = is_named or (said & {"linear", "angular"} and not said & POSITION_WORDS)
            # Smooth demonstrations correlate with much by chance, so it takes more to call their targets velocities.
            driving = drives[index, is_other].max(initial=0) > (0.9 if index in trackers and is_smooth[index] else 0.4)
            is_unlike = index not in matches and is_smooth[index] and 2 * len(matches) > len(low) and resembles[index]
            if is_named or (driving and not is_unlike) or (index in trackers and self._is_speed(trackers[index])):
                kinds.append("relative")
            elif index in trackers or is_unlike or (is_switch[index] and not is_switch.all()):
                kinds.append("absolute")
            elif low[index] == high[index]:
                kinds.append("absolute" if low[index] else "relative")
            else:
                kinds.append("unknown")
        if "unknown" in kinds:
            rest = np.array(kinds) == "unknown"
            excludes_zero = (low > 0) | (high < 0)
            verdict = self._by_motion(rest) if rest.mean() > 0.5 else "unknown"
            if verdict == "absolute" and not is_smooth[rest].any():
                verdict = "unknown"
            for index in np.flatnonzero(rest).tolist():
                kinds[index] = "absolute" if verdict == "unknown" and excludes_zero[index] else verdict
        return kinds

    def _trackers(self) -> dict[int, int]:
        """For each dimension, a sensor that follows it closely in whatever units, such as ticks for a share."""
        if not self.sensors or len(self.commands) < 4 * len(self._sample):
            return {}
        changes = np.diff(self.commands, axis=0)
        is_within = (changes == self.changes[1:]).all(1)  # of one episode
        alike = np.max(
            [
                np.minimum(
                    _correlations(self.commands, x), _correlations(changes[is_within], np.diff(x, axis=0)[is_within])
                )
                for x in self._later
            ],
            0,
        )
        return {index: int(row.argmax()) for index, row in enumerate(alike) if row.max() > 0.9}

    def _is_speed(self, column: int) -> bool:
        """Whether a sensor reads how fast another changes, or how fast two neighbouring coordinates do together."""
        moves = np.abs(self._moves)
        moves = np.where(moves > 3 * np.quantile(moves, 0.95, axis=0), np.nan, moves)  # where an angle wraps round
        speeds = np.concatenate([moves, np.hypot(moves[:, 1:], moves[:, :-1])], 1)
        reading = np.abs(self._later[0][:, column, None])
        speeds = np.where(np.isnan(speeds), reading * np.nanmean(speeds, 0) / (reading.mean() + 1e-12), speeds)
        is_proportional = reading.T @ speeds > 0.97 * np.linalg.norm(reading) * np.linalg.norm(speeds, axis=0)
        return bool((is_proportional & (_correlations(reading, speeds) > 0.9 + 8 / len(reading))).any())

    def _matches(self) -> dict[int, int]:
        if not self.sensors:
            return {}
        origin = self.commands.mean(0).mean()  # which keeps large coordinates from cancelling
        commands, readings = self.commands - origin, [x - origin for x in self._later]
        squares = [np.square(commands).sum(0)[:, None] + np.square(x).sum(0) - 2 * commands.T @ x for x in readings]
        errors = np.sqrt(np.maximum(np.min(squares, 0), 0) / len(commands))
        shares = errors / (commands.std(0)[:, None] + 1e-12)
        is_namesake = np.array(
            [[bool(a) and _stem(a) == _stem(s) for s in self._sensor_names] for a in self._action_names]
        )
        is_state = np.array([name is None for name, _ in self.sensors])
        fits = (shares < np.where(is_namesake, 1, FOLLOWS)) & (_correlations(commands, readings[1]) > 0.3)
        fits |= (shares < 0.2) & (commands.std(0) > 1e-9)[:, None]
        # A sensor that sums a command resembles it too, but moves with the command rather than with its lead.
        moves, before = self._moves - self._moves.mean(0), readings[0] - self._moves
        leads = commands.var(0)[:, None] + before.var(0) - 2 * commands.T @ (before - before.mean(0)) / len(before)
        with_lead = (commands.T @ moves - (before * moves).sum(0)) / len(moves)
        with_lead /= np.sqrt(np.maximum(leads, 0)) * moves.std(0) + 1e-18
        fits &= _correlations(commands, moves) < np.maximum(with_lead, 0.7)
        ranks = np.where(fits, shares - is_namesake + 2 * is_state, np.inf)
        matches: dict[int, int] = {}
        for index, column in zip(*np.unravel_index(np.argsort(ranks, None)[: fits.sum()], ranks.shape), strict=True):
            if index not in matches and column not in matches.values():
                matches[int(index)] = int(column)
        if not matches:
            return matches
        # A joint that hardly moved shows no following, but lies where its neighbours' order says, and as close.
        offset = int(np.median([column - index for index, column in matches.items()]))
        usual = np.median([errors[pair] for pair in matches.items()])
        for index in set(range(len(errors))) - set(matches):
            column = int(is_namesake[index].argmax()) if is_namesake[index].any() else index + offset
            is_idle = commands[:, index].std() < 2 * usual and 0 <= column < len(self.sensors)
            is_telling = is_namesake[index].any() or (
                is_idle and abs(self.commands[:, index].mean()) > 2 * errors[index, column]
            )
            if is_idle and is_telling and column not in matches.values() and errors[index, column] < 3 * usual:
                matches[index] = column
        return matches

    def calmest(self) -> tuple[float, bool]:
        """The choice under which the least moved, and whether that is clearly less than under the others."""
        motion, rows = self._motion()
        choices = self.commands[rows, 0]
        means = {float(choice): float(motion[choices == choice].mean()) for choice in np.unique(choices)}
        return min(means, key=means.__getitem__), min(means.values()) <= 0.7 * max(means.values())

    def _motion(self) -> tuple[Float[np.ndarray, "some"], np.ndarray | slice]:
        """How much the first camera's picture changed, or with no camera the sensors, and on which steps."""
        motions, kept = [], []
        for episode in self._sample:
            frames = next((x for x in episode.observations.values() if is_image(x.shape[1:])), None)
            if frames is None:
                break
            stride = max(1, max(frames.shape[1:3]) // 48)
            small = frames[:FILMED_STEPS, ::stride, ::stride].astype(np.int16)
            motions.append(np.abs(np.diff(small, axis=0)).mean((1, 2, 3)))
            kept.append(np.arange(len(frames) - 1) < len(small) - 1)
        rows = np.concatenate(kept) if kept else slice(None)
        return np.concatenate(motions) if kept else _sizes(self._moves), rows

    def _by_motion(self, dimensions: Bool[np.ndarray, "action"]) -> ActionKind:
        """Whether the scene moves when these commands change, or when they are large."""
        motion, rows = self._motion()
        sizes = np.stack([_sizes(x[rows][:, dimensions]) for x in (self.changes, self.commands)], 1)
        when_changing, when_large = _correlations(sizes, motion[:, None])[:, 0]
        if abs(when_changing - when_large) < 0.15 + 2 / np.sqrt(len(motion)) or max(when_changing, when_large) < 0.25:
            return "unknown"
        return "absolute" if when_changing > when_large else "relative"


def _sizes(values: Float[np.ndarray, "steps width"]) -> Float[np.ndarray, "steps"]:
    return np.linalg.norm(values / (values.std(0) + 1e-12), axis=1)


def _correlations(first: Float[np.ndarray, "steps a"], second: Float[np.ndarray, "steps b"]) -> np.ndarray:
    first, second = ((x - x.mean(0)) / (x.std(0) + 1e-9) for x in (first, second))
    return first.T @ second / len(first)


def _sensor_name(named: Schema, modality: str | None, index: int) -> str:
    names = named.state_names if modality is None else named.fields.get(modality, Field()).names
    return names[index] if names else modality or ""


def _stem(name: str) -> str:
    """What is left of a name without the words that mark a command or a reading."""
    roles = {"action", "cmd", "command", "target", "goal", "state", "observation", "obs", "pos", "position"}
    letters = ("".join(group) for _, group in itertools.groupby(name.lower(), str.isalnum))
    stem = " ".join(word for word in letters if word.isalnum() and word not in roles)
    return stem if any(map(str.isalpha, stem)) else name
