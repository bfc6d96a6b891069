"""PushT as a simulator, and the scripted play and replayed demonstrations that it logs."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from plannable.data.episode import ActionSpace, Episode
from plannable.envs.pusht import physics
from plannable.envs.pusht.drawing import draw
from plannable.envs.pusht.physics import Worlds, block_distance, rotated, to_block, to_world
from plannable.envs.simulator import Actions, Behaviour, Simulator, SimulatorEnv, States
from plannable.runtime.errors import PlannableError


def towards(targets: Float[np.ndarray, "n 2"], states: States) -> Actions:
    inside = np.clip(targets, physics.AGENT_RADIUS, physics.SIZE - physics.AGENT_RADIUS)
    return np.clip((inside - states[:, :2]) / physics.ACTION_SCALE, -1, 1).astype(np.float32)


def scripted(count: int, rng: np.random.Generator) -> Behaviour:
    """Move smoothly, at varying speeds, between random points around the block."""
    points = np.zeros((count, 2))
    speeds = np.zeros((count, 1))
    left = np.zeros(count, int)
    moves = np.zeros((count, 2))

    def act(states: States) -> Actions:
        new = (left <= 0) | (np.linalg.norm(points - states[:, :2], axis=1) < 10)
        centres = to_world(physics.CENTRE, states[new, 2:5])
        points[new] = centres + 0.15 * (physics.SIZE / 2 - centres) + rng.normal(0, 65, centres.shape)
        speeds[new] = rng.uniform(10, 55, (new.sum(), 1))
        left[new] = rng.integers(4, 18, new.sum())
        heading = points - states[:, :2]
        heading *= np.minimum(1, speeds / (np.linalg.norm(heading, axis=1, keepdims=True) + 1e-6))
        moves[:] += 0.5 * (heading - moves) + rng.normal(0, 2, moves.shape)
        left[:] -= 1
        return towards(states[:, :2] + moves, states)

    return act


@dataclass(frozen=True)
class Demonstrations:
    """Replayed in the block's own frame, a demonstration still makes contact after noise has moved the block."""

    states: Float[np.ndarray, "rows 5"]
    targets: Float[np.ndarray, "rows 2"]  # in the block's frame
    last: Int[np.ndarray, "rows"]  # the last row of each row's episode

    @classmethod
    def of(cls, episodes: list[Episode]) -> "Demonstrations":
        """Make them from logged states, and actions that are either absolute targets or this environment's own."""
        states, targets = [], []
        for episode in episodes:
            state, actions = episode.state, episode.actions
            if state is None or state.shape[1] < 5 or actions is None or actions.shape[1] != 2:
                raise PlannableError(
                    "PushT demonstrations need 2-D actions and a state of agent x, y and block x, y, angle."
                )
            states.append(state[:-1, :5])
            is_absolute = np.abs(actions).mean() > 10
            targets.append(actions if is_absolute else states[-1][:, :2] + physics.ACTION_SCALE * actions)
        lengths, joined = [len(rows) for rows in states], np.concatenate(states)
        return cls(joined, to_block(np.concatenate(targets), joined[:, 2:]), np.repeat(np.cumsum(lengths) - 1, lengths))

    def begin(self, count: int, rng: np.random.Generator) -> tuple[States, Behaviour]:
        """Start anywhere in a demonstration. Half of the scenes are nudged, and half are turned or mirrored."""
        rows, wild = self._starts(count, rng), rng.random(count) < 0.5
        mirror = np.where((wild & (rng.random(count) < 0.5))[:, None], [-1, 1], 1)
        logged = self.states[rows]
        turn = np.where(wild, rng.uniform(-np.pi, np.pi, count), rng.normal(0, 0.2, count))
        centres = (
            physics.SIZE / 2
            + rotated(to_world(physics.CENTRE, logged[:, 2:]) - physics.SIZE / 2, turn)
            + rng.normal(0, 18, (count, 2))
        )
        angles = (logged[:, 4] + turn) % (2 * np.pi)
        poses = np.column_stack([np.clip(centres, 80, physics.SIZE - 80) - rotated(physics.CENTRE, angles), angles])
        agents = np.clip(
            to_world(mirror * to_block(logged[:, :2], logged[:, 2:]), poses),
            physics.AGENT_RADIUS,
            physics.SIZE - physics.AGENT_RADIUS,
        )
        levels = rng.uniform(0, 1, (count, 1)) ** 2 * 14
        noise = rng.normal(size=(count, 2))

        def act(states: States) -> Actions:
            noise[:] = 0.9 * noise + 0.436 * rng.normal(size=noise.shape)
            targets = to_world(mirror * self.targets[rows], states[:, 2:5]) + levels * noise
            ended = np.flatnonzero(rows == self.last[rows])
            rows[:] += 1
            # Carry on with whichever of a few other moments has the agent where it now is.
            options = self._starts((len(ended), 32), rng)
            here = mirror[ended] * to_block(states[ended, :2], states[ended, 2:5])
            closest = np.linalg.norm(self.targets[options] - here[:, None], axis=-1).argmin(1)
            rows[ended] = options[np.arange(len(ended)), closest]
            return towards(targets, states)

        return np.column_stack([agents, poses, np.zeros((count, 2))]).astype(np.float32), act

    def _starts(self, shape: int | tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        """Early rows are likelier, since a replay runs on from them."""
        rows = rng.integers(len(self.last), size=shape)
        first = np.searchsorted(self.last, self.last[rows])
        return first + ((rows - first) * rng.random(shape) ** 0.5).astype(int)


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
        poses = np.column_stack([rng.uniform(110, 402, (count, 2)) - rotated(physics.CENTRE, angles), angles])
        agents, touching = np.zeros((count, 2)), np.ones(count, bool)
        while touching.any():
            agents[touching] = rng.uniform(50, 462, (touching.sum(), 2))
            touching = block_distance(*to_block(agents, poses).T) < physics.AGENT_RADIUS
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
    """Measure that of the positions as one 4-vector, and of the angle, in which π/9 counts as TOLERANCE."""
    turn = np.abs((states[:, 4] - goals[:, 4] + np.pi) % (2 * np.pi) - np.pi)
    return np.stack([np.linalg.norm(states[:, :4] - goals[:, :4], axis=1), turn * TOLERANCE / (np.pi / 9)])


class PushTEnv(SimulatorEnv):
    def __init__(self, image_size: int = 224, render_mode: str | None = None) -> None:
        super().__init__(PushT(), image_size, render_mode)
