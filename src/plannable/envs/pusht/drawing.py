"""PushT's frames, drawn in batches from distances to each shape, and only where a shape is.

Edges are softened as `resize` would soften them, so a small frame is close to a resized large one.
"""

import functools
import math

import numpy as np
from jaxtyping import Float, UInt8
from numpy.lib.stride_tricks import sliding_window_view

from plannable.envs.pusht import physics
from plannable.envs.pusht.physics import AGENT_RADIUS, CENTRE, EXTENT, SIZE, Points, Poses, block_distance, to_world
from plannable.envs.simulator import States

WALLS, TARGET, BLOCK, AGENT = (211, 211, 211), (144, 238, 144), (135, 154, 174), (72, 116, 241)
TARGET_POSE = np.array([[256, 256, np.pi / 4]], np.float32)


def draw(states: States, size: int) -> UInt8[np.ndarray, "n size size 3"]:
    frames = np.repeat(_background(size), len(states), 0)
    corners, x, y = _crops(states[:, :2], AGENT_RADIUS, size)
    distances = np.sqrt((x - states[:, 0, None, None]) ** 2 + (y - states[:, 1, None, None]) ** 2) - AGENT_RADIUS
    _paint(frames, corners, distances, AGENT)
    _paint_block(frames, states[:, 2:5], BLOCK)
    return frames


@functools.cache
def _background(size: int) -> UInt8[np.ndarray, "1 size size 3"]:
    centres = (np.arange(size) + 0.5) * SIZE / size
    line = sum(
        _cover((wall - physics.WALL_RADIUS - centres) * size / SIZE)
        - _cover((wall + physics.WALL_RADIUS - centres) * size / SIZE)
        for wall in (physics.WALL_LOW, physics.WALL_HIGH)
    )
    frame = np.rint(255 + np.maximum.outer(line, line)[None, ..., None] * (np.array(WALLS) - 255)).astype(np.uint8)
    _paint_block(frame, TARGET_POSE, TARGET)
    return frame


def _paint_block(frames: np.ndarray, poses: Poses, colour: tuple[int, int, int]) -> None:
    corners, x, y = _crops(to_world(CENTRE, poses), EXTENT, frames.shape[1])
    origin_x, origin_y, angle = poses.astype(np.float32).T[..., None, None]
    x, y, cos, sin = x - origin_x, y - origin_y, np.cos(angle), np.sin(angle)
    _paint(frames, corners, block_distance(cos * x + sin * y, cos * y - sin * x), colour)


def _crops(
    centres: Points, extent: float, size: int
) -> tuple[np.ndarray, Float[np.ndarray, "n 1 side"], Float[np.ndarray, "n side 1"]]:
    """Give the first pixel of a square around each centre, and the world coordinates of its columns and rows."""
    side = min(size, math.ceil(2 * extent * size / SIZE) + 3)
    corners = np.clip(np.rint(centres * size / SIZE - side / 2), 0, size - side).astype(int)
    axes = ((corners[..., None] + np.arange(side) + 0.5) * SIZE / size).astype(np.float32)
    return corners, axes[:, 0, None, :], axes[:, 1, :, None]


def _paint(
    frames: np.ndarray, corners: np.ndarray, distances: Float[np.ndarray, "n side side"], colour: tuple[int, int, int]
) -> None:
    count, size, side = len(frames), frames.shape[1], distances.shape[1]
    windows = sliding_window_view(frames.reshape(count, size, -1), (side, 3 * side), (1, 2), writeable=True)
    where = np.arange(count), corners[:, 1], 3 * corners[:, 0]
    crops = windows[where].astype(np.float32)
    cover = _cover(distances * np.float32(size / SIZE)).repeat(3, -1)
    crops += cover * (np.tile(np.array(colour, np.float32), side) - crops)
    windows[where] = (crops + 0.5).astype(np.uint8)


def _cover(pixels: np.ndarray) -> np.ndarray:
    """Say how much of a triangular filter lies inside an edge that is this many pixels away."""
    t = np.clip(pixels, -1, 1)
    return 0.5 - t + 0.5 * t * np.abs(t)
