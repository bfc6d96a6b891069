import gymnasium as gym
import numpy as np
import pytest
import torch
from light import light

import plannable
from plannable.data.corpus import Corpus
from plannable.envs.maze import Maze, route_steps
from plannable.evaluation.suites import make_suite
from plannable.heads.distances import Reach
from plannable.heads.memory import assign
from plannable.heads.routes import Routes
from plannable.model.dynamics import State
from plannable.model.table import LatentTable


def still(latents):
    return State(latents[:, None], latents[:, :0, None])


def routes_over(before, after, steps, **more):
    order = torch.randperm(len(before), generator=torch.manual_seed(0))
    more = {name: x[order] if torch.is_tensor(x) else x for name, x in more.items()}
    return Routes.build(Routes.Settings(), before[order], after[order], before.shape[1], 5, steps, **more)


def test_subgoals_follow_a_one_way_ring():
    angles = torch.arange(2000) * 2 * torch.pi / 200
    ring = torch.stack([angles.cos(), angles.sin()], 1)

    def arc(first, second):
        return (first * second).sum(1).clamp(-1, 1).acos() * 200 / (2 * torch.pi)

    routes, behind, near = routes_over(ring[:-5], ring[5:], arc), ring[[180]], ring[[8]]
    subgoal = routes.ahead(still(ring[:1]), behind)[0]
    assert 10 <= arc(subgoal, ring[:1]) <= 22
    assert subgoal[0, 1] > 0  # the long way round, which is the only one that was logged
    assert torch.equal(routes.ahead(still(ring[:1]), near)[0], near)


def walled_moves(count, dimensions):
    """Moves in a cube, whose halves along the first axis are joined only where the second is above 0.7."""
    torch.manual_seed(0)
    before = 2 * torch.rand(count, dimensions) - 1
    after = (before + 0.4 * torch.nn.functional.normalize(torch.randn_like(before), dim=1)).clamp(-1, 1)

    def is_free(x):
        return (x[:, 0].abs() > 0.25) | (x[:, 1] > 0.7)

    kept = is_free(before) & is_free(after)
    return before[kept], after[kept]


def straight(source, target):
    return 12.5 * (source - target).norm(dim=1)


def crossing_heights(routes, dimensions):
    """Follow the routes between 20 pairs of points across the wall, and give the height at which each passes it."""
    ends = 2 * torch.rand(2, 20, dimensions) - 1
    ends[..., 0], ends[..., 1], heights = torch.tensor([[-0.7], [0.7]]), -0.8, []
    for here, there in zip(*(assign(x, routes.landmarks).tolist() for x in ends), strict=True):
        following = routes.towards(there)[1]
        while routes.landmarks[following[here], 0] < 0:
            here = following[here]
        heights.append(routes.landmarks[[here, following[here]], 1].mean())
    return torch.stack(heights)


@pytest.mark.parametrize("dimensions", [2, 6])
def test_routes_find_the_door_in_many_dimensions(dimensions):
    routes = routes_over(*walled_moves(120_000, dimensions), straight)
    assert (len(routes.landmarks) > 5000) == (dimensions == 6)
    assert crossing_heights(routes, dimensions).min() > 0.4


def test_routes_avoid_transitions_that_the_model_cannot_explain():
    before, after = walled_moves(20_000, 2)
    before[:3], after[:3] = torch.tensor([-0.3, -0.8]), torch.tensor([0.3, -0.8])
    charges = 100.0 * (torch.arange(len(before)) < 3)
    assert crossing_heights(routes_over(before, after, straight), 2).max() < 0
    assert crossing_heights(routes_over(before, after, straight, charges=charges), 2).min() > 0.4


def test_coarse_routes_are_taken_only_where_they_contradict_the_estimate():
    routes, goal = routes_over(*walled_moves(20_000, 2), straight), torch.tensor([[0.7, -0.8]])
    state = still(torch.tensor([[-0.7, -0.8]]))
    routes.coarseness.fill_(14)
    assert torch.equal(routes.ahead(state, goal, torch.tensor([45.0]))[0], goal)
    assert routes.ahead(state, goal, torch.tensor([10.0]))[0][0, 0] < 0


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


def test_the_default_planner_really_reaches_goals(room_model):
    assert plannable.evaluate(room_model, "tworoom", "detour", goals=30, seed=3).success.value >= 0.9


def test_the_prior_proposes_useful_plans(room_model):
    alone = plannable.evaluate(room_model, "tworoom", "go10", planner="prior", goals=40)
    assert alone.to_json()["baselines"]["random"]["paired_gain"]["low"] > 0.2
    assert plannable.evaluate(room_model, "tworoom", "hard", planner="guided", goals=12).success.value >= 0.75


def test_with_little_data_the_default_beats_a_free_search(room_data, tmp_path):
    data = plannable.write_dataset([room_data[index] for index in range(40)], tmp_path / "data")
    model = plannable.train(data, tmp_path / "model", light(200), device="cpu")
    default, free = (plannable.evaluate(model, "tworoom", "detour", planner=x, goals=30).success for x in (None, "cem"))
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
        light(350, "fitting.per_training_step=2", "training.refine=0.7", batch=64),
        device="cpu",
    )
    assert seeing.config.predictor.history == 2
    assert seeing.heads[Reach].sees_motion
    assert plannable.evaluate(seeing, Puck(), "go25", goals=20).success.value >= 0.9
    # Refusal is calibrated on starts that have their history, so its limit is tight around those.
    table = LatentTable.encode(seeing, Corpus.open(data).seen_in(seeing.record)[1])
    rows = table.windows(7, 4096)
    state, chunks = table.state(rows[:, :2]), table.chunks(rows[:, 1:-1])
    ratios = seeing.signal_ratios(state, chunks, seeing.predict(state, chunks)).amax(1).quantile(0.995, 0)
    assert ratios[1].item() == pytest.approx(1 / 1.5 / (1 + 3 / 10), rel=0.05)


def test_former_routes_join_only_what_new_data_leaves_apart():
    line, rows = torch.linspace(0, 100, 2000)[:, None], torch.arange(1960)

    def routes_along(rows, former=None):
        return routes_over(line[rows], line[rows + 40], lambda a, b: 2.5 * (a - b).abs()[:, 0], former=former)

    former, start, end = routes_along(rows), still(line[:1]), line[-1:]
    broken = rows[(rows < 900) | (rows > 1000)]
    assert routes_along(broken).ahead(start, end)[0] == 100  # no route, so the goal itself
    assert 0 < routes_along(broken, former).ahead(start, end)[0] < 60
    whole = routes_along(rows, former)
    steps = whole.towards(int(whole.landmarks.argmax()))[0]
    assert steps[whole.landmarks.argmin()] == pytest.approx(250, rel=0.05)
