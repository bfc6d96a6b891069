import math

import numpy as np
import pytest
import torch

import plannable
from plannable.data.corpus import Corpus
from plannable.envs.maze import Maze, route_steps
from plannable.evaluation.suites import make_suite
from plannable.model.routes import Routes
from plannable.runtime.progress import silent
from plannable.training.selection import choose_planning
from plannable.training.table import LatentTable


def test_subgoals_follow_a_one_way_ring():
    torch.manual_seed(0)
    angles = torch.arange(2000) * 2 * torch.pi / 200
    ring = torch.stack([angles.cos(), angles.sin()], 1)

    def arc(first, second):
        return (first * second).sum(1).clamp(-1, 1).acos() * 200 / (2 * torch.pi)

    routes = Routes.build(ring, torch.arange(1995), 5, arc)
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


def test_fit_chooses_a_planner_from_trials(room_model):
    chosen = plannable.load(room_model).record["planning"]
    assert chosen["imagined_success"][f"{chosen['planner']} with {chosen['cost']}"] >= 0.9


def test_the_prior_proposes_useful_plans(room_model):
    alone = plannable.evaluate(room_model, "tworoom", "go10", planner="prior", goals=40)
    assert alone.to_json()["baselines"]["random"]["paired_gain"]["low"] > 0.2
    assert plannable.evaluate(room_model, "tworoom", "hard", planner="guided", goals=12).success.value >= 0.75


def test_with_little_data_the_default_keeps_to_the_prior(room_model, room_data):
    model, corpus = plannable.load(room_model, "cpu"), Corpus.open(room_data)
    held = LatentTable.encode(model, corpus.select(range(20)))
    for episodes, planner in ((6, "guided"), (50, "guided_hierarchical"), (250, "hierarchical")):
        train = LatentTable.encode(model, corpus.select(range(20, 20 + episodes)))
        assert choose_planning(model, train, held, math.inf, silent)["planner"] == planner
    assert plannable.evaluate(model, "tworoom", "detour", planner="guided_hierarchical", goals=20).success.value >= 0.9


def test_former_routes_join_only_what_new_data_leaves_apart():
    torch.manual_seed(0)
    line, rows = torch.linspace(0, 100, 2000)[:, None], torch.arange(1960)

    def steps(source, target):
        return 2.5 * (source - target).abs()[:, 0]

    former, ends = Routes.build(line, rows, 40, steps), line[[0, -1]]
    broken = rows[(rows < 900) | (rows > 1000)]
    assert Routes.build(line, broken, 40, steps)(ends[:1], ends[1:]) == 100  # no route, so the goal itself
    assert 0 < Routes.build(line, broken, 40, steps, former)(ends[:1], ends[1:]) < 60
    whole = Routes.build(line, rows, 40, steps, former)
    assert whole.steps[whole.landmarks.argmin(), whole.landmarks.argmax()] == pytest.approx(250, rel=0.05)
