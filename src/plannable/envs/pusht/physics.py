"""PushT's shapes and dynamics, on pymunk for a batch of worlds. A pose is the block's x, y and angle.

Pymunk carries contacts from one step to the next, so a world lives on for as long as it is handed
back the state that it returned. The agent is kinematic: its path is computed for all worlds at once,
and a world in which it stays clear of a resting block is not stepped at all.
"""

import numpy as np
import pymunk
from jaxtyping import Float

from plannable.envs.simulator import Actions, States

SIZE, AGENT_RADIUS = 512, 15.0
WALL_LOW, WALL_HIGH, WALL_RADIUS = 5.0, 506.0, 2.0
BAR, STEM = (60.0, 0.0, 30.0), (15.0, 30.0, 120.0)  # each is x within ± the first, y between the other two
CENTRE = np.array([0.0, 45.0])  # of gravity
EXTENT = 77.0  # of the block from that centre
ACTION_SCALE = 100.0

Points = Float[np.ndarray, "*n 2"]
Poses = Float[np.ndarray, "*n 3"]


def rotated(points: Points, angles: Float[np.ndarray, "*n"]) -> Points:
    cos, sin, x, y = np.cos(angles), np.sin(angles), points[..., 0], points[..., 1]
    return np.stack([cos * x - sin * y, sin * x + cos * y], -1)


def to_world(points: Points, poses: Poses) -> Points:
    return poses[..., :2] + rotated(points, poses[..., 2])


def to_block(points: Points, poses: Poses) -> Points:
    return rotated(points - poses[..., :2], -poses[..., 2])


def block_distance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Measure from points in the block's frame to its outline, negative inside. Beyond a corner it falls short."""
    across = np.abs(x)
    bar = np.maximum(across - BAR[0], y - BAR[2])
    return np.maximum(np.minimum(bar, np.maximum(across - STEM[0], y - STEM[2])), -y)


SUBSTEPS, DT = 10, 0.01
STIFFNESS, DAMPING = 100.0, 20.0


class World:
    def __init__(self, pose: list[float]) -> None:
        self.space = pymunk.Space()
        self.space.damping = 0
        corners = [(WALL_LOW, WALL_HIGH), (WALL_LOW, WALL_LOW), (WALL_HIGH, WALL_LOW), (WALL_HIGH, WALL_HIGH)]
        for ends in zip(corners, [*corners[1:], corners[0]], strict=True):
            self.space.add(pymunk.Segment(self.space.static_body, *ends, WALL_RADIUS))
        self.agent = pymunk.Body(body_type=pymunk.Body.KINEMATIC)
        self.space.add(self.agent, pymunk.Circle(self.agent, AGENT_RADIUS))
        bar, stem = ([(-x, top), (x, top), (x, bottom), (-x, bottom)] for x, bottom, top in (BAR, STEM))
        self.block = pymunk.Body(1, 2 * pymunk.moment_for_poly(1, bar))
        self.block.center_of_gravity = tuple(CENTRE)
        self.block.angle = pose[2]  # first, because turning moves the origin round the centre of gravity
        self.block.position = pose[0], pose[1]
        self.space.add(self.block, pymunk.Poly(self.block, bar), pymunk.Poly(self.block, stem))

    def step(self, position: list[float], velocities: list[list[float]]) -> tuple[float, float, float]:
        self.agent.position = position[0], position[1]
        for vx, vy in velocities:
            self.agent.velocity = vx, vy
            self.space.step(DT)
        x, y = self.block.position
        return x, y, self.block.angle


class Worlds:
    def __init__(self, states: States) -> None:
        self.returned, self.exact = states.astype(np.float32), states.astype(np.float64)
        self.worlds = [World(pose) for pose in self.exact[:, 2:5].tolist()]
        self.resting = np.zeros(len(states), bool)

    def step(self, states: States, actions: Actions) -> States:
        exact = self.exact
        for index in np.flatnonzero((states != self.returned).any(1)):
            exact[index] = states[index]
            self.worlds[index] = World(states[index, 2:5].tolist())
            self.resting[index] = False
        positions, velocities = [exact[:, :2].copy()], [exact[:, 5:]]
        target = positions[0] + ACTION_SCALE * actions.astype(np.float64)
        for _ in range(SUBSTEPS):
            velocities.append(velocities[-1] + DT * (STIFFNESS * (target - positions[-1]) - DAMPING * velocities[-1]))
            positions.append(positions[-1] + DT * velocities[-1])
        clear = block_distance(*to_block(np.stack(positions), exact[:, 2:5]).T).min(1) > AGENT_RADIUS + 1
        busy, poses = np.flatnonzero(~(clear & self.resting)), exact[:, 2:5].copy()
        paths = zip(busy, positions[0][busy].tolist(), np.stack(velocities[1:], 1)[busy].tolist(), strict=True)
        for index, position, path in paths:
            exact[index, 2:5] = self.worlds[index].step(position, path)
        self.resting = clear & (np.abs(exact[:, 2:5] - poses).max(1) < 1e-7)
        exact[:, :2], exact[:, 5:] = positions[-1], velocities[-1]
        self.returned = exact.astype(np.float32)
        self.returned[:, 4] = exact[:, 4] % (2 * np.pi)
        return self.returned.copy()
