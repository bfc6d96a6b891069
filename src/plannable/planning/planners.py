"""Planners by name."""

from collections.abc import Callable

from plannable.planning.gradients import GaussNewton, GradientDescent
from plannable.planning.mcts import MCTS
from plannable.planning.problem import Planner
from plannable.planning.sampling import CEM, ICEM, MPPI
from plannable.runtime.errors import require

PLANNERS: dict[str, Callable[..., Planner]] = {
    "cem": CEM,
    "icem": ICEM,
    "mppi": MPPI,
    "mcts": MCTS,
    "gradient": GradientDescent,
    "gauss_newton": GaussNewton,
}


def make_planner(planner: str | Planner | None) -> Planner:
    if planner is None:
        return CEM()
    if not isinstance(planner, str):
        return planner
    name = planner.lower().replace("-", "_")
    require(name in PLANNERS, f"There is no planner '{planner}'. Choose from {', '.join(PLANNERS)}.")
    return PLANNERS[name]()
