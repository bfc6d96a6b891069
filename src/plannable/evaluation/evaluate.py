"""A success rate with its interval, beside baselines on the same goals."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym

from plannable.data.episode import Episode, motion_key
from plannable.data.importing import logged_motion
from plannable.data.store import MANIFEST
from plannable.envs.registry import is_built_in
from plannable.evaluation import runner
from plannable.evaluation.oracle import tworoom_oracle
from plannable.evaluation.replays import replays_for
from plannable.evaluation.runner import Outcome
from plannable.evaluation.statistics import Estimate, paired_difference, rate
from plannable.evaluation.suites import Suite, make_suite
from plannable.planning.strategies import Planning
from plannable.policy.agent import Agent
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath
from plannable.runtime.progress import Progress, silent
from plannable.world.checkpoint import load
from plannable.world.world_model import WorldModel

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
        return {
            "cost": self.cost,
            "planner": self.planner,
            "goals": len(reached),
            "success_rate": self.success.value,
            "interval": [self.success.low, self.success.high],
            "baselines": {
                name: {
                    "success_rate": (own := rate(outcome.success)).value,
                    "interval": [own.low, own.high],
                    "paired_gain": asdict(paired_difference(reached, outcome.success)),
                }
                for name, outcome in self.baselines.items()
            },
            "reached": reached.tolist(),
            "steps": self.outcome.steps.tolist(),
            "suite": self.suite.to_json(),
        }


def evaluate(
    model: WorldModel | Agent | StrPath,
    env: str | gym.Env,
    suite: str,
    *,
    cost: str | None = None,
    planner: Planning = None,
    risk: float | None = None,
    goals: int | None = None,
    data: StrPath | None = None,
    episodes: range | None = None,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = silent,
) -> Result:
    """Evaluate a model, or an agent as it is. `seed` picks the goals; the cost "oracle" uses no model."""
    require(episodes is None or data is not None, "--episodes picks from --data, so give that too.")
    if isinstance(model, Agent):
        require(cost is planner is risk is None, "An agent has its own cost, planner and risk.")
    elif not isinstance(model, WorldModel):
        model = load(model, device)
    world_model = model.model if isinstance(model, Agent) else model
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
    baselines = {"random": runner.run(tasks, runner.random_actions), "do_nothing": runner.run(tasks, runner.do_nothing)}
    return Result(tasks, cost, repr(strategy), outcome, baselines)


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
