"""Seeded sets of starts and goals. None holds a goal that is solved at its start."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool

from plannable.envs.cliff import PIT_FROM, PIT_TO, PIT_TOP
from plannable.envs.registry import make_simulator, short_name
from plannable.envs.simulator import Simulator, States
from plannable.envs.tworoom import WALL, route_length
from plannable.runtime.errors import require, require_positive

MAX_GOALS = 10_000
Accept = Callable[[States, States], Bool[np.ndarray, "n"]]


@dataclass(frozen=True)
class Suite:
    env: str
    name: str
    seed: int
    starts: States
    goals: States
    budget: int  # environment steps

    def __len__(self) -> int:
        return len(self.starts)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "starts": self.starts.tolist(), "goals": self.goals.tolist()}


def _detour(starts: States, goals: States) -> np.ndarray:
    route = route_length(starts, goals)
    return ~_same_side(starts, goals) & (route >= np.linalg.norm(starts - goals, axis=1) + 50) & (route < 280)


def _far_in_one_room(starts: States, goals: States) -> np.ndarray:
    return _same_side(starts, goals) & (np.linalg.norm(starts - goals, axis=1) >= 120)


def _same_side(starts: States, goals: States) -> np.ndarray:
    return (starts[:, 0] < WALL) == (goals[:, 0] < WALL)


def _along_the_cliff(starts: States, goals: States) -> np.ndarray:
    ends = np.sort([starts[:, 0], goals[:, 0]], 0)
    heights = np.abs(np.stack([starts[:, 1], goals[:, 1]]) - PIT_TOP - 0.5)
    return (ends[0] < PIT_FROM - 1) & (ends[1] > PIT_TO + 1) & (heights < 0.3).all(0)


SUITES: dict[str, dict[str, tuple[Accept, ...]]] = {  # equal shares of each kind of goal
    "tworoom": {"detour": (_detour,), "hard": (_detour, _far_in_one_room)},
    "cliff": {"edge": (_along_the_cliff,)},
}


def make_suite(env: str, name: str, seed: int = 0, goals: int = 100) -> Suite:
    env = short_name(env)
    known = SUITES.get(env, {})
    require(name in known, f"{env} has no suite '{name}'. Its suites: {', '.join(known) or 'none'}.")
    require_positive(goals=goals)
    require(goals <= MAX_GOALS and seed >= 0, f"A suite has at most {MAX_GOALS:,} goals, and a seed from 0 up.")
    simulator, rng = make_simulator(env), np.random.default_rng([seed, *name.encode()])
    shares = [len(share) for share in np.array_split(np.arange(goals), len(known[name]))]
    pairs = np.concatenate([_draw(simulator, a, count, rng) for a, count in zip(known[name], shares, strict=True)])
    return Suite(env, name, seed, pairs[:, 0], pairs[:, 1], budget=100)


def _draw(simulator: Simulator, accept: Accept, count: int, rng: np.random.Generator) -> np.ndarray:
    found: list[np.ndarray] = []
    while not found or sum(map(len, found)) < count:
        starts, goals = simulator.sample_states(1024, rng), simulator.sample_states(1024, rng)
        found.append(np.stack([starts, goals], 1)[accept(starts, goals) & ~simulator.reached(starts, goals)])
    return np.concatenate(found)[:count]
