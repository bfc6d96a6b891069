"""Tell the kind of each action dimension from how the world answered it.

A target is followed by a sensor in the same
units. A relative command is followed by the *change* of a sensor. With no such sensor, the scene moves either when the
command changes or when it is large. Names decide only what behaviour cannot, such as a velocity that has its own
sensor.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from plannable.data.episode import Episode, is_image, words
from plannable.data.schema import ActionKind, Field, Schema

WIDEST = 256  # values of a sensor that are looked at
FILMED_STEPS = 60  # of each sampled episode, for what is measured on frames
LAGS = (1, 3, 8)  # steps after which a sensor may have caught up with its target
FOLLOWS = 0.7  # the largest error of a sensor against its target, over the target's deviation
RATE_WORDS = {"vel", "velocity", "speed", "twist", "torque", "tau", "force", "effort", "thrust", "throttle", "rpm"}
RATE_WORDS |= {"qvel", "omega", "vx", "vy", "vz", "wx", "wy", "wz", "dq", "qd", "qdot", "accel", "acceleration"}
POSITION_WORDS = {"pos", "position", "angle", "axis", "joint", "actuator"}  # beside which "linear" names no velocity
Sensor = tuple[str | None, int]  # a modality, or None for the logged state, and one of its dimensions


class Responses:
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
        """Find for each dimension that looks like a target, the sensor that follows it. Observed sensors come first."""
        return {index: self.sensors[column] for index, column in self._matches().items()}

    def kinds(self, low: np.ndarray, high: np.ndarray) -> list[ActionKind]:
        matches, steps = self._matches(), len(self.commands)
        drives = np.abs(_correlations(self.commands, self._moves)) - 2 / np.sqrt(steps)
        is_smooth = self.changes.var(0) < 0.3 * self.commands.var(0)
        trackers = self._trackers() | matches
        are_speeds = self._are_speeds() if trackers else np.zeros(0, bool)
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
            if is_named or (driving and not is_unlike) or (index in trackers and are_speeds[trackers[index]]):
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
        """Find for each dimension, a sensor that follows it closely in whatever units, such as ticks for a share."""
        if not self.sensors or len(self.commands) < 4 * len(self._sample):
            return {}
        changes = np.diff(self.commands, axis=0)
        is_within = (changes == self.changes[1:]).all(1)  # of one episode
        levels = [_correlations(self.commands, x) for x in self._later]
        steps = [_correlations(changes[is_within], np.diff(x, axis=0)[is_within]) for x in self._later]
        alike = np.minimum(levels, steps).max(0)
        return {index: int(row.argmax()) for index, row in enumerate(alike) if row.max() > 0.9}

    def _are_speeds(self) -> Bool[np.ndarray, "sensors"]:
        """Say which sensors read how fast another changes, or how fast two neighbouring coordinates do together."""
        moves = np.abs(self._moves)
        is_usual = (moves <= 3 * np.quantile(moves, 0.95, axis=0) + 1e-12) | (moves < 3)  # An angle wraps by more.
        moves, readings = moves[is_usual.all(1)], np.abs(self._later[0][is_usual.all(1)])
        speeds = np.concatenate([moves, np.hypot(moves[:, 1:], moves[:, :-1])], 1)
        sizes = np.outer(np.linalg.norm(readings, axis=0), np.linalg.norm(speeds, axis=0))
        is_alike = _correlations(readings, speeds) > 0.9 + 8 / len(readings)
        return np.asarray(((readings.T @ speeds > 0.97 * sizes) & is_alike).any(1))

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
        """Give the choice under which the least moved, and whether that is clearly less than under the others."""
        motion, rows = self._motion()
        choices = self.commands[rows, 0]
        means = {float(choice): float(motion[choices == choice].mean()) for choice in np.unique(choices)}
        return min(means, key=means.__getitem__), min(means.values()) <= 0.7 * max(means.values())

    def _motion(self) -> tuple[Float[np.ndarray, "some"], np.ndarray | slice]:
        """Say how much the first camera's picture changed, or with no camera the sensors, and on which steps."""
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
        """Say whether the scene moves when these commands change, or when they are large."""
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
    """Give what is left of a name without the words that mark a command or a reading."""
    roles = {"action", "cmd", "command", "target", "goal", "state", "observation", "obs", "pos", "position"}
    letters = ("".join(group) for _, group in itertools.groupby(name.lower(), str.isalnum))
    stem = " ".join(word for word in letters if word.isalnum() and word not in roles)
    return stem if any(map(str.isalpha, stem)) else name
