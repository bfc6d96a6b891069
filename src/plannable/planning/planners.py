"""Ways to plan, by name. `fit` picks a model's default among the first few, on held-out episodes."""

from dataclasses import dataclass, replace

from plannable.model.world_model import WorldModel
from plannable.planning.gradients import GaussNewton, GradientDescent
from plannable.planning.mcts import MCTS
from plannable.planning.problem import Planner
from plannable.planning.sampling import CEM, ICEM, MPPI
from plannable.runtime.errors import require

PATIENCE = 2.5


@dataclass(frozen=True)
class Strategy:
    """A search, and what it starts from and aims at."""

    search: Planner | None  # None follows the best proposal as it is
    proposals: int = 0  # plans drawn from the action prior, the best of which starts the search
    subgoals: bool = False  # aim at the next landmark on a remembered route, rather than at the goal
    avoids_leaps: bool = False  # distrust a predicted move that `reach` knows to take longer than a chunk
    patience: float = PATIENCE  # the longest time that a proposal allows, over the shortest that `reach` knows of

    def __post_init__(self) -> None:
        require(self.proposals >= (self.search is None), "A strategy needs a search or at least one proposal.")

    @property
    def horizon(self) -> int:
        return self.search.horizon if self.search else 1


STRATEGIES = {
    "cem": Strategy(CEM()),
    "lookahead": Strategy(CEM(128, 3, 12, horizon=6)),
    "guided": Strategy(CEM(64, 2, 8, horizon=8, spread=0.1), proposals=128),
    "hierarchical": Strategy(CEM(96, 3, 10), subgoals=True),
    "guided_hierarchical": Strategy(CEM(48, 2, 8, spread=0.2), proposals=48, subgoals=True),
    "prior": Strategy(None, proposals=1),
    "icem": Strategy(ICEM()),
    "mppi": Strategy(MPPI()),
    "mcts": Strategy(MCTS()),
    "gradient": Strategy(GradientDescent()),
    "gauss_newton": Strategy(GaussNewton()),
}

Planning = str | Planner | Strategy | None


def defaults(model: WorldModel) -> tuple[str, str]:
    """The names of the model's default planner and cost."""
    chosen = model.record.get("planning", {}) if "reach" in model.fitted else {"cost": "latent"}
    return chosen.get("planner", "cem"), chosen.get("cost", "reach")


def make_strategy(planner: Planning, model: WorldModel) -> Strategy:
    planner = planner or defaults(model)[0]
    if not isinstance(planner, str):
        return planner if isinstance(planner, Strategy) else Strategy(planner)
    name = planner.lower().replace("-", "_")
    require(name in STRATEGIES, f"There is no planner '{planner}'. Choose from {', '.join(STRATEGIES)}.")
    # Passive episodes show what cannot be done, such as crossing a wall, but not what trying it does.
    return replace(STRATEGIES[name], avoids_leaps=model.config.predictor.null_action and "reach" in model.fitted)
