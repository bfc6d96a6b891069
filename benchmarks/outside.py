"""Worlds that are not built in: TwoRoom under nuisances, dm_control's reacher, and the peer's TwoRoom data."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from PIL import Image

import plannable
from plannable.data.episode import ActionSpace
from plannable.data.images import shrink
from plannable.envs.cube import Cube
from plannable.envs.scenes import Scene
from plannable.envs.simulator import Simulator
from plannable.envs.tworoom import DOOR, HIGH, LOW, WALL, TwoRoom
from plannable.evaluation.replays import Judge

SIDE, PATCH = 48, 6
COLOURS = np.array([(40, 160, 60), (50, 80, 220), (200, 190, 40)])


def patches(frame, look, time):
    """Three squares drift across the room."""
    corners = (look.uniform(0, SIDE - PATCH, (3, 2)) + time * look.normal(0, 0.7, (3, 2))) % (SIDE - PATCH)
    for (top, left), colour in zip(corners.astype(int), COLOURS, strict=True):
        square = frame[top : top + PATCH, left : left + PATCH]
        square[:] = square // 4 + colour * 3 // 4
    return frame


def light(frame, look, time):
    return (frame * look.uniform(0.6, 1, 3)).astype(np.uint8)


def camera(frame, look, time):
    return np.roll(frame, look.integers(-2, 3, 2), (0, 1))


def texture(frame, look, time):
    """The floor is blotched with colours, under a flickering lamp and a noisy sensor."""
    blotches = Image.fromarray(look.integers(90, 256, (6, 6, 3), np.uint8)).resize((SIDE, SIDE), Image.BICUBIC)
    moment = np.random.default_rng([look.integers(2**31), time])
    lit = frame * (np.asarray(blotches) / 255) * moment.uniform(0.85, 1)
    return moment.normal(lit, 5).clip(0, 255).astype(np.uint8)


def zoom(frame, look, time):
    """The camera is turned by up to 4.6 degrees, zoomed by up to 7%, and moved."""
    turn = look.uniform(0.93, 1.07) * np.exp(1j * look.uniform(-0.08, 0.08))
    move = (1 - turn) * SIDE / 2 * (1 + 1j) + complex(*look.uniform(-1.5, 1.5, 2))
    matrix = turn.real, -turn.imag, move.real, turn.imag, turn.real, move.imag
    picture = Image.fromarray(frame).transform((SIDE, SIDE), Image.AFFINE, matrix, Image.BILINEAR, fillcolor="white")
    return np.asarray(picture)


class MessyRoom(Simulator):
    """A state is the position, the seed of the episode's nuisances, and the time."""

    action_space, state_names = TwoRoom.action_space, ("x", "y", "look", "time")

    def __init__(self, *nuisances):
        self.room, self.nuisances = TwoRoom(), nuisances

    def dressed(self, places, rng):
        return np.column_stack([places, rng.integers(2**24, size=len(places)), np.zeros(len(places))]).astype("f4")

    def sample_states(self, count, rng):
        return self.dressed(self.room.sample_states(count, rng), rng)

    def step(self, states, actions, rng):
        return np.column_stack([self.room.step(states[:, :2], actions, rng), states[:, 2], states[:, 3] + 1])

    def observe(self, states, size, rng):
        frames = self.room.observe(states[:, :2], SIDE, rng)
        for frame, (seed, time) in zip(frames, states[:, 2:].astype(int), strict=True):
            look = np.random.default_rng(seed)
            for nuisance in self.nuisances:
                frame[:] = nuisance(frame, look, time)
        return frames

    def reached(self, states, goals):
        return self.room.reached(states[:, :2], goals[:, :2])

    def behaviour(self, count, rng):
        """Head for a random point for up to 60 steps, by way of the door, under white noise."""
        aims, left = np.zeros((count, 2)), np.zeros(count, int)

        def act(states):
            here = states[:, :2]
            new = (left == 0) | (np.linalg.norm(aims - here, axis=1) < 8)
            aims[new], left[new] = rng.uniform(LOW, HIGH, (new.sum(), 2)), 60
            left[:] -= 1
            by_door = ((here[:, 0] < WALL) != (aims[:, 0] < WALL)) & (np.linalg.norm(here - (WALL, DOOR), axis=1) > 10)
            way = np.where(by_door[:, None], (WALL, DOOR), aims) - here
            return rng.normal(way / (np.linalg.norm(way, axis=1, keepdims=True) + 1e-6)).clip(-1, 1).astype("f4")

        return act


class Reacher(Scene):
    """`reacher-hard` of dm_control, with an action repeat of 2 and no target. Both joints must be within 0.05 rad."""

    action_space, state_names = ActionSpace((-1.0, -1.0), (1.0, 1.0)), ("shoulder", "wrist", "rate", "wrist rate")
    oversampling = 2

    def __init__(self):
        from dm_control import suite

        self.env = suite.load("reacher", "hard")
        super().__init__(self.env.physics.model.ptr, self.env.physics.data.ptr)
        self.model.geom("target").group = 5
        self.substeps = 2 * round(self.env.control_timestep() / self.model.opt.timestep)

    def sample_states(self, count, rng):
        limit = self.model.joint("wrist").range[1]
        return np.pad(rng.uniform((-np.pi, -limit), (np.pi, limit), (count, 2)), ((0, 0), (0, 2))).astype("f4")

    def advance(self, row, action):
        self.data.ctrl = action
        self.mujoco.mj_step(self.model, self.data, self.substeps)

    def reached(self, states, goals):
        return (np.abs(states - goals)[:, :2] < 0.05).all(1)

    def behaviour(self, count, rng):
        return lambda states: rng.uniform(-1, 1, (count, 2)).astype("f4")


@dataclass(frozen=True)
class JointsJudge(Judge):
    """For Gymnasium's Reacher, whose state begins with the cosines and the sines of its joints."""

    def has_reached(self, goal):
        ours, theirs = (x[:2] + 1j * x[2:4] for x in (self.env.state(), goal))
        return bool((np.abs(np.angle(ours / theirs)) < 0.1).all())


def peer_episodes(count, steps=100):
    """Run stable-worldmodel's expert in its own TwoRoom. An episode ends at its goal."""
    from stable_worldmodel.envs.two_room.expert_policy import ExpertPolicy

    env, expert = gym.make("swm/TwoRoom-v1", render_mode="rgb_array"), ExpertPolicy(action_noise=2.0, seed=0)
    expert.set_env(env)
    for seed in range(count):
        info, has_ended = env.reset(seed=seed)[1], False
        frames, states, actions = [env.render()], [np.array(info["state"])], []
        while len(actions) < steps and not has_ended:
            actions.append(expert.get_action(info))
            _, _, has_ended, _, info = env.step(actions[-1])
            frames.append(env.render())
            states.append(np.array(info["state"]))
        yield plannable.Episode({"pixels": shrink(np.array(frames), 64)}, np.array(actions), np.array(states))


class ServoCube(Cube):
    """Cube as a real arm logs it: absolute targets, a pose sensor, and a light and a camera of each episode's own.

    A state ends in the seed of those two.
    """

    action_space = ActionSpace((-1.0, -1.0, -1.0, -4.0, 0.0), (1.0, 1.0, 1.0, 4.0, 1.0))
    state_names = (*Cube.state_names, "look")
    REACH = np.array([0.05, 0.05, 0.05, 0.3, 1.0])  # of one step

    def __init__(self):
        super().__init__()
        self.eye = self.model.camera(self.camera).pos
        self.home, self.lamps = self.eye.copy(), self.model.light_diffuse.copy()

    def dressed(self, states, rng):
        return np.column_stack([states, rng.integers(2**24, size=len(states))]).astype("f4")

    def sample_states(self, count, rng):
        return self.dressed(super().sample_states(count, rng), rng)

    def pose(self):
        info = self.env.compute_ob_info()
        return np.concatenate([info[f"proprio/{key}"] for key in ("effector_pos", "effector_yaw", "gripper_opening")])

    def poses(self, states):
        return np.array([self._set(self.data, state[:-1]) or self.pose() for state in states], "f4")

    def advance(self, row, action):
        super().advance(row, ((action - self.pose()) / self.REACH).clip(-1, 1))

    def step(self, states, actions, rng):
        return np.column_stack([super().step(states[:, :-1], actions, rng), states[:, -1]])

    def observe(self, states, size, rng):
        frames = []
        for state in states:
            look = np.random.default_rng(int(state[-1]))
            self.eye[:] = self.home + look.uniform(-0.01, 0.01, 3)
            self.model.light_diffuse[:] = self.lamps * look.uniform(0.5, 1.5, 3)
            self.model.vis.headlight.diffuse[:] = look.uniform(0.4, 0.8, 3)
            frames.append(super().observe(state[None, :-1], size, rng)[0])
        return {"pixels": np.array(frames), "pose": self.poses(states)}

    def size_for(self, modalities, action_width):
        return 64

    def behaviour(self, count, rng):
        """The target closes half of the way to where the oracle wants the gripper."""
        oracle, targets = super().behaviour(count, rng), []

        def act(states):
            poses = self.poses(states)
            wishes = poses + self.REACH * oracle(states)
            wishes[:, 4] = wishes[:, 4].clip(0, 1)
            targets[:] = [((targets or [poses])[0] + wishes) / 2]
            return targets[0].astype("f4")

        return act
