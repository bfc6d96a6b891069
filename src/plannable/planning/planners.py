"""Planners by name."""

from collections.abc import Callable

from plannable.planning.problem import Planner
from plannable.planning.sampling import CEM
from plannable.runtime.errors import require

PLANNERS: dict[str, Callable[..., Planner]] = {"cem": CEM}


def make_planner(planner: str | Planner | None) -> Planner:
    if planner is None:
        return CEM()
    if not isinstance(planner, str):
        return planner
    require(planner.lower() in PLANNERS, f"There is no planner '{planner}'. Choose from {', '.join(PLANNERS)}.")
    return PLANNERS[planner.lower()]()
