"""TwoRoom's spot in a maze of nine rooms, whose doors chain them into one winding route."""

import functools

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage, sparse, spatial

from plannable.envs.simulator import Actions, Behaviour, SimulatorEnv, States
from plannable.envs.tworoom import SIZE, SPEED, SpotRenderer, TwoRoom

LINES = (6, 77, 147, 218)  # the middles of the walls, on both axes
HALF_WALL, HALF_DOOR, CLEARANCE = 3, 16, 7  # the spot's centre keeps this far from any wall
DOORS = ((77, 26), (147, 57), (198, 77), (147, 127), (77, 97), (26, 147), (77, 198), (147, 167))
GRID = 2  # pixels between the nodes over which routes are measured


class Maze(TwoRoom):
    episode_steps = 60  # fewer than any route of the suite `far` needs
    training_size = 48

    def __init__(self) -> None:
        self._render = SpotRenderer(_walls())

    def is_free(self, states: States) -> Bool[np.ndarray, "n"]:
        x, y = np.rint(states).astype(int).clip(0, SIZE - 1).T
        return _free()[y, x]

    def sample_states(self, count: int, rng: np.random.Generator) -> States:
        places = np.argwhere(_free())[:, ::-1]
        return (rng.choice(places, count) + rng.uniform(-0.49, 0.49, (count, 2))).astype(np.float32)

    def step(self, states: States, actions: Actions, rng: np.random.Generator) -> States:
        """Each axis moves in turn, unless it would end in a wall. So the spot slides along walls."""
        states = states.astype(np.float32)
        for axis in range(2):
            moved = states.copy()
            moved[:, axis] += SPEED * np.clip(actions[:, axis], -1, 1)
            states = np.where(self.is_free(moved)[:, None], moved, states)
        return states

    def distance(self, states: States, goals: States) -> Float[np.ndarray, "n"]:
        return SPEED * route_steps(goals, states)

    def behaviour(self, count: int, rng: np.random.Generator) -> Behaviour:
        """Head noisily for a nearby door or point, and choose another every 12 steps or so."""
        targets, noise = np.full((count, 2), np.nan), rng.normal(size=(count, 2))

        def act(states: States) -> Actions:
            new = np.isnan(targets[:, 0]) | (rng.random(count) < 1 / 12)
            nearness = np.linalg.norm(states[:, None] - DOORS, axis=-1) + rng.uniform(0, 60, (count, len(DOORS)))
            doors = np.array(DOORS)[nearness.argmin(1)]
            aims = np.where(
                rng.random((count, 1)) < 0.5, doors + 0.4 * (doors - states), states + rng.normal(0, 40, (count, 2))
            )
            targets[new], noise[:] = aims[new], 0.8 * noise + 0.6 * rng.normal(size=noise.shape)
            heading = targets - states
            heading /= np.abs(heading).max(1, keepdims=True) + 1e-6
            return np.clip(heading + 0.6 * noise, -1, 1).astype(np.float32)

        return act


@functools.cache
def _walls() -> Bool[np.ndarray, "224 224"]:
    on_line = np.abs(np.arange(SIZE)[:, None] - LINES).min(1) <= HALF_WALL
    walls = on_line[:, None] | on_line
    for x, y in DOORS:
        wide, high = (HALF_WALL, HALF_DOOR) if x in LINES else (HALF_DOOR, HALF_WALL)
        walls[y - high : y + high + 1, x - wide : x + wide + 1] = False
    return walls


@functools.cache
def _free() -> Bool[np.ndarray, "224 224"]:
    return ~ndimage.binary_dilation(_walls(), np.ones((2 * CLEARANCE + 1,) * 2))


def route_steps(starts: Float[np.ndarray, "n 2"], goals: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "n"]:
    """Give the steps of the shortest route, to within a step. Both axes move at full speed at once."""
    nodes = np.argwhere(_free()[::GRID, ::GRID])[:, ::-1]
    tree = spatial.KDTree(nodes)
    pairs = tree.query_pairs(1.5, output_type="ndarray").T
    graph = sparse.coo_array((np.ones(pairs.shape[1]), pairs), (len(nodes),) * 2).tocsr()
    first, last = (tree.query(points / GRID)[1] for points in (starts, goals))
    sources, which = np.unique(first, return_inverse=True)
    return sparse.csgraph.dijkstra(graph, directed=False, indices=sources, unweighted=True)[which, last] * GRID / SPEED


class MazeEnv(SimulatorEnv):
    def __init__(self, image_size: int = SIZE, render_mode: str | None = None) -> None:
        super().__init__(Maze(), image_size, render_mode)
