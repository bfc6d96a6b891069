"""TwoRoom: a spot in a 224 px square that a wall with one door divides.

Steps and frames match `swm/TwoRoom-v1` of stable-worldmodel 0.1.1.
"""

import numpy as np
from jaxtyping import Bool, Float, UInt8

from plannable.data.episode import ActionSpace
from plannable.data.images import resize_matrix
from plannable.envs.simulator import Actions, Behaviour, Simulator, SimulatorEnv, States

SIZE, SIGMA = 224, 7.0  # of a frame, and of the spot
SPEED = 5.0
LOW, HIGH = 21.0, 203.0
WALL, WALL_REACH = 112.0, 12.0  # the wall's x, and how near to it the spot's centre may come
DOOR, DOOR_REACH = 49.0, 15.75
GOAL_RADIUS = 16.0


class SpotRenderer:
    """Draws a red Gaussian spot over black walls, at any size for the price of that size.

    The spot is separable and the wall mask has few distinct rows, so the resized 224 px picture is a
    short sum of outer products. It differs from drawing and then resizing by rounding alone.
    """

    def __init__(self, walls: Bool[np.ndarray, "224 224"]) -> None:
        patterns, owner = np.unique(~walls, axis=0, return_inverse=True)
        self._patterns = patterns.astype(np.float32)  # the distinct rows of floor
        self._rows = (owner == np.arange(len(patterns))[:, None]).astype(np.float32)  # where each occurs
        self._floor = (~walls).astype(np.float32)
        self._resizers: dict[int, np.ndarray] = {}

    def __call__(self, positions: Float[np.ndarray, "n 2"], size: int) -> UInt8[np.ndarray, "n size size 3"]:
        offsets = np.arange(SIZE, dtype=np.float32) - positions[:, :, None].astype(np.float32)
        bells = np.exp(np.maximum(offsets**2 / np.float32(-2 * SIGMA**2), -30))  # no denormals
        x, y = (bells / bells.max(-1, keepdims=True)).transpose(1, 0, 2)
        if size == SIZE:
            alpha = y[:, :, None] * x[:, None, :]
            clear, rounding = self._floor * (1 - alpha), 0.0
        else:
            resizer = self._resizer(size)
            alpha = (y @ resizer)[:, :, None] * (x @ resizer)[:, None, :]
            down = (y[:, None] * self._rows).reshape(-1, SIZE) @ resizer
            across = (x[:, None] * self._patterns).reshape(-1, SIZE) @ resizer
            covered = down.reshape(len(y), -1, size).transpose(0, 2, 1) @ across.reshape(len(x), -1, size)
            floor = resizer.T @ self._floor @ resizer
            clear, rounding = np.maximum(floor - covered, 0), 0.5
        frames = np.empty((len(positions), size, size, 3), np.uint8)
        frames[..., 0] = 255 * (clear + alpha) + rounding
        frames[..., 1] = frames[..., 2] = (255 * clear + rounding).astype(np.uint8)
        return frames

    def _resizer(self, size: int) -> np.ndarray:
        if size not in self._resizers:
            self._resizers[size] = resize_matrix(SIZE, size)
        return self._resizers[size]


class TwoRoom(Simulator):
    action_space = ActionSpace((-1.0, -1.0), (1.0, 1.0))
    state_names = ("x", "y")
    training_size = 32
    distance_unit = "px"

    def __init__(self) -> None:
        walls = np.zeros((SIZE, SIZE), bool)
        walls[:, 107:118] = True
        walls[35:64, 107:118] = False
        for border in (slice(10, 14), slice(210, 214)):
            walls[border] = walls[:, border] = True
        self._render = SpotRenderer(walls)

    def is_free(self, states: States) -> Bool[np.ndarray, "n"]:
        return (np.abs(states[:, 0] - WALL) >= WALL_REACH) | (np.abs(states[:, 1] - DOOR) <= DOOR_REACH)

    def sample_states(self, count: int, rng: np.random.Generator) -> States:
        side = rng.choice([-1.0, 1.0], count)
        x = WALL + side * rng.uniform(WALL_REACH + 0.5, HIGH - WALL, count)
        return np.stack([x, rng.uniform(LOW, HIGH, count)], 1).astype(np.float32)

    def step(self, states: States, actions: Actions, rng: np.random.Generator) -> States:
        moved = np.clip(states + SPEED * np.clip(actions, -1, 1), LOW, HIGH).astype(np.float32)
        side = np.where(states[:, 0] < WALL, -1, 1)
        blocked = (side * (moved[:, 0] - WALL) < WALL_REACH) & (np.abs(moved[:, 1] - DOOR) > DOOR_REACH)
        moved[blocked, 0] = WALL + side[blocked] * (WALL_REACH + 0.5)
        return moved

    def observe(self, states: States, size: int, rng: np.random.Generator) -> UInt8[np.ndarray, "n size size 3"]:
        return self._render(states, size)

    def reached(self, states: States, goals: States) -> Bool[np.ndarray, "n"]:
        return np.linalg.norm(states - goals, axis=-1) < GOAL_RADIUS

    def distance(self, states: States, goals: States) -> Float[np.ndarray, "n"]:
        return route_length(states, goals)

    def behaviour(self, count: int, rng: np.random.Generator) -> Behaviour:
        """Head for a random target, by way of the door's centre, under noise as large as the action range."""
        targets = self.sample_states(count, rng)

        def act(states: States) -> Actions:
            arrived = self.reached(states, targets)
            targets[arrived] = self.sample_states(int(arrived.sum()), rng)
            across = (states[:, 0] < WALL) != (targets[:, 0] < WALL)
            heading = np.where(across[:, None], [WALL, DOOR], targets) - states
            heading /= np.linalg.norm(heading, axis=1, keepdims=True) + 1e-6
            return np.clip(heading + drift(), -1, 1).astype(np.float32)

        noise = rng.normal(size=(count, 2))

        def drift() -> np.ndarray:
            # Noise that persists also logs what holding a direction against a wall does.
            noise[:] = 0.8 * noise + 0.6 * rng.normal(size=noise.shape)
            return noise + rng.normal(size=noise.shape) * 0.5

        return act


def route_length(starts: Float[np.ndarray, "*n 2"], goals: Float[np.ndarray, "*n 2"]) -> Float[np.ndarray, "*n"]:
    """Give the length in pixels of the shortest path that the spot's centre can take."""
    starts, goals = np.broadcast_arrays(starts, goals)
    swap = starts[..., :1] > goals[..., :1]
    left, right = np.where(swap, goals, starts), np.where(swap, starts, goals)

    def crossing(x: float, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Say where the taut path from `source` to `target` passes `x`, or `source` if it does not."""
        run = target[..., 0] - source[..., 0]
        y = source[..., 1] + (target - source)[..., 1] * (x - source[..., 0]) / np.where(run == 0, 1, run)
        point = np.stack([np.full_like(y, x), np.clip(y, DOOR - DOOR_REACH, DOOR + DOOR_REACH)], -1)
        return np.where(((left[..., 0] < x) & (x < right[..., 0]))[..., None], point, source)

    leave = right
    for _ in range(3):  # each mouth of the door is pulled taut against the other
        enter = crossing(WALL - WALL_REACH, left, leave)
        leave = crossing(WALL + WALL_REACH, right, enter)
    return np.linalg.norm(np.diff([left, enter, leave, right], axis=0), axis=-1).sum(0)


class TwoRoomEnv(SimulatorEnv):
    def __init__(self, image_size: int = SIZE, render_mode: str | None = None) -> None:
        super().__init__(TwoRoom(), image_size, render_mode)
