"""Whole episodes under a task, which the environment itself judges, by its return and its own word on success."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from jaxtyping import Bool, Float

from plannable.data.observations import Observation
from plannable.envs.collection import is_built_in, make_simulator
from plannable.envs.gymnasium_env import GymnasiumEnv
from plannable.envs.simulator import Actions, Simulator, States
from plannable.evaluation import runner
from plannable.evaluation.replays import as_trained
from plannable.evaluation.runner import Estimate, Outcome, Z, rate
from plannable.evaluation.suites import Runs, SimulatedRuns, Suite, checked_count
from plannable.policy.agent import Agent
from plannable.runtime.errors import require, require_positive, required
from plannable.runtime.progress import Progress
from plannable.tasks.goals import Named
from plannable.world.world_model import WorldModel

Success = Callable[[Float[np.ndarray, "state"]], bool]
DEFAULT_STEPS = 200
SIDE_BY_SIDE = 25  # copies of an environment


@dataclass(frozen=True)
class SimulatedEpisodes(Suite):
    """A built-in simulator pays nothing, so an episode ends at its first success."""

    task: Any
    success: Success

    def batches(self) -> Iterator[Runs]:
        yield _Simulated(self)


class _Simulated(SimulatedRuns):
    def __init__(self, suite: SimulatedEpisodes) -> None:
        super().__init__(suite)
        self._suite = suite

    def observe_goals(self, model: WorldModel) -> Observation:
        return self._suite.task

    def has_reached(self) -> Bool[np.ndarray, "n"]:
        return np.array([bool(self._suite.success(state)) for state in self.states])


@dataclass(frozen=True)
class Episodes(Suite):
    """Its starts are seeds."""

    task: Any
    success: Success | None
    copies: list[GymnasiumEnv]

    def batches(self) -> Iterator[Runs]:
        size = len(self.copies)
        return (_Runs(self, slice(first, first + size)) for first in range(0, len(self), size))


class _Runs:
    def __init__(self, suite: Episodes, some: slice) -> None:
        self._suite, self.budgets, seeds = suite, suite.budgets[some], suite.starts[some, 0].tolist()
        self._envs, self.space = suite.copies[: len(seeds)], suite.copies[0].action_space
        self.states, self._steps, self._has_ended = np.empty((len(seeds), 0)), 0, np.zeros(len(seeds), bool)
        firsts = {"return": 0.0, "terminated": 0.0, "success": np.nan}
        self.totals: Mapping[str, np.ndarray] = {name: np.full(len(seeds), x) for name, x in firsts.items()}
        self._random = np.stack(
            [self._envs[0].random_actions(self.budgets[0], np.random.default_rng(x)) for x in seeds]
        )
        for env, seed in zip(self._envs, seeds, strict=True):
            env.reset(seed)

    def observe_goals(self, model: WorldModel) -> Observation:
        return self._suite.task

    def observe(self, model: WorldModel, rows: Bool[np.ndarray, "n"]) -> Observation:
        seen = [self._envs[row].observation() for row in np.flatnonzero(rows)]
        return {name: np.stack([x[name] for x in seen]) for name in seen[0]}

    def random_actions(self) -> Actions:
        return self._random[:, self._steps]

    def step(self, actions: Actions) -> tuple[Bool[np.ndarray, "n"], Bool[np.ndarray, "n"]]:
        """A success counts once its episode is over, since the return has to be whole."""
        totals, success, self._steps = self.totals, self._suite.success, self._steps + 1
        for row in np.flatnonzero(~self._has_ended):
            env = self._envs[row]
            self._has_ended[row] = env.step(actions[row]) or self._steps >= self.budgets[row]
            totals["return"][row] += env.reward
            totals["terminated"][row] = env.has_terminated
            verdict = success(required(env.state(), "It has no state to judge.")) if success else env.has_succeeded()
            totals["success"][row] = np.fmax(totals["success"][row], np.nan if verdict is None else bool(verdict))
        return self._has_ended & (totals["success"] == 1), self._has_ended.copy()


@dataclass(frozen=True)
class TaskResult:
    suite: Suite
    outcome: Outcome
    baselines: Mapping[str, Outcome]

    @property
    def success(self) -> Estimate | None:
        """It is None where neither the environment nor the caller says what success is."""
        return _success(self.outcome)

    @property
    def mean_return(self) -> Estimate | None:
        return _mean(self.outcome.totals["return"]) if self.outcome.totals else None

    def to_json(self) -> dict[str, Any]:
        def summary(outcome: Outcome) -> dict[str, Any]:
            totals, figures = outcome.totals, {"success": _success(outcome)}
            figures |= {"return": _mean(totals["return"]), "terminated": rate(totals["terminated"])} if totals else {}
            return {name: x and asdict(x) for name, x in figures.items()}

        totals = self.outcome.totals
        return {"episodes": len(self.suite), "steps": int(self.suite.budgets[0]), **summary(self.outcome)} | {
            "baselines": {name: summary(x) for name, x in self.baselines.items()},
            "returns": totals["return"].tolist() if totals else None,
        }


def _success(outcome: Outcome) -> Estimate | None:
    is_judged = not outcome.totals or np.isfinite(outcome.totals["success"]).any()
    return rate(outcome.success) if is_judged else None


def _mean(values: Float[np.ndarray, "n"]) -> Estimate:
    mean, margin = float(values.mean()), Z * float(values.std()) / math.sqrt(max(len(values) - 1, 1))
    return Estimate(mean, mean - margin, mean + margin)


def run_task(
    agent: Agent,
    env: str | Simulator | gym.Env,
    task: Any,
    count: int,
    steps: int | None,
    success: Success | None,
    seed: int,
    progress: Progress,
) -> TaskResult:
    require_positive(steps=steps)
    rng, count = np.random.default_rng([seed, *b"task"]), checked_count(count, seed)
    suite: Suite
    if isinstance(env, Simulator) or (isinstance(env, str) and is_built_in(env)):
        simulator = make_simulator(env)
        success = required(success, "A built-in environment has no task of its own. Say what counts, with --success.")
        success = partial(_by_name, success, simulator.state_names)
        starts, budgets = _unsolved(simulator, success, count, rng), np.full(count, steps or simulator.episode_steps)
        suite = SimulatedEpisodes(simulator, "task", seed, starts, starts, budgets, task, success)
    else:
        copies = [as_trained(agent.model, env) for _ in range(min(count, SIDE_BY_SIDE) if isinstance(env, str) else 1)]
        limit = getattr(gym.registry.get(copies[0].name), "max_episode_steps", None)
        seeds, budgets = rng.integers(2**31, 2**32, (count, 1)), np.full(count, steps or limit or DEFAULT_STEPS)
        suite = Episodes(copies[0].name, "task", seed, seeds, seeds[:, :0], budgets, task, success, copies)
    outcome = runner.run(suite, runner.observing(agent), "episodes", progress)
    return TaskResult(suite, outcome, runner.baselines(suite))


def _by_name(success: Success, names: tuple[str, ...], state: np.ndarray) -> bool:
    return success(Named.of(state[None], "state", names)[0])


def _unsolved(simulator: Simulator, success: Success, count: int, rng: np.random.Generator) -> States:
    starts = []
    for _ in range(20):
        starts += [state for state in simulator.sample_states(count, rng) if not success(state)]
        if len(starts) >= count:
            break
    require(len(starts) >= count, "Nearly every start is a success already.")
    return np.array(starts[:count])
