"""The one closed loop, for built-in and Gymnasium environments alike, and 95% intervals for its success rates."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Bool, Float, Int

from plannable.data.episode import ActionSpace
from plannable.envs.simulator import Actions
from plannable.evaluation.suites import Runs, Suite
from plannable.policy.agent import Agent
from plannable.runtime.progress import Progress, silent

Act = Callable[[Bool[np.ndarray, "n"]], Actions]
"""From which of the runs still count, to actions."""
Controller = Callable[[Runs], Act]


@dataclass(frozen=True)
class Outcome:
    success: Bool[np.ndarray, "goals"]
    steps: Int[np.ndarray, "goals"]  # until success, or the budget
    paths: Float[np.ndarray, "goals time state"]  # which stand still after success
    totals: Mapping[str, Float[np.ndarray, "goals"]] = field(default_factory=dict)


def run(suite: Suite, controller: Controller, task: str = "evaluate", progress: Progress = silent) -> Outcome:
    success, steps, paths, first = np.zeros(len(suite), bool), np.zeros(len(suite), int), [], 0
    totals: dict[str, np.ndarray] = {}
    for runs in suite.batches():
        rows = slice(first, first := first + len(runs.budgets))
        act, path, live = controller(runs), [runs.states], np.ones(len(runs.budgets), bool)
        while live.any():
            done = rows.start + len(live) * steps[rows].max() / runs.budgets.max()
            progress(task, done / len(suite), f"{success.sum()} reached")
            reached, ended = runs.step(act(live))  # Finished runs go on unrecorded.
            steps[rows] += live
            success[rows] |= live & reached
            path.append(np.where(live[:, None], runs.states, path[-1]))
            live = live & ~reached & ~ended & (steps[rows] < runs.budgets)
        paths.append(np.stack(path + path[-1:] * (suite.budgets.max() + 1 - len(path)), 1))
        totals = {name: np.append(totals.get(name, []), x) for name, x in runs.totals.items()}
    progress(task, 1.0, f"{success.sum()} reached")
    taken = np.where(success, steps, suite.budgets)
    return Outcome(success, taken, np.concatenate(paths)[:, : steps.max() + 1], totals)


def baselines(suite: Suite) -> dict[str, Outcome]:
    return {"random": run(suite, random_actions), "do_nothing": run(suite, do_nothing)}


def observing(agent: Agent) -> Controller:
    """The agent gets observations and nothing else."""

    def start(runs: Runs) -> Act:
        agent.reset(runs.observe_goals(agent.model))
        driven = np.ones(len(runs.budgets), bool)

        def act(live: np.ndarray) -> Actions:
            if (
                agent.model.device.type == "cpu" and not live[driven].all()
            ):  # on a GPU, a graph of one shape is worth more
                agent.narrow(live[driven])
                driven[:] = live
            actions = np.zeros((len(live), len(agent.model.codec.space.low)), np.float32)
            actions[driven] = agent.act(runs.observe(agent.model, driven)).reshape(driven.sum(), -1)
            return actions

        return act

    return start


def random_actions(runs: Runs) -> Act:
    return lambda live: runs.random_actions()


def do_nothing(runs: Runs) -> Act:
    return lambda live: np.tile(neutral_action(runs.space), (len(live), 1))


def neutral_action(space: ActionSpace) -> np.ndarray:
    """It is zero if that is allowed, or the middle choice."""
    return np.array([space.choices // 2]) if space.choices else np.clip(0.0, space.low, space.high)


Z = 1.959963984540054


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{100 * self.value:.0f}% ({100 * self.low:.0f} to {100 * self.high:.0f})"


def rate(outcomes: Bool[np.ndarray, "n"]) -> Estimate:
    """It is the score interval of Wilson (1927), which stays honest at 0% and 100%."""
    n, p = len(outcomes), float(np.mean(outcomes))
    centre = (p + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half = Z * math.sqrt(p * (1 - p) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    return Estimate(p, min(p, max(0.0, centre - half)), max(p, min(1.0, centre + half)))


def paired_difference(first: Bool[np.ndarray, "n"], second: Bool[np.ndarray, "n"]) -> Estimate:
    """Take the second rate from the first. The method of Newcombe (1998) combines their intervals and correlation."""
    a, b = rate(first), rate(second)
    phi = float(np.corrcoef(first, second)[0, 1]) if first.std() and second.std() else 0.0

    def margin(x: float, y: float) -> float:
        return math.sqrt(max(x * x - 2 * phi * x * y + y * y, 0.0))

    gap = a.value - b.value
    return Estimate(
        gap, gap - margin(a.value - a.low, b.high - b.value), gap + margin(a.high - a.value, b.value - b.low)
    )
