"""Goals for an environment that cannot be set to a state: reset it with a seed, and replay random actions.

Nothing is known of the task, so a goal is reached when the observation is as good as the goal's.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from jaxtyping import Float

from plannable.data.images import shrink
from plannable.envs.foreign import ForeignEnv, Observe
from plannable.evaluation.runner import Outcome
from plannable.evaluation.suites import Suite, checked_count, goal_offset
from plannable.model.world_model import WorldModel
from plannable.policy.agent import Agent
from plannable.runtime.errors import require
from plannable.runtime.progress import Progress, silent

TOLERANCE = 0.1  # of the median squared distance from a start to its goal
PILOTS = 24  # replays that measure that median
COMPARED_SIZE = 24  # pixels, few enough that near misses are near
TRIES_PER_GOAL = 20

Observation = Mapping[str, np.ndarray]
Driver = Callable[[Observation, int], Callable[[Observation], np.ndarray]]
"""From a goal and the run's number, the function that acts."""


@dataclass(frozen=True)
class Replays:
    env: ForeignEnv
    suite: Suite  # whose starts are seeds, and whose goals are the states that were reached
    goals: list[Observation]
    scale: Float[np.ndarray, "features"]  # under which a squared distance below 1 has reached a goal

    def run(self, driver: Driver, task: str = "evaluate", progress: Progress = silent) -> Outcome:
        runs = []
        for index, (seed, goal) in enumerate(zip(self.suite.starts[:, 0].tolist(), self.goals, strict=True)):
            runs.append(_attempt(self.env, seed, goal, self.suite.budgets[index], driver(goal, index), self.scale))
            progress(task, (index + 1) / len(self.goals), f"{sum(reached for reached, _ in runs)} reached")
        success, steps = map(np.array, zip(*runs, strict=True))
        return Outcome(success, steps, np.empty((len(runs), 0, 0)))

    def random_actions(self, goal: Observation, run: int) -> Callable[[Observation], np.ndarray]:
        """Held as the goals' own were, which makes a stronger baseline than white noise."""
        actions = iter(
            self.env.random_actions(self.suite.budgets[run], np.random.default_rng([self.suite.seed, run, 1]))
        )
        return lambda observation: next(actions)

    def do_nothing(self, goal: Observation, run: int) -> Callable[[Observation], np.ndarray]:
        return lambda observation: neutral_action(self.env)


def driving(agent: Agent) -> Driver:
    def start(goal: Observation, run: int) -> Callable[[Observation], np.ndarray]:
        agent.reset(goal)
        return lambda observation: np.atleast_1d(agent.act(observation))

    return start


def replays_for(
    model: WorldModel, env: str | gym.Env, suite: str, goals: int, seed: int, progress: Progress
) -> Replays:
    """The environment is made, and seen, as it was for the model's training data."""
    config, steps = model.config, goal_offset(suite)
    sizes = [shape[0] for name, shape in config.modalities.items() if config.kind(name) == "image"]
    observe: Observe = "both" if sizes and config.sensors else "pixels" if sizes else "vector"
    foreign = ForeignEnv(env, observe, max(sizes, default=0), _recorded_options(model, env))
    require(steps, f"{foreign.name} has no suite '{suite}'. Its suites are goN, such as go25.")
    require(
        foreign.action_space.width == config.action_width and foreign.action_space.choices == model.codec.space.choices,
        f"The model's actions do not fit those of {foreign.name}. Choose the environment that it was trained on.",
    )
    return _make_replays(foreign, suite, steps, checked_count(goals, seed), seed, progress)


def _recorded_options(model: WorldModel, env: str | gym.Env) -> Mapping[str, Any]:
    """A model records an environment under its registered id, which has no module and has a version."""
    name = env.rpartition(":")[2] if isinstance(env, str) else None
    recorded = model.record.get("environments", {})
    return next((options for known, options in recorded.items() if name in (known, known.rpartition("-v")[0])), {})


def _make_replays(env: ForeignEnv, name: str, steps: int, count: int, seed: int, progress: Progress) -> Replays:
    """Goals that doing nothing would reach are left out."""
    rng = np.random.default_rng([seed, *name.encode()])
    pilots = [pair for _ in range(PILOTS) if (pair := _replay(env, int(rng.integers(2**31, 2**32)), steps))]
    require(len(pilots) > 1, f"Random actions end {env.name} within {steps} steps. Choose a shorter suite.")
    starts, ends = (np.stack([_features(pair[side]) for pair in pilots]) for side in (0, 1))
    spread = np.concatenate([starts, ends]).std(0)
    scale = 1 / np.where(spread > 0, spread, np.inf) if env.observe != "pixels" else np.ones_like(spread)
    scale = scale / np.sqrt(TOLERANCE * np.median(np.square((ends - starts) * scale).sum(1)) + 1e-12)
    seeds, states, goals = [], [], []
    for _ in range(TRIES_PER_GOAL * count):
        start = int(rng.integers(2**31, 2**32))
        if (pair := _replay(env, start, steps)) is None:
            continue
        state, idle = env.state(), lambda observation: neutral_action(env)
        if distance(*pair, scale) >= 1 and not _attempt(env, start, pair[1], 2 * steps, idle, scale)[0]:
            seeds.append([start])
            states.append(np.empty(0) if state is None else state)
            goals.append(pair[1])
            progress("make goals", len(goals) / count, f"{len(goals)} goals")
        if len(goals) == count:
            break
    require(len(goals) == count, f"In {env.name}, doing nothing reaches nearly all that {steps} random steps do.")
    suite = Suite(env.name, name, seed, np.array(seeds), np.array(states), np.full(count, 2 * steps))
    return Replays(env, suite, goals, scale)


def _replay(env: ForeignEnv, seed: int, steps: int) -> tuple[Observation, Observation] | None:
    """The first and the last observation, unless the episode ends."""
    actions = env.random_actions(steps, np.random.default_rng(seed))
    env.reset(seed)
    start, ended = env.observation(), env.follow(actions)
    return None if ended else (start, env.observation())


def _attempt(
    env: ForeignEnv,
    seed: int,
    goal: Observation,
    budget: int,
    act: Callable[[Observation], np.ndarray],
    scale: np.ndarray,
) -> tuple[bool, int]:
    env.reset(seed)
    observation = env.observation()
    for step in range(1, budget + 1):
        ended, observation = env.step(act(observation)), env.observation()
        if distance(observation, goal, scale) < 1:
            return True, step
        if ended:
            break
    return False, budget


def distance(observation: Observation, goal: Observation, scale: np.ndarray) -> float:
    """In units of the radius within which a goal is reached."""
    return float(np.linalg.norm((_features(observation) - _features(goal)) * scale))


def _features(observation: Observation) -> Float[np.ndarray, "features"]:
    vectors = [values for values in observation.values() if values.ndim == 1]
    return np.concatenate(
        vectors or [shrink(x[None], COMPARED_SIZE).ravel().astype(np.float32) for x in observation.values()]
    )


def neutral_action(env: ForeignEnv) -> np.ndarray:
    """Zero if it is allowed, or the middle choice."""
    space = env.action_space
    return np.array([space.choices // 2]) if space.choices else np.clip(0.0, space.low, space.high)
