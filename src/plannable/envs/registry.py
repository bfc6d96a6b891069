"""The built-in environments, by short name and by Gymnasium id."""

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
    name = env.lower().removeprefix("plannable/").removesuffix("-v0")
    require(name in SIMULATORS, f"There is no environment '{env}'. Choose from {', '.join(SIMULATORS)}.")
    return name


def make_simulator(env: str | Simulator) -> Simulator:
    return env if isinstance(env, Simulator) else SIMULATORS[short_name(env)]()
