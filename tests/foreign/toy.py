"""A system in which a shift of one step shows: the position and the grey level sum up the actions so far."""

import numpy as np

LENGTHS = (7, 10, 8)  # frames
TASKS = ("push <b>left</b>", "pull", "pull")
SIZE = 64


def episode(index):
    """Positions, frames, and as many actions as frames: the last one leads nowhere."""
    frames = LENGTHS[index]
    actions = np.random.default_rng(index).integers(1, 3, (frames, 2)).astype(np.float32)
    positions = index + actions.cumsum(0) - actions
    pixels = np.broadcast_to((20 + 10 * positions[:, :1, None, None]).astype(np.uint8), (frames, SIZE, SIZE, 3))
    return positions, pixels.copy(), actions


EPISODES = [episode(index) for index in range(len(LENGTHS))]
