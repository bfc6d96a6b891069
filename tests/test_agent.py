import gymnasium as gym
import numpy as np
import pytest

import plannable
from plannable import Agent, PlannableError
from plannable.envs.tworoom import route_length
from plannable.evaluation.statistics import paired_difference, rate
from plannable.evaluation.suites import make_suite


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
        plannable.evaluate(room_model, "tworoom", "detour", cost=cost, goals=30) for cost in (None, "latent", "oracle")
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
    agent.reset(image)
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
