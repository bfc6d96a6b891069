import gymnasium as gym
import numpy as np
import pytest
import torch

import plannable
from plannable.data.corpus import Corpus
from plannable.envs.maze import Maze, route_steps
from plannable.evaluation.suites import make_suite
from plannable.heads.routes import Routes
from plannable.model.table import LatentTable


def test_subgoals_follow_a_one_way_ring():
    torch.manual_seed(0)
    angles = torch.arange(2000) * 2 * torch.pi / 200
    ring = torch.stack([angles.cos(), angles.sin()], 1)

    def arc(first, second):
        return (first * second).sum(1).clamp(-1, 1).acos() * 200 / (2 * torch.pi)

    routes = Routes.build(Routes.Settings(), ring, torch.arange(1995), 5, arc)
    behind, near = ring[[180]], ring[[8]]
    assert 10 <= arc(routes(ring[:1], behind), ring[:1]) <= 22
    assert routes(ring[:1], behind)[0, 1] > 0  # the long way round, which is the only one that was logged
    assert torch.equal(routes(ring[:1], near), near)


def test_far_goals_lie_beyond_any_rollout_and_any_episode(rng):
    suite, maze = make_suite("maze", "far", goals=20), Maze()
    routes = route_steps(suite.starts, suite.goals)
    assert routes.min() > 80 > maze.episode_steps
    np.testing.assert_array_equal(suite.budgets, (2 * routes).astype(int))
    states = maze.sample_states(100, rng)
    for _ in range(100):
        before, states = states, maze.step(states, rng.choice([-1.0, 1.0], (100, 2)), rng)
    assert maze.is_free(states).all()
    assert route_steps(before, states).max() <= 2.5


def test_the_planner_that_fit_chooses_really_reaches_goals(room_model):
    assert plannable.evaluate(room_model, "tworoom", "detour", goals=30, seed=3).success.value >= 0.9


def test_the_prior_proposes_useful_plans(room_model):
    alone = plannable.evaluate(room_model, "tworoom", "go10", planner="prior", goals=40)
    assert alone.to_json()["baselines"]["random"]["paired_gain"]["low"] > 0.2
    assert plannable.evaluate(room_model, "tworoom", "hard", planner="guided", goals=12).success.value >= 0.75


def test_with_little_data_the_default_beats_a_free_search(room_data, tmp_path):
    data = plannable.write_dataset([room_data[index] for index in range(40)], tmp_path / "data")
    model = plannable.train(
        data,
        tmp_path / "model",
        plannable.TrainConfig(
            steps=300, batch=64, settings=("heads.trm=null", "heads.task=null", "heads.image_decoder=null")
        ),
        device="cpu",
    )
    default, free = (plannable.evaluate(model, "tworoom", "detour", planner=x, goals=40).success for x in (None, "cem"))
    assert default.value >= max(0.7, free.value)


class Puck(gym.Env):
    """A force moves a mass, of which only the position shows."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (1,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.speed = self.np_random.uniform(-1, 1, 1), 0.0
        return np.float32(self.place), {}

    def step(self, action):
        self.speed = 0.95 * self.speed + 0.02 * action - 0.003 * self.place
        self.place = self.place + self.speed
        return np.float32(self.place), 0.0, False, False, {}


def test_a_history_lets_an_agent_steer_a_system_with_momentum(tmp_path):
    data = plannable.collect(Puck(), tmp_path / "data", 100, steps=60)
    seeing = plannable.train(
        data,
        tmp_path / "model",
        plannable.TrainConfig(steps=500, batch=64, history=2, settings=("fitting.per_training_step=0.2",)),
        device="cpu",
    )
    assert seeing.record["planning"]["planner"] == "lookahead"
    assert plannable.evaluate(seeing, Puck(), "go25", goals=20).success.value >= 0.9
    # Refusal is calibrated on starts that have their history, so its limit is tight around those.
    table = LatentTable.encode(seeing, Corpus.open(data).seen_in(seeing.record)[1])
    rows = table.windows(7, 4096)
    state, chunks = table.state(rows[:, :2]), table.chunks(rows[:, 1:-1])
    ratios = seeing.signal_ratios(state, chunks, seeing.predict(state, chunks)).amax(1).quantile(0.995, 0)
    assert ratios[1].item() == pytest.approx(1 / 1.5, rel=0.05)


def test_former_routes_join_only_what_new_data_leaves_apart():
    torch.manual_seed(0)
    line, rows = torch.linspace(0, 100, 2000)[:, None], torch.arange(1960)

    def steps(source, target):
        return 2.5 * (source - target).abs()[:, 0]

    former, ends = Routes.build(Routes.Settings(), line, rows, 40, steps), line[[0, -1]]
    broken = rows[(rows < 900) | (rows > 1000)]
    assert (
        Routes.build(Routes.Settings(), line, broken, 40, steps)(ends[:1], ends[1:]) == 100
    )  # no route, so the goal itself
    assert 0 < Routes.build(Routes.Settings(), line, broken, 40, steps, former)(ends[:1], ends[1:]) < 60
    whole = Routes.build(Routes.Settings(), line, rows, 40, steps, former)
    assert whole.steps[whole.landmarks.argmin(), whole.landmarks.argmax()] == pytest.approx(250, rel=0.05)
