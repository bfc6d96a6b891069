import numpy as np
import pytest
import torch
from light import light
from scipy.optimize import lsq_linear

import plannable
from plannable import CEM, ICEM, MCTS, MPPI, GaussNewton, GradientDescent, PlannableError, Problem
from plannable.tasks.observation import Terminal, squared_distance

PLANNERS = [
    CEM(2000, 30, 100),
    ICEM(200, 30, 20),
    MPPI(200, 30, 40),
    GradientDescent(2, 200),
    GaussNewton(15),
    MCTS(600, 32),
]
each_planner = pytest.mark.parametrize("planner", PLANNERS, ids=lambda planner: type(planner).__name__)
A = torch.tensor([[1.0, 0.5], [-0.3, 0.9]])


def linear(start, actions):
    """z' = Az + a. The last latent holds the whole path, so that the optimum is unique."""
    z, path = start[0][:, None], []
    for action in actions.unbind(2):
        path.append(z := z @ A.T + action)
    return torch.cat(path, -1)[:, :, None]


def linear_problem(**options):
    generator = torch.Generator().manual_seed(1)
    start, goal = torch.randn(4, 2, generator=generator), torch.randn(4, 6, generator=generator)
    low, high = torch.tensor([-1.0, -0.5]), torch.tensor([0.7, 2.0])
    return Problem((start,), goal, linear, Terminal(squared_distance), low, high, **options)


@each_planner
def test_finds_the_bounded_least_squares_optimum(planner):
    problem = linear_problem()
    actions = planner.plan(problem, torch.Generator().manual_seed(0)).actions
    assert ((actions >= problem.low) & (actions <= problem.high)).all()
    matrix = linear((torch.zeros(1, 2),), torch.eye(6).view(1, 6, 3, 2))[0, :, 0].T.double()
    targets = problem.goal - linear(problem.start, torch.zeros(4, 1, 3, 2))[:, 0, 0]
    optima = [lsq_linear(matrix, target, (problem.low.repeat(3), problem.high.repeat(3))) for target in targets]
    assert any(optimum.active_mask.any() for optimum in optima)
    np.testing.assert_allclose(actions.flatten(1), [optimum.x for optimum in optima], atol=0.05)


@each_planner
def test_finds_the_discrete_optimum(planner):
    moves, wanted = torch.tensor([[1.0, 0.0], [0.0, 1.0], [-1.0, -1.0]]), torch.tensor([[2, 0, 1], [1, 1, 0]])
    choices, start = torch.eye(3)[wanted], (torch.zeros(2, 2),)
    goal = linear(start, (choices @ moves)[:, None])[:, 0, 0]
    cost = Terminal(squared_distance)
    problem = Problem(start, goal, lambda s, a: linear(s, a @ moves), cost, torch.zeros(3), torch.ones(3), 1, True)
    assert torch.equal(planner.plan(problem, torch.Generator().manual_seed(0)).actions, choices)


@pytest.mark.parametrize("planner", [CEM(20, 3, 4), GradientDescent(12, 3), GaussNewton(2)])
def test_chunking_bounds_the_rows_and_changes_nothing(planner):
    sizes = []

    def counting(start, actions):
        sizes.append(actions.shape[:2].numel())
        return linear(start, actions)

    whole = linear_problem()
    chunked = Problem(**{**vars(whole), "dynamics": counting, "rows": 7})
    plans = [planner.plan(problem, torch.Generator().manual_seed(0)).actions for problem in (whole, chunked)]
    torch.testing.assert_close(*plans)
    assert max(sizes) <= 7


@pytest.mark.parametrize("planner", [CEM(4, 1, 2), ICEM(4, 1, 2), MPPI(4, 1, 2), GaussNewton(1)])
def test_a_warm_start_is_never_made_worse(planner):
    problem = linear_problem()
    best = GaussNewton(15).plan(problem).actions
    warmed = planner.plan(problem, torch.Generator().manual_seed(0), best).actions
    assert (problem.score(warmed[:, None]) <= problem.score(best[:, None]) + 1e-5).all()


@pytest.mark.parametrize("planner", [CEM(), ICEM()])
def test_coloured_noise_keeps_unit_variance(planner):
    noise = planner.colour(torch.randn(20_000, 3, 5, 1, generator=torch.Generator().manual_seed(0))).flatten(1)
    np.testing.assert_allclose(noise.var(0), 1, atol=0.05)
    assert noise.T.corrcoef()[0, 1] > 0.6


def test_no_planner_looks_past_16_chunks():
    for kind in (CEM, GradientDescent, GaussNewton):
        with pytest.raises(PlannableError, match="past 16"):
            kind(horizon=17)


@pytest.mark.parametrize("name", ["icem", "mppi", "mcts", "gradient", "gauss_newton"])
def test_every_planner_drives_the_agent(room_model, name):
    assert plannable.evaluate(room_model, "tworoom", "hard", planner=name, goals=8).success.value >= 0.5


def test_discrete_actions_from_data_to_agent(tmp_path, rng):
    episodes = []
    for _ in range(40):
        actions = rng.integers(3, size=30)
        path = rng.uniform(-8, 8) + np.concatenate([[0], np.cumsum(actions - 1)])
        episodes.append(plannable.Episode({"position": path}, actions))
    data = plannable.write_dataset(episodes, tmp_path / "data", action_space=plannable.ActionSpace.discrete(3))
    config = light(200, "training.refine=0.7", batch=32, action_block=1, latent=4)
    agent, position = plannable.Agent(plannable.train(data, tmp_path / "model", config)), -3.0
    agent.reset([4.0])
    for _ in range(12):
        action = agent.act([position])
        assert action in (0, 1, 2)
        position += action - 1
    assert abs(position - 4) <= 1
