"""Cliff: the straight way along a cliff's edge is gusty, and the way round is calm. A fall is final."""

import numpy as np
from jaxtyping import Bool, Float

from plannable.data.episode import ActionSpace
from plannable.envs.simulator import Actions, Behaviour, Simulator, SimulatorEnv, States

SIZE = np.array([10.0, 5.0], np.float32)
SPEED = 0.4
PIT_FROM, PIT_TO, PIT_TOP = 2.5, 7.5, 1.0
GUSTS_TOP, GUST = 3.0, 0.45  # gusts blow across the strip above the pit, with this deviation per step


class Cliff(Simulator):
    action_space = ActionSpace((-1.0, -1.0), (1.0, 1.0))
    state_names = ("x", "y")
    modality = "sensors"
    episode_steps = 50

    def fallen(self, states: States) -> Bool[np.ndarray, "n"]:
        return _below(states, PIT_TOP)

    def sample_states(self, count: int, rng: np.random.Generator) -> States:
        states = rng.uniform(0, SIZE, (count, 2)).astype(np.float32)
        fallen = self.fallen(states)
        states[fallen, 1] = rng.uniform(PIT_TOP, SIZE[1], fallen.sum())
        return states

    def step(self, states: States, actions: Actions, rng: np.random.Generator) -> States:
        moved = states + SPEED * actions / np.maximum(1, np.linalg.norm(actions, axis=1, keepdims=True))
        moved[:, 1] += GUST * _below(states, GUSTS_TOP) * rng.normal(size=len(states))
        moved = np.clip(moved, 0, SIZE)
        moved[self.fallen(moved), 1] = 0
        return np.where(self.fallen(states)[:, None], states, moved).astype(np.float32)

    def observe(self, states: States, size: int, rng: np.random.Generator) -> Float[np.ndarray, "n 2"]:
        return states.astype(np.float32)

    def reached(self, states: States, goals: States) -> Bool[np.ndarray, "n"]:
        return np.linalg.norm(states - goals, axis=1) < 0.6

    def behaviour(self, count: int, rng: np.random.Generator) -> Behaviour:
        """Head noisily for a target that changes about every 15 steps."""
        targets = self.sample_states(count, rng)

        def act(states: States) -> Actions:
            change = rng.random(count) < 1 / 15
            targets[change] = self.sample_states(int(change.sum()), rng)
            heading = np.clip(targets - states, -1, 1)
            return np.clip(heading + 0.4 * rng.normal(size=heading.shape), -1, 1).astype(np.float32)

        return act


def _below(states: States, height: float) -> Bool[np.ndarray, "n"]:
    return (states[:, 0] > PIT_FROM) & (states[:, 0] < PIT_TO) & (states[:, 1] < height)


class CliffEnv(SimulatorEnv):
    def __init__(self) -> None:
        super().__init__(Cliff(), 0, None)
