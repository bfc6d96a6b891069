"""Run a controller on every goal of a suite at once, in closed loop."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from plannable.envs.registry import make_simulator
from plannable.envs.simulator import Actions, Simulator, States
from plannable.envs.tworoom import route_length
from plannable.evaluation.suites import Suite
from plannable.planning.costs import AlongPlan
from plannable.planning.problem import Planner, Problem
from plannable.policy.agent import Agent
from plannable.runtime.progress import Progress, silent

Act = Callable[[States, Bool[np.ndarray, "n"]], Actions]
"""From the states, and which of the runs still count, to actions."""
Controller = Callable[[Simulator, States, np.random.Generator], Act]
"""From a simulator and the goals, the function that acts."""


@dataclass(frozen=True)
class Outcome:
    success: Bool[np.ndarray, "goals"]
    steps: Int[np.ndarray, "goals"]  # until success, or the budget
    paths: Float[np.ndarray, "goals time state"]  # which stand still after success


def run(suite: Suite, controller: Controller, task: str = "evaluate", progress: Progress = silent) -> Outcome:
    simulator, rng = make_simulator(suite.env), np.random.default_rng(suite.seed)
    act = controller(simulator, suite.goals, np.random.default_rng([suite.seed, 1]))
    states, paths = suite.starts, [suite.starts]
    success = np.zeros(len(suite), bool)
    steps = np.zeros(len(suite), int)
    budget = suite.budgets.max()
    while not (over := success | (steps == suite.budgets)).all():
        progress(task, steps.max() / budget, f"{success.sum()} reached")
        states = simulator.step(states, act(states, ~over), rng)  # finished runs go on unrecorded
        steps += ~over
        success |= ~over & simulator.reached(states, suite.goals)
        paths.append(np.where(over[:, None], paths[-1], states))
    progress(task, 1.0, f"{success.sum()} reached")
    return Outcome(success, steps, np.stack(paths, 1))


def observing(agent: Agent) -> Controller:
    """The agent, which gets observations and nothing else. Frames are drawn at the size that it resizes to."""

    def start(simulator: Simulator, goals: States, rng: np.random.Generator) -> Act:
        size = simulator.size_for(agent.model.config.modalities, agent.model.config.action_width)
        agent.reset(simulator.observe(goals, size, rng))
        driven = np.ones(len(goals), bool)

        def act(states: States, live: np.ndarray) -> Actions:
            if agent.model.device.type == "cpu":  # on a GPU, a graph of one shape is worth more
                agent.narrow(live[driven])
                driven[:] = live
            actions = np.zeros((len(states), len(simulator.action_space.low)), np.float32)
            actions[driven] = agent.act(simulator.observe(states[driven], size, rng))
            return actions

        return act

    return start


def random_actions(simulator: Simulator, goals: States, rng: np.random.Generator) -> Act:
    space = simulator.action_space
    return lambda states, live: rng.uniform(space.low, space.high, (len(states), len(space.low)))


def do_nothing(simulator: Simulator, goals: States, rng: np.random.Generator) -> Act:
    return lambda states, live: np.zeros((len(states), len(simulator.action_space.low)))


def tworoom_oracle(planner: Planner, block: int) -> Controller:
    """The same search, on the true simulator with the true route length: what a perfect model would reach."""

    def start(simulator: Simulator, goals: States, rng: np.random.Generator) -> Act:
        generator = torch.Generator().manual_seed(0)
        queue: list[Tensor] = []

        def dynamics(start: tuple[Tensor, ...], chunks: Tensor) -> Tensor:
            states, path = start[0].repeat_interleave(chunks.shape[1], 0).numpy(), []
            for actions in chunks.reshape(len(states), -1, 2).unbind(1):
                path.append(states := simulator.step(states, actions.numpy(), rng))
            return torch.from_numpy(np.stack(path[block - 1 :: block], 1)).unflatten(0, chunks.shape[:2])

        cost = AlongPlan(lambda states, goal: torch.from_numpy(route_length(states.numpy(), goal.numpy())))

        def act(states: States, live: np.ndarray) -> Actions:
            if not queue:
                bound = torch.ones(2)
                problem = Problem((torch.tensor(states),), torch.tensor(goals), dynamics, cost, -bound, bound, block)
                queue.extend(planner.plan(problem, generator).actions[:, 0].unflatten(1, (block, 2)).unbind(1))
            return queue.pop(0).numpy()

        return act

    return start
