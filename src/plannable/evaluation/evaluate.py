"""A success rate with its interval, beside baselines on the same goals."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from plannable.evaluation import runner
from plannable.evaluation.runner import Outcome
from plannable.evaluation.statistics import Estimate, paired_difference, rate
from plannable.evaluation.suites import Suite, make_suite
from plannable.model.checkpoint import load
from plannable.model.world_model import WorldModel
from plannable.planning.agent import Agent
from plannable.planning.planners import make_planner
from plannable.planning.problem import Planner
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath
from plannable.runtime.progress import Progress, silent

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
    env: str,
    suite: str,
    *,
    cost: str | None = None,
    planner: str | Planner | None = None,
    risk: float | None = None,
    goals: int = 100,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = silent,
) -> Result:
    """Evaluate a model, or an agent as it is. `seed` picks the goals; the cost "oracle" uses no model."""
    tasks = make_suite(env, suite, seed, goals)
    if isinstance(model, Agent):
        require(cost is planner is risk is None, "An agent has its own cost, planner and risk.")
    elif not isinstance(model, WorldModel):
        model = load(model, device)
    if cost == ORACLE:
        require(tasks.env == "tworoom", "Only tworoom has an oracle.")
        assert isinstance(model, WorldModel)
        search = make_planner(planner)
        controller = runner.tworoom_oracle(search, model.action_block)
    else:
        agent = model if isinstance(model, Agent) else Agent(model, cost, planner, risk=risk, seed=seed)
        cost, search, controller = agent.cost_name, agent.planner, runner.observing(agent)
    outcome = runner.run(tasks, controller, f"{suite} with {cost}", progress)
    baselines = {"random": runner.run(tasks, runner.random_actions), "do_nothing": runner.run(tasks, runner.do_nothing)}
    return Result(tasks, cost, repr(search), outcome, baselines)
