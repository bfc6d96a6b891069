"""Logging policies for PushT: scripted play, and noisy replays of demonstrations."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from plannable.data.episode import Episode
from plannable.envs.pusht.physics import ACTION_SCALE, AGENT_RADIUS, CENTRE, SIZE, rotated, to_block, to_world
from plannable.envs.simulator import Actions, Behaviour, States
from plannable.runtime.errors import PlannableError


def towards(targets: Float[np.ndarray, "n 2"], states: States) -> Actions:
    inside = np.clip(targets, AGENT_RADIUS, SIZE - AGENT_RADIUS)
    return np.clip((inside - states[:, :2]) / ACTION_SCALE, -1, 1).astype(np.float32)


def scripted(count: int, rng: np.random.Generator) -> Behaviour:
    """Move smoothly, at varying speeds, between random points around the block."""
    points = np.zeros((count, 2))
    speeds = np.zeros((count, 1))
    left = np.zeros(count, int)
    moves = np.zeros((count, 2))

    def act(states: States) -> Actions:
        new = (left <= 0) | (np.linalg.norm(points - states[:, :2], axis=1) < 10)
        centres = to_world(CENTRE, states[new, 2:5])
        points[new] = centres + 0.15 * (SIZE / 2 - centres) + rng.normal(0, 65, centres.shape)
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
        """From logged states, and actions that are either absolute targets or this environment's own."""
        states, targets = [], []
        for episode in episodes:
            state, actions = episode.state, episode.actions
            if state is None or state.shape[1] < 5 or actions is None or actions.shape[1] != 2:
                raise PlannableError(
                    "PushT demonstrations need 2-D actions and a state of agent x, y and block x, y, angle."
                )
            states.append(state[:-1, :5])
            is_absolute = np.abs(actions).mean() > 10
            targets.append(actions if is_absolute else states[-1][:, :2] + ACTION_SCALE * actions)
        lengths, joined = [len(rows) for rows in states], np.concatenate(states)
        return cls(joined, to_block(np.concatenate(targets), joined[:, 2:]), np.repeat(np.cumsum(lengths) - 1, lengths))

    def begin(self, count: int, rng: np.random.Generator) -> tuple[States, Behaviour]:
        """Start anywhere in a demonstration. Half of the scenes are nudged, and half are turned or mirrored."""
        rows, wild = self._starts(count, rng), rng.random(count) < 0.5
        mirror = np.where((wild & (rng.random(count) < 0.5))[:, None], [-1, 1], 1)
        logged = self.states[rows]
        turn = np.where(wild, rng.uniform(-np.pi, np.pi, count), rng.normal(0, 0.2, count))
        centres = SIZE / 2 + rotated(to_world(CENTRE, logged[:, 2:]) - SIZE / 2, turn) + rng.normal(0, 18, (count, 2))
        angles = (logged[:, 4] + turn) % (2 * np.pi)
        poses = np.column_stack([np.clip(centres, 80, SIZE - 80) - rotated(CENTRE, angles), angles])
        agents = np.clip(
            to_world(mirror * to_block(logged[:, :2], logged[:, 2:]), poses), AGENT_RADIUS, SIZE - AGENT_RADIUS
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
