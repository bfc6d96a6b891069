"""In a Gymnasium environment, success comes from its own signal or its state, and only failing those from pictures."""

import gymnasium as gym
import numpy as np
import pytest

from plannable.envs.gymnasium_env import GymnasiumEnv
from plannable.evaluation import runner
from plannable.evaluation.replays import _are_velocities, _make_replays, _replay
from plannable.runtime.progress import silent


class Dot(gym.Env):
    """A mass on a line, whose one pixel drowns in a flickering picture."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.speed = self.np_random.uniform(-1, 1), 0.0
        return self.seen(), {"state": np.array([self.place, self.speed])}

    def step(self, action):
        self.speed = 0.8 * self.speed + 0.01 * float(action[0])
        self.place += self.speed
        return self.seen(), 0.0, False, False, {"state": np.array([self.place, self.speed])}

    def seen(self):
        return self.np_random.integers(256, size=(32, 32, 3), dtype=np.uint8)


class GoalDot(Dot):
    observation_space = gym.spaces.Dict({key: gym.spaces.Box(-9, 9, (1,)) for key in ("observation", "achieved_goal")})

    def seen(self):
        return {key: np.float32([self.place]) for key in self.observation_space}

    def compute_reward(self, achieved, goal, info):
        return -float(np.abs(achieved - goal).max() > 0.01)


def steering(suite, miss):
    """It reads the true state, and stops `miss` short of the goal."""
    env, goals = suite.judge.env.env, iter(suite.goals)

    def start(runs):
        goal = next(goals)[0]
        aim = goal - miss * np.sign(goal - env.place)
        return lambda live: np.clip([[10 * (aim - env.place) - 50 * env.speed]], -1, 1)

    return start


@pytest.mark.parametrize(("env", "observe"), [(Dot(), "pixels"), (GoalDot(), "vector")])
def test_success_is_the_states_or_the_environments_own(env, observe):
    suite = _make_replays(GymnasiumEnv(env, observe, 32, {}), "go30", 30, 20, 0, silent)
    assert runner.run(suite, steering(suite, 0)).success.all()
    assert not runner.run(suite, runner.do_nothing).success.any()
    assert runner.run(suite, steering(suite, 0.03)).success.mean() == (observe == "pixels")


def test_the_first_frame_is_drawn_at_a_start():
    env, speeds = GymnasiumEnv(Dot(), "pixels", 32, {}), []
    env.observation = lambda draw=env.observation: speeds.append(env.env.speed) or draw()
    _make_replays(env, "go30", 30, 1, 0, silent)
    assert speeds[0] == 0 != speeds[1]


@pytest.mark.parametrize(
    ("name", "wanted"), [("Pendulum-v1", [0, 0, 1]), ("MountainCar-v0", [0, 1]), ("Acrobot-v1", [0, 0, 0, 0, 1, 1])]
)
def test_velocities_are_told_from_positions(name, wanted):
    env = GymnasiumEnv(name, "vector", 0, {})
    assert _are_velocities([_replay(env, seed, 25) for seed in range(24)]).tolist() == wanted
