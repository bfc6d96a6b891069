"""PushT's shapes. A pose is the block's x, y and angle, in a 512 px square."""

import numpy as np
from jaxtyping import Float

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
    """From points in the block's frame to its outline, negative inside. Beyond a corner it falls short."""
    across = np.abs(x)
    bar = np.maximum(across - BAR[0], y - BAR[2])
    return np.maximum(np.minimum(bar, np.maximum(across - STEM[0], y - STEM[2])), -y)
