"""The goals that people can give beside a whole observation: examples, some values, a sentence or a reward.

A policy grounds each in *places*, which are remembered latents that achieve it, and the agent heads for the nearest.
Nothing here needs torch, so that a server's client can state them too.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from jaxtyping import Float

from plannable.data.episode import TEXT_BYTES, is_text, words
from plannable.data.images import PICTURE_SUFFIXES, read_picture
from plannable.data.observations import Inputs, Observation, flattened
from plannable.data.schema import Field
from plannable.data.store import STATE
from plannable.model.recipe import PLACES
from plannable.runtime.errors import PlannableError, require
from plannable.tasks.base import Task

if TYPE_CHECKING:
    from torch import Tensor

    from plannable.model.dynamics import State
    from plannable.world.world_model import WorldModel

MOST_EXAMPLES = 1024


class Grounded(Task):
    """A task whose embedding begins with its places. A policy makes that, with `ground`."""

    kind: ClassVar[str] = "places"  # the layout of the embedding, by which a server knows it
    is_place = True

    @staticmethod
    def places(goal: Any, latent: int) -> tuple[Any, Any]:
        """Give the latents (problems, places, latent) and their shortfalls, of an array or a tensor."""
        table = goal[:, : PLACES * (latent + 1)].reshape(len(goal), PLACES, latent + 1)
        return table[..., :-1], table[..., -1]

    def shown(self, inputs: Inputs) -> Mapping[str, Any]:
        """Give the observations that it holds, which have to be free of faults."""
        return {}

    def destination(self, model: "WorldModel", state: "State", goal: "Tensor") -> "Tensor":
        """Choose the place that takes the fewest steps, counting those that it falls short by."""
        places, shortfalls = self.places(goal, model.config.latent)
        steps = model.steps_between(state.summary[:, None], places, state.change[:, None]) + shortfalls
        return places.take_along_dim(steps.argmin(1)[:, None, None], 1)[:, 0]

    def gaps(self, latents: Any, goal: Any) -> Any:
        """Give the squared distance, per dimension, to each place."""
        return ((self.places(goal, latents.shape[-1])[0] - latents[:, None]) ** 2).mean(-1)

    def score(self, model: "WorldModel", trajectories: "Tensor", goal: "Tensor") -> "Tensor":
        places, shortfalls = self.places(goal, model.config.latent)
        return (model.steps_between(trajectories[:, :, -1:], places[:, None]) + shortfalls[:, None]).amin(-1)

    def is_met(self, model: "WorldModel", summaries: "Tensor", goal: "Tensor") -> "Tensor":
        return model.is_near(summaries[:, None], self.places(goal, model.config.latent)[0]).any(1)


class Rewarded(Grounded):
    """Its embedding goes on with the networks that score a plan. It is the same for a whole batch, and never ends."""

    kind = "rewards"


@dataclass(frozen=True, eq=False)
class Examples(Grounded):
    """Observations of success. What varies among them does not matter.

    They are a list, or one observation whose last leading axis runs over them. Axes before that make a batch.
    """

    observations: Any

    def shown(self, inputs: Inputs) -> dict[str, np.ndarray]:
        given = self.observations
        if isinstance(given, str | PathLike) and Path(given).is_dir():
            given = sorted(file for file in Path(given).iterdir() if file.suffix.lower() in PICTURE_SUFFIXES)
        if not isinstance(given, list | tuple):
            seen, batch = inputs.checked(with_pictures(given, inputs))
            stacked = {name: x.reshape(*batch or (1,), *x.shape[1:]) for name, x in seen.items()}
        else:
            require(0 < len(given) <= MOST_EXAMPLES, f"Give 1 to {MOST_EXAMPLES:,} examples, not {len(given):,}.")
            each = [inputs.named(with_pictures(x, inputs)) for x in given]
            require(all(x.keys() == each[0].keys() for x in each), "Every example must have the same modalities.")
            stacked = {name: inputs.stacked(name, [x[name] for x in each]) for name in each[0]}
        return stacked


@dataclass(frozen=True, eq=False)
class Values(Grounded):
    """Readings to reach, of which NaN and those left out are free.

    `wanted` is a vector, or a dict of vectors by modality and of numbers by the name of a joint. It may name the logged
    state or its dimensions too, and hold a picture.
    """

    wanted: Any

    def shown(self, inputs: Inputs) -> Mapping[str, Any]:
        return self.split(inputs)[1]

    def split(self, inputs: Inputs) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Give the vectors by modality or as the state, and apart from those any other modalities."""
        names, widths = _names(inputs), {name: shape[0] for name, shape in inputs.shapes.items()}
        sensors = [name for name in inputs.shapes if inputs.kinds[name] == "sensors"]
        if not isinstance(self.wanted, Mapping):
            require(len(sensors) == 1, f"Say which vector the values are for, with a dict. This model has {sensors}.")
        entries = flattened(self.wanted) if isinstance(self.wanted, Mapping) else {sensors[0]: self.wanted}
        modalities = {key: name for name in inputs.shapes for key in (*_only_key(inputs, name), name)}
        vectors: dict[str, np.ndarray] = {}
        others = {}

        def add(name: str, values: np.ndarray) -> None:
            before = vectors.get(name, values)
            require(
                before.shape[-1:] == values.shape[-1:]
                and (before.shape == values.shape or 1 in (before.ndim, values.ndim)),
                f"The goal gives values for '{name}' in different shapes: {before.shape} and {values.shape}.",
            )
            vectors[name] = np.where(np.isnan(values), before, values)

        for key, given in entries.items():
            if key in modalities and modalities[key] not in sensors:
                others[modalities[key]] = given
            elif key in modalities or key == STATE:
                add(modalities.get(key, STATE), _numbers(given, key))
            elif key.casefold() in names:
                name, index, width = names[key.casefold()]
                add(name, np.where(np.arange(width) == index, _numbers(given, key)[..., None], np.nan))
            else:
                known = [*inputs.shapes, *(x for x in names if "/" not in x)]
                require(key in inputs.schema.unused, f"The goal names '{key}', but this model knows {known}.")
        for name, values in vectors.items():
            width = widths.get(name, values.shape[-1] if values.ndim else 1)
            require(values.shape[-1:] == (width,), f"'{name}' must have {width} values, but is {values.shape}.")
        return {name: x for name, x in vectors.items() if not np.isnan(x).all()}, others


@dataclass(frozen=True, eq=False)
class Sentence(Grounded):
    """What some of the episodes' `task` said, in these words or in others. A list of sentences makes a batch."""

    text: str | Sequence[str]

    def __post_init__(self) -> None:
        require(np.size(self.text) and is_text(self.text), "A sentence must be text.")
        require(np.strings.str_len(np.asarray(self.text, str)).max() <= TEXT_BYTES, "The sentence is too long.")


OBSERVATION_WORDS = {"o", "ob", "obs", "observation", "image", "img", "frame", "pixels", "picture", "sensors"}
Labelled = Literal["state", "observation"]


@dataclass(frozen=True, eq=False)
class Reward(Rewarded):
    """Maximise the logged reward, or else what `function` gives for one logged state or for one observation.

    `of` says which of those it takes. By default that is an observation if its parameter is named like one, or if the
    data logged no state.
    """

    function: Callable[[Any], float] | None = None
    of: Labelled | None = None

    def __post_init__(self) -> None:
        require(self.function is None or callable(self.function), "Reward takes a function, or nothing.")
        require(self.of in (None, "state", "observation"), f"of is 'state' or 'observation', not {self.of!r}.")

    def takes(self) -> Labelled | None:
        if self.of or self.function is None:
            return self.of
        said = set[str]()
        with suppress(ValueError):  # which a built-in function may raise
            said = words(next(iter(inspect.signature(self.function).parameters), ""))
        return "state" if "state" in said else "observation" if said & OBSERVATION_WORDS else None

    def labels(self, logged: Mapping[str, np.ndarray], inputs: Inputs) -> Float[np.ndarray, "moments"]:
        """Call the function on each of the logbook's moments, which come as columns."""
        assert self.function is not None
        names = {name: x.names for name, x in inputs.schema.fields.items()}
        names = names if logged.keys() == inputs.shapes.keys() else {STATE: inputs.schema.state_names}
        columns = {name: Named.of(rows, name, names.get(name)) for name, rows in logged.items()}
        moments = zip(*columns.values(), strict=False)
        given = (row[0] if len(row) == 1 else Readings(zip(columns, row, strict=True)) for row in moments)
        try:
            rewards = np.array([np.asarray(self.function(x), float).item() for x in given])
        except (TypeError, ValueError, IndexError, KeyError) as error:
            shapes = ", ".join(f"'{name}' {rows.shape[1:]}" for name, rows in logged.items())
            raise PlannableError(
                f"The reward function must give one number for {shapes}, but failed with {error!r}. To choose what it "
                "takes, pass of='state' or of='observation'."
            ) from error
        require(np.isfinite(rewards).all(), "The reward function gave NaN or infinity.")
        return rewards


@dataclass(frozen=True, eq=False)
class LabelledReward(Rewarded):
    """A reward for each of the first moments of the logbook, which is how a function reaches a server."""

    rewards: Float[np.ndarray, "moments"]


class Named(np.ndarray):
    """A row that also answers to its own name and to those of its dimensions."""

    _keys: Mapping[str, Any] = {}

    @classmethod
    def of(cls, rows: np.ndarray, name: str, names: Sequence[str] | None) -> list[Any]:
        if rows.ndim == 1:  # of text
            return rows.tolist()
        keys, views = {name: ..., **{key: i for i, key in enumerate(names or ())}}, [x.view(cls) for x in rows]
        for view in views:
            view._keys = keys
        return views

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return np.asarray(self)[key]
        return self if self._keys[key] is ... else np.asarray(self)[self._keys[key]]


class Readings(dict[str, Any]):
    """Modalities by name, which also answer to the names of their dimensions."""

    def __missing__(self, key: str) -> Any:
        for row in self.values():
            if key in getattr(row, "_keys", ()):
                return row[key]
        raise KeyError(key)


def as_goal(goal: Any, inputs: Inputs) -> Observation | Task:
    """Tell what a user means. It is an observation, with any paths read as pictures, unless it has to be a task."""
    if isinstance(goal, Task):
        return goal
    goal = with_pictures(goal, inputs)
    if not isinstance(goal, Mapping):
        kinds = list(inputs.kinds.values())
        if kinds != ["text"] and _is_words(goal):
            return Sentence(goal)
        return Values(goal) if "sensors" in kinds and _has_nan(goal) else goal
    names, keys = _names(inputs), {key for name in inputs.shapes for key in (name, *_only_key(inputs, name))}
    entries = {key: x for key, x in flattened(goal).items() if key not in inputs.schema.unused}
    readings = {
        key: names.get(key.casefold(), [key])[0] for key in entries if key in keys or key.casefold() in (STATE, *names)
    }
    names_state = any(key != owner == STATE and key not in keys for key, owner in readings.items())
    if not ((names_state and STATE not in inputs.shapes) or any(_has_nan(entries[key]) for key in readings)):
        try:
            inputs.named(goal)
        except PlannableError:
            if not any(key.casefold() in (STATE, *names) for key in flattened(goal)):
                raise
        else:
            return goal
    vectors, others = Values(goal).split(inputs)
    require(vectors or others, "Every value of the goal is NaN, so it asks for nothing.")
    return Values(goal) if vectors else others


def with_pictures(given: Any, inputs: Inputs) -> Any:
    """Read the paths that stand for pictures."""
    cameras = [name for name, kind in inputs.kinds.items() if kind == "image"]
    if isinstance(given, Mapping):
        keys = {key for name in cameras for key in (name, *_only_key(inputs, name))}
        return {k: read_picture(x) if k in keys and isinstance(x, str | PathLike) else x for k, x in given.items()}
    is_path = isinstance(given, PathLike) or (isinstance(given, str) and given.lower().endswith(PICTURE_SUFFIXES))
    return read_picture(given) if is_path and cameras else given


def _only_key(inputs: Inputs, name: str) -> tuple[str, ...]:
    keys = inputs.schema.fields.get(name, Field()).keys
    return keys if len(keys) == 1 and (inputs.kinds[name] != "sensors" or inputs.shapes[name] != (1,)) else ()


def _names(inputs: Inputs) -> dict[str, tuple[str, int, int]]:
    """Give the vector, the place and the width for each name of a dimension. A sensor's comes before the state's."""
    schema = inputs.schema
    named = {STATE: schema.state_names, **{name: x.names for name, x in schema.fields.items() if name in inputs.shapes}}
    return {
        (prefix + key).casefold(): (name, index, len(keys))
        for name, keys in named.items()
        if keys
        for index, key in enumerate(keys)
        for prefix in ("", f"{name}/", *(f"{x}/" for x in schema.fields.get(name, Field()).keys))
    }


def _numbers(given: Any, name: str) -> np.ndarray:
    try:
        values = np.array(given.cpu() if hasattr(given, "cpu") else given, np.float64)
    except TypeError, ValueError:
        raise PlannableError(f"The goal's '{name}' must be numbers, with NaN for any that is free.") from None
    require(values.size and not np.isinf(values).any(), f"The goal's '{name}' is empty or infinite.")
    return values


def _is_words(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return bool(given) and all(isinstance(x, str) for x in given)
    return isinstance(given, str) or (isinstance(given, np.ndarray) and given.dtype.kind in "UT")


def _has_nan(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return any(x is None or _has_nan(x) for x in given)
    differs = given != given
    return bool(differs.any() if hasattr(differs, "any") else differs)
