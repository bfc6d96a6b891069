"""`cube-single` of OGBench (Park et al., 2025): an arm picks a cube up and puts it elsewhere."""

import warnings
from typing import Any, cast

import gymnasium as gym
import numpy as np
from jaxtyping import Bool, Float

from plannable.data.episode import ActionSpace
from plannable.envs.scenes import Scene, imported
from plannable.envs.simulator import Actions, Behaviour, SimulatorEnv, States

TOLERANCE = 0.04  # m
CUBE = slice(14, 17)  # of a state
JOINTS = (*(f"arm {index}" for index in range(6)), *(f"gripper {index}" for index in range(8)))
PLACE = ("cube x", "cube y", "cube z")
NOISE = np.array([0.1, 0.1, 0.1, 0.3, 1.0])  # the largest deviation of the noise on the oracle's actions
COLLISION_SHAPES, HIDDEN = 3, 5  # groups of geoms


class Cube(Scene):
    """An action moves the gripper by up to 5 cm along each axis, turns it, and closes it.

    The robot is drawn by its collision shapes, which is far quicker than by its meshes. The arm is translucent.
    """

    action_space = ActionSpace((-1.0,) * 5, (1.0,) * 5)
    state_names = (
        *(*JOINTS, *PLACE, *(f"cube q{axis}" for axis in "wxyz")),
        *(f"{name} rate" for name in (*JOINTS, *PLACE, "cube roll", "cube pitch", "cube yaw")),
    )
    velocities = 20
    episode_steps = 200
    distance_unit = "m"
    camera = "front_pixels"
    slow = True

    def __init__(self) -> None:
        self._oracle = imported("ogbench.manipspace.oracles.markov.cube_markov").CubeMarkovOracle
        with warnings.catch_warnings(action="ignore"):  # of the precision of its bounds
            made = gym.make("cube-single-v0", mode="data_collection", terminate_at_goal=False, visualize_info=False)
        self.env = cast(Any, made.unwrapped)
        self.env.reset(seed=0)
        super().__init__(model := self.env.model, self.env.data)
        for geom in map(model.geom, range(model.ngeom)):
            body = model.body(geom.bodyid.item()).name
            if "target" in body or (body.startswith("ur5e") and geom.group != COLLISION_SHAPES):
                geom.group = HIDDEN
            elif body.startswith("ur5e"):
                geom.matid, geom.rgba = -1, (0.6, 0.3, 0.8, 1) if "robotiq" in body else (0.7, 0.7, 0.7, 0.15)
        self.shown.geomgroup[COLLISION_SHAPES] = True
        self.shown.flags[self.mujoco.mjtVisFlag.mjVIS_CONVEXHULL] = True
        self._infos: dict[int, dict[str, Any]] = {}  # by row: what the oracle reads, such as the gripper's contact

    def sample_states(self, count: int, rng: np.random.Generator) -> States:
        states = []
        for row, seed in enumerate(rng.integers(2**31, size=count).tolist()):
            self._infos[row] = self.env.reset(seed=seed)[1]
            states.append(self.state())
        return np.array(states)

    def advance(self, row: int, action: Float[np.ndarray, "action"]) -> None:
        self._infos[row] = self.env.step(action)[-1]

    def distance(self, states: States, goals: States) -> Float[np.ndarray, "n"]:
        return np.linalg.norm((states - goals)[:, CUBE], axis=1)

    def reached(self, states: States, goals: States) -> Bool[np.ndarray, "n"]:
        return self.distance(states, goals) <= TOLERANCE

    def behaviour(self, count: int, rng: np.random.Generator) -> Behaviour:
        """OGBench's own oracle carries the cube to one random place after another, under noise."""
        oracles = [self._oracle(env=self.env, min_norm=0.4) for _ in range(count)]
        levels, targets = rng.random((count, 1)) * NOISE, [self._new_target(oracle, rng) for oracle in oracles]

        def act(states: States) -> Actions:
            targets[:] = [self._new_target(x, rng) if x.done else old for x, old in zip(oracles, targets, strict=True)]
            actions = [
                oracle.select_action(None, self._infos[row] | targets[row]) for row, oracle in enumerate(oracles)
            ]
            return rng.normal(actions, levels).clip(-1, 1).astype(np.float32)

        return act

    def _new_target(self, oracle: Any, rng: np.random.Generator) -> dict[str, Any]:
        before = np.random.get_state()  # The oracle draws from NumPy's global generator.
        np.random.seed(rng.integers(2**31))
        oracle.reset(None, None)
        np.random.set_state(before)
        self.env.np_random = rng
        return {key: x for key, x in self.env.set_new_target(p_stack=0)[1].items() if "target" in key}


class CubeEnv(SimulatorEnv):
    def __init__(self, image_size: int = 64, render_mode: str | None = None) -> None:
        super().__init__(Cube(), image_size, render_mode)
