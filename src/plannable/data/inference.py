"""Infer a schema from episodes: the ranges of their sensors, and the kinds and limits of their actions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from plannable.data.action_kinds import FILMED_STEPS, Responses, Sensor
from plannable.data.episode import ActionSpace, Episode, is_image, kind_of
from plannable.data.images import picture_statistics
from plannable.data.schema import ActionDimension, ActionKind, Declared, Field, Schema
from plannable.runtime.errors import require

SAMPLED_STEPS, SAMPLED_EPISODES = 6000, 60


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
    """Say whether each command, which follows the one `before`, asks for a clear movement."""
    is_absolute, activity, rest = np.array([(x.kind == "absolute", x.activity or np.inf, x.rest) for x in dimensions]).T
    return np.asarray((np.abs(commands - np.where(is_absolute, before, rest)) > activity / 2).any(-1))


def _sampled(episodes: Sequence[Episode]) -> list[Episode]:
    """Give the beginnings of episodes from all over the data."""
    chosen = episodes[:: -(-len(episodes) // SAMPLED_EPISODES) or 1]
    steps = SAMPLED_STEPS // max(len(chosen), 1) + 100

    def cut(values: Any, rows: int) -> Any:
        return None if values is None else values[:rows]

    seen = ({name: x[: steps + 1] for name, x in each.observations.items()} for each in chosen)
    return [Episode(own, cut(x.actions, steps), cut(x.state, steps + 1)) for own, x in zip(seen, chosen, strict=True)]


def _groups(arrays: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Give many short episodes at a time: their rows, and the row at which each but the first begins."""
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
    """Count it in steps under commands to move, as an agent counts them."""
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
        rest, can_rest = Responses(sample, named, [None]).calmest()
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
    evidence = Responses(sample, named, [x.name for x in given])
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
        size = float(np.sqrt(np.square(activity).mean())) if high[index] > low[index] else 0.0
        lead = sensor and _max_lead(acted, index, sensor)
        dimensions.append(ActionDimension(given[index].name, kind, sensor, float(change[index]), lead, size))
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
