"""Seeded sets of starts and goals. None holds a goal that is solved at its start."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from jaxtyping import Bool, Int

from plannable.data.episode import ActionSpace, Episode
from plannable.data.observations import Observation
from plannable.envs.cliff import PIT_FROM, PIT_TO, PIT_TOP
from plannable.envs.collection import make_simulator, play, short_name
from plannable.envs.maze import route_steps
from plannable.envs.simulator import Actions, Simulator, States
from plannable.envs.tworoom import GOAL_RADIUS, SPEED, WALL, route_length
from plannable.model.recipe import MAX_CHUNKS
from plannable.runtime.errors import require, require_positive
from plannable.world.world_model import WorldModel

MAX_GOALS = 10_000
Accept = Callable[[States, States], Bool[np.ndarray, "n"]]


class Runs(Protocol):
    """A batch of attempts at goals, whose environments step together."""

    space: ActionSpace
    budgets: Int[np.ndarray, "n"]
    states: States
    totals: Mapping[str, np.ndarray]  # what else it counts of each run, such as the return

    def observe_goals(self, model: WorldModel) -> Observation: ...

    def observe(self, model: WorldModel, rows: Bool[np.ndarray, "n"]) -> Observation: ...

    def random_actions(self) -> Actions: ...

    def step(self, actions: Actions) -> tuple[Bool[np.ndarray, "n"], Bool[np.ndarray, "n"]]:
        """Say which have reached their goals, by their true states, and which have ended."""


class SimulatedRuns:
    totals: Mapping[str, np.ndarray] = {}

    def __init__(self, suite: "Suite") -> None:
        self.simulator, self.states, self.goals = make_simulator(suite.env), suite.starts, suite.goals
        self.space, self.budgets = self.simulator.action_space, suite.budgets
        self._world, self.rng = np.random.default_rng(suite.seed), np.random.default_rng([suite.seed, 1])

    def observe_goals(self, model: WorldModel) -> Observation:
        return self._seen(model, self.goals)

    def observe(self, model: WorldModel, rows: Bool[np.ndarray, "n"]) -> Observation:
        return self._seen(model, self.states[rows])

    def random_actions(self) -> Actions:
        return self.rng.uniform(self.space.low, self.space.high, (len(self.states), len(self.space.low)))

    def step(self, actions: Actions) -> tuple[Bool[np.ndarray, "n"], Bool[np.ndarray, "n"]]:
        self.states = self.simulator.step(self.states, actions, self._world)
        return self.has_reached(), np.zeros(len(actions), bool)

    def has_reached(self) -> Bool[np.ndarray, "n"]:
        return self.simulator.reached(self.states, self.goals)

    def _seen(self, model: WorldModel, states: States) -> Observation:
        """Frames are drawn at the size that the model resizes to."""
        size = self.simulator.size_for(model.config.modalities, model.config.action_width)
        return self.simulator.observe(states, size, self.rng)


@dataclass(frozen=True)
class Suite:
    env: str | Simulator
    name: str
    seed: int
    starts: States
    goals: States
    budgets: Int[np.ndarray, "goals"]  # environment steps

    def __len__(self) -> int:
        return len(self.starts)

    def batches(self) -> Iterator[Runs]:
        yield SimulatedRuns(self)

    def __getitem__(self, some: slice) -> Self:
        return replace(self, starts=self.starts[some], goals=self.goals[some], budgets=self.budgets[some])

    def to_json(self) -> dict[str, Any]:
        saved = {name: getattr(self, name) for name in Suite.__annotations__}
        return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in saved.items()}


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


def _past_any_rollout(starts: States, goals: States) -> np.ndarray:
    """Even stopping at the rim of the goal, the shortest route takes more than 16 chunks of 5 steps."""
    apart = np.flatnonzero(np.abs(starts[:, 1] - goals[:, 1]) > 100)  # spares most of the searches
    accepted = np.zeros(len(starts), bool)
    accepted[apart] = route_steps(starts[apart], goals[apart]) > 5 * MAX_CHUNKS + GOAL_RADIUS / SPEED + 1
    return accepted


SUITES: dict[str, dict[str, tuple[Accept, ...]]] = {  # equal shares of each kind of goal
    "tworoom": {"detour": (_detour,), "hard": (_detour, _far_in_one_room)},
    "maze": {"far": (_past_any_rollout,)},
    "cliff": {"edge": (_along_the_cliff,)},
}


def goal_offset(name: str) -> int:
    """Give the N of `goN`, and 0 for any other suite."""
    match = re.fullmatch(r"go([1-9]\d{0,3})", name)
    return int(match[1]) if match else 0


def checked_count(goals: int, seed: int) -> int:
    require_positive(goals=goals)
    require(goals <= MAX_GOALS and seed >= 0, f"A suite has at most {MAX_GOALS:,} goals, and a seed from 0 up.")
    return goals


def make_suite(
    env: str, name: str, seed: int = 0, goals: int | None = None, logged: Sequence[Episode] | None = None
) -> Suite:
    """`goN` takes its goals N steps after their starts in `logged` episodes, or else in fresh scripted ones."""
    env, offset = short_name(env), goal_offset(name)
    known = SUITES.get(env, {})
    count = checked_count((200 if offset else 100) if goals is None else goals, seed)
    require(
        name in known or offset,
        f"{env} has no suite '{name}'. Choose from {', '.join([*known, 'go25', 'go50', 'go75'])}.",
    )
    require(offset or logged is None, f"The suite '{name}' makes its own goals, so it takes no --data.")
    simulator = make_simulator(env)
    rng = np.random.default_rng([seed, *name.encode()])
    if offset:
        if logged is None:
            paths = list(play(simulator, None, offset + 25, int(rng.integers(2**31, 2**32)), (0, count))[0])
        else:
            paths = [episode.state for episode in logged]
        pairs = _logged_pairs(simulator, paths, offset, count, rng)
        return Suite(env, name, seed, pairs[:, 0], pairs[:, 1], np.full(count, 2 * offset))
    shares = [len(share) for share in np.array_split(np.arange(count), len(known[name]))]
    pairs = np.concatenate([_draw(simulator, a, share, rng) for a, share in zip(known[name], shares, strict=True)])
    budgets = 2 * route_steps(pairs[:, 0], pairs[:, 1]) if name == "far" else np.full(count, 100)
    return Suite(env, name, seed, pairs[:, 0], pairs[:, 1], budgets.astype(int))


def _logged_pairs(
    simulator: Simulator, paths: list[States], steps: int, count: int, rng: np.random.Generator
) -> np.ndarray:
    resting = [simulator.at_rest(path) for path in paths]
    pairs = np.concatenate([np.stack([path[:-steps], path[steps:]], 1) for path in resting])
    starts, goals = pairs[:, 0], pairs[:, 1]
    pairs = pairs[simulator.is_worth_reaching(starts, goals) & ~simulator.reached(starts, goals)]
    require(
        len(pairs) >= count, f"The episodes hold {len(pairs)} goals {steps} steps ahead. Lower --goals, or bring more."
    )
    return rng.choice(pairs, count, replace=False)


def _draw(simulator: Simulator, accept: Accept, count: int, rng: np.random.Generator) -> np.ndarray:
    found: list[np.ndarray] = []
    while not found or sum(map(len, found)) < count:
        starts = simulator.sample_states(1024, rng)
        goals = simulator.sample_states(1024, rng)
        found.append(np.stack([starts, goals], 1)[accept(starts, goals) & ~simulator.reached(starts, goals)])
    return np.concatenate(found)[:count]
