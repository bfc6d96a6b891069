"""The built-in environments, by short name and by Gymnasium id."""

import gymnasium

from plannable.envs.cliff import Cliff
from plannable.envs.dose import Dose
from plannable.envs.maze import Maze
from plannable.envs.pusht.env import PushT
from plannable.envs.simulator import Simulator
from plannable.envs.tworoom import TwoRoom
from plannable.runtime.errors import require

SIMULATORS: dict[str, type[Simulator]] = {
    "tworoom": TwoRoom,
    "maze": Maze,
    "pusht": PushT,
    "dose": Dose,
    "cliff": Cliff,
}


def short_name(env: str) -> str:
    return env.lower().removeprefix("plannable/").removesuffix("-v0")


def is_built_in(env: str) -> bool:
    """Another package may well register a `PushT-v0` of its own."""
    return (short_name(env) in SIMULATORS and env not in gymnasium.registry) or env.startswith("plannable/")


def make_simulator(env: str | Simulator) -> Simulator:
    if isinstance(env, Simulator):
        return env
    require(short_name(env) in SIMULATORS, f"'{env}' is not built in. Choose from {', '.join(SIMULATORS)}.")
    return SIMULATORS[short_name(env)]()
