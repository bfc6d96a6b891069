"""PushT as a simulator and as a Gymnasium environment."""

import numpy as np
from jaxtyping import Bool, UInt8

from plannable.data.episode import ActionSpace
from plannable.envs.pusht.drawing import draw
from plannable.envs.pusht.physics import AGENT_RADIUS, CENTRE, Worlds, block_distance, rotated, to_block
from plannable.envs.pusht.play import Demonstrations, scripted
from plannable.envs.simulator import Actions, Behaviour, Simulator, SimulatorEnv, States

TOLERANCE = 20  # px
SCRIPTED_SHARE = 0.25  # of the episodes, when there are demonstrations


class PushT(Simulator):
    """An action is the agent's target minus its position, over 100. It is not clipped."""

    action_space = ActionSpace((-1.0, -1.0), (1.0, 1.0))
    state_names = ("agent x", "agent y", "block x", "block y", "block angle", "agent vx", "agent vy")
    velocities = 2
    distance_unit = "px"
    slow = True

    def __init__(self, demonstrations: Demonstrations | None = None) -> None:
        self.demonstrations = demonstrations
        self._worlds: Worlds | None = None

    def sample_states(self, count: int, rng: np.random.Generator) -> States:
        angles = rng.uniform(0, 2 * np.pi, count)
        poses = np.column_stack([rng.uniform(110, 402, (count, 2)) - rotated(CENTRE, angles), angles])
        agents, touching = np.zeros((count, 2)), np.ones(count, bool)
        while touching.any():
            agents[touching] = rng.uniform(50, 462, (touching.sum(), 2))
            touching = block_distance(*to_block(agents, poses).T) < AGENT_RADIUS
        return np.column_stack([agents, poses, np.zeros((count, 2))]).astype(np.float32)

    def step(self, states: States, actions: Actions, rng: np.random.Generator) -> States:
        if self._worlds is None or len(self._worlds.worlds) != len(states):
            self._worlds = Worlds(states)
        return self._worlds.step(states, actions)

    def observe(self, states: States, size: int, rng: np.random.Generator) -> UInt8[np.ndarray, "n size size 3"]:
        return draw(states, size)

    def reached(self, states: States, goals: States) -> Bool[np.ndarray, "n"]:
        return np.asarray((_gaps(states, goals) < TOLERANCE).all(0))

    def distance(self, states: States, goals: States) -> np.ndarray:
        return np.linalg.norm(_gaps(states, goals), axis=0)

    def is_worth_reaching(self, starts: States, goals: States) -> Bool[np.ndarray, "n"]:
        return np.linalg.norm(starts[:, 2:4] - goals[:, 2:4], axis=1) > 30

    def behaviour(self, count: int, rng: np.random.Generator) -> Behaviour:
        return scripted(count, rng)

    def begin(self, count: int, rng: np.random.Generator) -> tuple[States, Behaviour]:
        states, play = super().begin(count, rng)
        if self.demonstrations is None:
            return states, play
        logged, replay = self.demonstrations.begin(count, rng)
        own = rng.random((count, 1)) < SCRIPTED_SHARE
        return np.where(own, states, logged), lambda now: np.where(own, play(now), replay(now))


def _gaps(states: States, goals: States) -> np.ndarray:
    """Of the positions as one 4-vector, and of the angle, in which π/9 counts as TOLERANCE."""
    turn = np.abs((states[:, 4] - goals[:, 4] + np.pi) % (2 * np.pi) - np.pi)
    return np.stack([np.linalg.norm(states[:, :4] - goals[:, :4], axis=1), turn * TOLERANCE / (np.pi / 9)])


class PushTEnv(SimulatorEnv):
    def __init__(self, image_size: int = 224, render_mode: str | None = None) -> None:
        super().__init__(PushT(), image_size, render_mode)
