import gymnasium as gym
import numpy as np
import pytest
import torch

import plannable
from plannable import Agent, PlannableError
from plannable.envs.tworoom import TwoRoom, route_length
from plannable.evaluation.runner import paired_difference, rate
from plannable.evaluation.suites import make_suite
from plannable.heads.uncertainty import Uncertainty
from plannable.model.metrics import LinearProbe
from plannable.planning.penalties import CVaR


def test_the_agent_crosses_the_wall_from_full_size_images(room_model):
    env, agent = gym.make("plannable/TwoRoom-v0"), Agent.load(room_model)
    agent.reset(env.reset(options={"state": (170, 130)})[0])
    observation, _ = env.reset(options={"state": (60, 130), "goal": (170, 130)})
    for _ in range(100):
        action = agent.act(observation)
        assert env.action_space.contains(action)
        observation, _, reached, _, _ = env.step(action)
        if reached:
            break
    assert reached


def test_reach_beats_latent_and_the_baselines(room_model):
    reach, latent, oracle = (
        plannable.evaluate(room_model, "tworoom", "detour", cost=cost, planner="cem", goals=30)
        for cost in ("reach", "latent", "oracle")
    )
    assert oracle.success.value == 1
    assert reach.success.value >= 0.85
    assert reach.success.low > latent.success.value
    assert reach.to_json()["baselines"]["random"]["paired_gain"]["low"] > 0.5
    assert not reach.baselines["do_nothing"].success.any()


def test_misuse_is_named(room_model):
    agent, image = Agent.load(room_model), np.zeros((32, 32, 3), np.uint8)
    with pytest.raises(PlannableError, match="no goal"):
        agent.act(image)
    agent.reset(image[None])
    with pytest.raises(PlannableError, match="batch shape"):
        agent.act(np.stack([image, image]))
    with pytest.raises(PlannableError, match="no cost 'best'"):
        Agent.load(room_model, cost="best")


def test_suites_follow_their_definitions():
    detour, hard = make_suite("tworoom", "detour"), make_suite("plannable/TwoRoom-v0", "hard")
    assert (len(detour), len(hard), hard.budgets.max()) == (100, 100, 100)
    for starts, goals in ((detour.starts, detour.goals), (hard.starts[:50], hard.goals[:50])):
        route = route_length(starts, goals)
        assert ((starts[:, 0] < 112) != (goals[:, 0] < 112)).all()
        assert ((route < 280) & (route >= np.linalg.norm(starts - goals, axis=1) + 50)).all()
    assert ((hard.starts[50:, 0] < 112) == (hard.goals[50:, 0] < 112)).all()
    assert (np.linalg.norm(hard.starts[50:] - hard.goals[50:], axis=1) >= 120).all()
    np.testing.assert_array_equal(make_suite("tworoom", "hard").goals, hard.goals)
    assert not np.array_equal(make_suite("tworoom", "hard", seed=1).goals, hard.goals)


def test_known_intervals():
    half, perfect = rate(np.arange(100) < 50), rate(np.ones(100, bool))
    assert (half.low, half.high, perfect.low, perfect.high) == pytest.approx((0.4038, 0.5962, 0.9630, 1), abs=1e-4)
    outcomes = np.arange(100)
    tight, loose = paired_difference(outcomes < 55, outcomes < 45), paired_difference(outcomes < 55, outcomes >= 55)
    assert tight.value == pytest.approx(0.1) == loose.value
    assert loose.low < 0 < tight.low


def drive(agent, start, goal, steps=60):
    room, states, statuses = TwoRoom(), [np.float32([start])], set()
    agent.reset(room.observe(np.float32([goal]), 32, None)[0])
    for _ in range(steps):
        states.append(room.step(states[-1], agent.act(room.observe(states[-1], 32, None)[0])[None], None))
        statuses.add(agent.status)
    return np.concatenate(states), statuses


def test_the_agent_says_when_it_trusts_no_plan(room_model):
    agent, image = Agent.load(room_model), TwoRoom().observe(np.float32([[60, 100]]), 32, None)[0]
    assert agent.status == "idle"
    assert drive(agent, (60, 150), (60, 60), 5)[1] == {"ok"}
    for goal, seen in ((image, image[..., ::-1]), (image[..., ::-1], image)):
        agent.reset(goal)
        assert np.abs(agent.act(seen)).max() <= 1
        assert agent.status == "uncertain"


def test_the_agent_keeps_to_actions_that_the_model_vouches_for(room_model):
    model = plannable.load(room_model)
    model.heads[Uncertainty].tried_range.mul_(0.6)  # as if only gentle actions had been logged
    images = TwoRoom().observe(np.float32([[60, 190]] * 20 + [[60, 40]] * 20), 32, None)
    state, goals, refused = model.encode(images[:20]), model.encode(images[20:]).latent, {}
    for cautious in (False, True):
        plans = Agent(model, planner="cem", cautious=cautious).policy.search(state, goals)[0]
        refused[cautious] = model.rollout(state, model.codec.to_raw(plans)).epistemic.mean()
    assert refused[True] < refused[False] / 2


def test_a_constraint_holds_the_agent_back(room_model, rng):
    model, states = plannable.load(room_model), TwoRoom().sample_states(500, rng)
    probe = LinearProbe(model.encode(TwoRoom().observe(states, 32, rng)).latent, torch.tensor(states))
    path, statuses = drive(Agent(model, constraint=lambda z: probe(z)[..., 1] < 120), (60, 190), (60, 50))
    assert 105 < path[:, 1].min() < 140
    assert "ok" in statuses
    assert drive(Agent(model, constraint=lambda z: z[..., 0] < np.inf), (60, 190), (60, 50), 5)[1] == {"constraint"}


def test_cvar_prefers_the_safe_bet_and_drives_the_agent(room_model):
    futures = torch.tensor([[0.0, 0, 0, 6], [2, 2, 2, 2]]).view(1, 2, 4, 1, 1)
    costs = [CVaR(lambda z, goal: z[..., 0, 0], share)(futures, None)[0].tolist() for share in (1, 0.5)]
    assert costs == [[1.5, 2], [3, 2]]
    assert np.linalg.norm(drive(Agent.load(room_model, risk=0.25), (60, 190), (60, 90), 35)[0][-1] - (60, 90)) < 16


def test_exploring_covers_more_than_random_actions(room_model, tmp_path, cli, rng):
    cli("collect", "tworoom", "--episodes", 6, "--explore", room_model, "--out", tmp_path / "explored")
    plannable.collect("tworoom", tmp_path / "random", 6, policy=lambda frame: rng.uniform(-1, 1, 2))
    explored, random = (
        sum(len(np.unique(episode.state // 16, axis=0)) for episode in plannable.open_dataset(tmp_path / name))
        for name in ("explored", "random")
    )
    assert explored > 1.3 * random
