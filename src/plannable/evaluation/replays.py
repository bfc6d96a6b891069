"""Goals for an environment that cannot be set to a state: reset it with a seed, and replay random actions.

Success is the environment's own signal if it gives one for any goal. Otherwise it is the distance between states.
Only an environment that has no state at all is judged by its pictures.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import gymnasium as gym
import numpy as np
from jaxtyping import Bool, Float

from plannable.data.images import shrink
from plannable.data.observations import Observation
from plannable.envs.gymnasium_env import GymnasiumEnv, Observe
from plannable.envs.simulator import Actions
from plannable.evaluation.runner import do_nothing, run
from plannable.evaluation.suites import Runs, Suite, checked_count, goal_offset
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.progress import Progress
from plannable.world.world_model import WorldModel

TOLERANCE = 0.1  # of the median squared distance from a start to its goal
PILOTS = 24  # replays that measure that median
COMPARED_SIZE = 24  # pixels, few enough that near misses are near
TRIES_PER_GOAL = 20

Values = Float[np.ndarray, "values"]


@dataclass(frozen=True)
class Judge:
    env: GymnasiumEnv
    scale: Values  # under which a distance below 1 has reached a goal
    uses_reward: bool  # whether the environment's `compute_reward` says when

    def distance(self, goal: Values) -> float:
        return float(np.linalg.norm((_judged_values(self.env) - goal) * self.scale))

    def has_reached(self, goal: Values) -> bool:
        if self.uses_reward:
            return self.env.reward_for(_judged_values(self.env), goal) >= self.env.reward_for(goal, goal)
        return self.distance(goal) < 1

    @classmethod
    def of(cls, env: GymnasiumEnv, paths: Sequence[Float[np.ndarray, "steps values"]]) -> "Judge":
        """A goal picture shows no velocity, so for a model that sees only pictures, velocities do not count."""
        starts, ends = (np.stack([path[side] for path in paths]) for side in (0, -1))
        spread, has_goals = np.concatenate([starts, ends]).std(0), env.achieved_goal() is not None
        scale = 1 / np.where(spread > 0, spread, np.inf) if env.state() is not None else np.ones_like(spread)
        if env.observe == "pixels" and env.state() is not None and not has_goals:
            scale = scale * ~_are_velocities(paths)
        scale = scale / np.sqrt(TOLERANCE * np.median(np.square((ends - starts) * scale).sum(1)) + 1e-12)
        rewards = {env.reward_for(x, path[-1]) for path in paths for x in path} if has_goals else ()
        return cls(env, scale, uses_reward=len(rewards) == 2)  # A dense reward has no threshold.


@dataclass(frozen=True)
class Replays(Suite):
    """Its starts are seeds, and its goals are the states that were reached."""

    judge: Judge
    targets: Sequence[Values]
    observations: Sequence[Mapping[str, np.ndarray]]  # of the goals

    def __getitem__(self, some: slice) -> Self:
        return replace(super().__getitem__(some), targets=self.targets[some], observations=self.observations[some])

    def batches(self) -> Iterator[Runs]:
        return (_Run(self, index) for index in range(len(self)))


class _Run:
    """One attempt, as a batch of one, since there may be only one copy of the environment."""

    totals: Mapping[str, np.ndarray] = {}

    def __init__(self, suite: Replays, index: int) -> None:
        self._suite, self._index, self._env = suite, index, suite.judge.env
        self.space, self.budgets, self.states = self._env.action_space, suite.budgets[index, None], np.empty((1, 0))
        # These are held as the goals' own were, which makes a stronger baseline than white noise.
        self._random = iter(self._env.random_actions(self.budgets[0], np.random.default_rng([suite.seed, index, 1])))
        self._env.reset(int(suite.starts[index, 0]))

    def observe_goals(self, model: WorldModel) -> Observation:
        return {name: x[None] for name, x in self._suite.observations[self._index].items()}

    def observe(self, model: WorldModel, rows: Bool[np.ndarray, "n"]) -> Observation:
        return {name: x[None] for name, x in self._env.observation().items()}

    def random_actions(self) -> Actions:
        return next(self._random)[None]

    def step(self, actions: Actions) -> tuple[Bool[np.ndarray, "n"], Bool[np.ndarray, "n"]]:
        ended = self._env.step(actions[0])
        return np.array([self._suite.judge.has_reached(self._suite.targets[self._index])]), np.array([ended])


def replays_for(
    model: WorldModel, env: str | gym.Env, suite: str, goals: int, seed: int, progress: Progress
) -> Replays:
    made, steps = as_trained(model, env), goal_offset(suite)
    require(steps, f"{made.name} has no suite '{suite}'. Its suites are goN, such as go25.")
    return _make_replays(made, suite, steps, checked_count(goals, seed), seed, progress)


def as_trained(model: WorldModel, env: str | gym.Env) -> GymnasiumEnv:
    """Make the environment, and see it, as for the model's training data."""
    config = model.config
    sizes = [max(shape[:2]) for name, shape in config.modalities.items() if config.kind(name) == "image"]
    observe: Observe = "both" if sizes and config.sensors else "pixels" if sizes else "vector"
    made = GymnasiumEnv(env, observe, max(sizes, default=0), _recorded_options(model, env))
    require(
        made.action_space.width == config.action_width and made.action_space.choices == model.codec.space.choices,
        f"The model's actions do not fit those of {made.name}. Choose the environment that it was trained on.",
    )
    return made


def _recorded_options(model: WorldModel, env: str | gym.Env) -> Mapping[str, Any]:
    """A model records an environment under its registered id, which has no module and has a version."""
    name = env.rpartition(":")[2] if isinstance(env, str) else None
    recorded = model.record.get("environments", {})
    return next((options for known, options in recorded.items() if name in (known, known.rpartition("-v")[0])), {})


def _make_replays(env: GymnasiumEnv, name: str, steps: int, count: int, seed: int, progress: Progress) -> Replays:
    """Goals that are met at the start, or that doing nothing would reach, are left out."""
    rng = np.random.default_rng([seed, *name.encode()])
    env.reset(seed)
    env.observation()  # MuJoCo aims its camera at the first frame that it draws, which in collection is a start.
    pilots = [path for _ in range(PILOTS) if (path := _replay(env, int(rng.integers(2**31, 2**32)), steps)) is not None]
    require(len(pilots) > 1, f"Random actions end {env.name} within {steps} steps. Choose a shorter suite.")
    judge, found = Judge.of(env, pilots), []

    def suite_of(goals: list[tuple[Any, ...]]) -> Replays:
        seeds, states, targets, seen = zip(*goals, strict=True)
        budgets = np.full(len(goals), 2 * steps)
        return Replays(env.name, name, seed, np.array(seeds)[:, None], np.array(states), budgets, judge, targets, seen)

    for _ in range(TRIES_PER_GOAL * count):
        if (path := _replay(env, start := int(rng.integers(2**31, 2**32)), steps)) is None:
            continue
        goal = start, np.empty(0) if (state := env.state()) is None else state, path[-1], env.observation()
        env.reset(start)
        if not judge.has_reached(path[-1]) and not run(suite_of([goal]), do_nothing).success[0]:
            found.append(goal)
            progress("make goals", len(found) / count, f"{len(found)} goals")
        if len(found) == count:
            return suite_of(found)
    raise PlannableError(f"In {env.name}, doing nothing reaches nearly all that {steps} random steps do.")


def _replay(env: GymnasiumEnv, seed: int, steps: int) -> Float[np.ndarray, "steps+1 values"] | None:
    """Return the judged values along the way, unless the episode ends."""
    actions = env.random_actions(steps, np.random.default_rng(seed))
    env.reset(seed)
    path = [_judged_values(env)]
    for action in actions:
        if env.step(action):
            return None
        path.append(_judged_values(env))
    return np.array(path)


def _judged_values(env: GymnasiumEnv) -> Values:
    if (values := env.achieved_goal()) is not None or (values := env.state()) is not None:
        return values
    return np.concatenate(
        [shrink(x[None], COMPARED_SIZE).ravel().astype(np.float32) for x in env.observation().values()]
    )


def _are_velocities(paths: Sequence[Float[np.ndarray, "steps values"]]) -> Bool[np.ndarray, "values"]:
    """Find the values that the changes of the others explain.

    Products of a value and a change count too, since an angle's rate is such a sum over its sine and cosine.
    """
    values = np.concatenate([(x[1:] + x[:-1]) / 2 for x in paths]).astype(np.float64)
    changes, width = np.concatenate([np.diff(x, axis=0) for x in paths]), values.shape[1]
    found = np.zeros(width, bool)

    def unexplained(index: int) -> float:
        others, moves = (x[:, ~found & (np.arange(width) != index)] for x in (values, changes))
        others = others if width**2 < len(values) / 4 else others[:, :0]
        terms = np.c_[moves, (others[:, :, None] * moves[:, None]).reshape(len(moves), -1)]
        missed = values[:, index] - terms @ np.linalg.lstsq(terms, values[:, index])[0]
        return float(np.square(missed).mean() / values[:, index].var()) if np.ptp(values[:, index]) else 1.0

    while (~found).sum() > 1 and width < len(values) / 8:  # The best goes first, since a force explains a position too.
        share, index = min((unexplained(index), index) for index in np.flatnonzero(~found).tolist())
        if share > 0.1:
            break
        found[index] = True
    return found
