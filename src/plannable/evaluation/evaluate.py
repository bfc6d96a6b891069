"""A success rate with its interval, beside baselines on the same goals, and TwoRoom's oracle."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from plannable.data.episode import Episode, motion_key
from plannable.data.importing import logged_motion
from plannable.data.store import MANIFEST
from plannable.envs.collection import is_built_in
from plannable.envs.simulator import Actions
from plannable.envs.tworoom import TwoRoom, route_length
from plannable.evaluation import runner
from plannable.evaluation.episodes import Success, run_task
from plannable.evaluation.replays import replays_for
from plannable.evaluation.runner import Act, Controller, Estimate, Outcome, paired_difference, rate
from plannable.evaluation.suites import Runs, SimulatedRuns, Suite, make_suite
from plannable.planning.mcts import MCTS
from plannable.planning.problem import Problem
from plannable.planning.sampling import SamplingPlanner
from plannable.planning.strategies import Planning, Strategy, make_strategy
from plannable.policy.agent import Agent
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.files import StrPath
from plannable.runtime.progress import Progress, silent
from plannable.tasks.observation import AlongPlan
from plannable.world.checkpoint import load
from plannable.world.world_model import WorldModel


def tworoom_oracle(planner: Planning, model: WorldModel, env: object) -> tuple[Controller, Strategy]:
    """Run a planner's own search on the true simulator and route length. It reads the state, as no agent does."""
    require(env == "tworoom", "Only tworoom has an oracle.")
    search, block, room = make_strategy(planner or "cem", model).search, model.action_block, TwoRoom()
    if not isinstance(search, SamplingPlanner | MCTS):
        raise PlannableError("The oracle needs cem, icem, mppi or mcts.")
    cost = AlongPlan(lambda states, goal: torch.from_numpy(route_length(states.numpy(), goal.numpy())))

    def start(runs: Runs) -> Act:
        assert isinstance(runs, SimulatedRuns)
        generator, bound, queue = torch.Generator().manual_seed(0), torch.ones(2), list[Tensor]()

        def dynamics(start: tuple[Tensor, ...], chunks: Tensor) -> Tensor:
            states, path = start[0].repeat_interleave(chunks.shape[1], 0).numpy(), []
            for actions in chunks.reshape(len(states), -1, 2).unbind(1):
                path.append(states := room.step(states, actions.numpy(), runs.rng))
            return torch.from_numpy(np.stack(path[block - 1 :: block], 1)).unflatten(0, chunks.shape[:2])

        def act(live: np.ndarray) -> Actions:
            if not queue:
                problem = Problem(
                    (torch.tensor(runs.states),), torch.tensor(runs.goals), dynamics, cost, -bound, bound, block
                )
                queue.extend(search.plan(problem, generator).actions[:, 0].unflatten(1, (block, 2)).unbind(1))
            return queue.pop(0).numpy()

        return act

    return start, Strategy(search)


ORACLE = "oracle"


@dataclass(frozen=True)
class Result:
    suite: Suite
    cost: str
    planner: str
    outcome: Outcome
    baselines: Mapping[str, Outcome]

    @property
    def success(self) -> Estimate:
        return rate(self.outcome.success)

    def to_json(self) -> dict[str, Any]:
        reached = self.outcome.success

        def summary(outcome: Outcome) -> dict[str, Any]:
            return {"success_rate": (own := rate(outcome.success)).value, "interval": [own.low, own.high]}

        gains = {name: asdict(paired_difference(reached, x.success)) for name, x in self.baselines.items()}
        return {"cost": self.cost, "planner": self.planner, "goals": len(reached), **summary(self.outcome)} | {
            "baselines": {name: summary(x) | {"paired_gain": gains[name]} for name, x in self.baselines.items()},
            "reached": reached.tolist(),
            "steps": self.outcome.steps.tolist(),
            "suite": self.suite.to_json(),
        }


def evaluate(
    model: WorldModel | Agent | StrPath,
    env: str | gym.Env,
    suite: str | None = None,
    *,
    task: Any = None,
    success: Success | None = None,
    steps: int | None = None,
    cost: str | None = None,
    planner: Planning = None,
    risk: float | None = None,
    goals: int | None = None,
    data: StrPath | None = None,
    episodes: range | None = None,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = silent,
) -> Any:
    """Evaluate a model, or an agent as it is. `seed` picks the goals; the cost "oracle" uses no model.

    With a `task` in place of a suite, it runs whole episodes of so many `steps` and gives a `TaskResult`. `success`
    judges a true state, where the environment does not.
    """
    require((suite is None) != (task is None), "Give either --suite, such as go50, or --task.")
    require(task is not None or success is steps is None, "--success and --steps go with --task.")
    require(episodes is None or data is not None, "--episodes picks from --data, so give that too.")
    if isinstance(model, Agent):
        require(cost is planner is risk is None, "An agent has its own cost, planner and risk.")
    elif not isinstance(model, WorldModel):
        model = load(model, device)
    world_model = model.model if isinstance(model, Agent) else model
    if suite is None:
        require(data is None and cost != ORACLE, "A task takes neither --data nor the oracle.")
        agent = model if isinstance(model, Agent) else Agent(model, cost, planner, risk=risk, seed=seed)
        return run_task(agent, env, task, 100 if goals is None else goals, steps, success, seed, progress)
    if isinstance(env, str) and is_built_in(env):
        trained_on = {key for name in ("train_keys", "train_motions") for key in world_model.record.get(name, ())}
        tasks = make_suite(env, suite, seed, goals, None if data is None else _unseen(data, episodes, trained_on))
    else:
        require(data is None, "Only a built-in environment can be set to the states of --data.")
        tasks = replays_for(world_model, env, suite, 100 if goals is None else goals, seed, progress)
    if cost == ORACLE:
        controller, strategy = tworoom_oracle(planner, world_model, tasks.env)
    else:
        agent = model if isinstance(model, Agent) else Agent(model, cost, planner, risk=risk, seed=seed)
        cost, strategy, controller = agent.cost_name, agent.strategy, runner.observing(agent)
    outcome = runner.run(tasks, controller, f"{suite} with {cost}", progress)
    return Result(tasks, cost, repr(strategy), outcome, runner.baselines(tasks))


def _unseen(data: StrPath, episodes: range | None, trained_on: set[str]) -> list[Episode]:
    require(
        episodes is not None or not trained_on or (Path(data) / MANIFEST).exists(),
        f"The model may have trained on episodes of {data}, which cannot be told from a source. Give the dataset "
        "that it was imported to, or name unseen episodes with --episodes.",
    )
    unseen = [
        episode
        for episode in logged_motion(data, episodes)
        if not {episode.key(), episode.actions is not None and motion_key(episode.actions)} & trained_on
    ]
    require(unseen, f"{data} has no episodes in that range that the model was not trained on.")
    return unseen
