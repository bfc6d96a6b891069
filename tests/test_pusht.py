import gymnasium as gym
import numpy as np
import pytest
import torch

import plannable
from plannable import Episode, PlannableError
from plannable.data.images import resize
from plannable.data.importing import logged_motion
from plannable.demo.running import DEMOS, goal_episodes
from plannable.envs.collection import play
from plannable.envs.pusht.drawing import AGENT, BLOCK, TARGET, draw
from plannable.envs.pusht.env import Demonstrations, PushT
from plannable.envs.pusht.physics import DT, World
from plannable.evaluation.suites import make_suite


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return plannable.collect("pusht", tmp_path_factory.mktemp("pusht") / "data", 300, image_size=16)


def test_replays_the_human_demonstrations(shared):
    env, errors = gym.make("plannable/PushT-v0", image_size=8), []
    for episode in logged_motion(shared / "pusht_human.zarr")[:30]:
        state = env.reset(options={"state": episode.state[0]})[1]["state"]
        for target in episode.actions[:50]:
            state = env.step((target - state[:2]) / 100)[4]["state"]
        errors.append(np.linalg.norm(state[2:4] - episode.state[min(50, len(episode.actions)), 2:4]))
    assert np.quantile(errors, 0.9) < 0.01


def test_skipping_idle_worlds_equals_stepping_every_one(scripted):
    for episode in list(scripted)[:4]:
        world = World(episode.state[0, 2:5].tolist())
        world.agent.position = episode.state[0, :2].tolist()
        for action in episode.actions[:50].tolist():
            target = world.agent.position + (100 * action[0], 100 * action[1])  # noqa: RUF005
            for _ in range(10):
                world.agent.velocity += (100 * (target - world.agent.position) - 20 * world.agent.velocity) * DT
                world.space.step(DT)
        np.testing.assert_allclose([*world.agent.position, *world.block.position], episode.state[50, :4], atol=0.01)
    assert np.mean([np.ptp(episode.state[:, 2]) > 30 for episode in scripted]) > 0.5


def test_workers_change_nothing(scripted):
    np.testing.assert_array_equal(play(PushT(), None, 100, 0, (256, 44))[0][-1], scripted[299].state)


def test_frames(rng):
    frame = draw(np.float32([[400, 100, 100, 300, 0, 0, 0]]), 128)[0]
    assert [tuple(frame[y // 4, x // 4]) for x, y in ((400, 100), (100, 400), (256, 280))] == [AGENT, BLOCK, TARGET]
    assert tuple(frame[400 // 4, 140 // 4]) == (255, 255, 255)
    states = PushT().sample_states(20, rng)
    assert np.abs(resize(torch.tensor(draw(states, 224)), 64, 64).numpy() - draw(states, 64).astype(int)).mean() < 0.5


def test_success_wraps_the_angle():
    goals = np.float32([[100, 100, 200, 200, 0.1]] * 3)
    states = goals + np.float32([[9, 9, 9, 9, 6], [11, 11, 11, 11, 0], [0, 0, 0, 0, 0.4]])
    assert PushT().reached(states, goals).tolist() == [True, False, False]


def test_goals_come_from_logged_states(scripted):
    suite = make_suite("pusht", "go50", logged=list(scripted)[:30])
    assert (len(suite), set(suite.budgets)) == (200, {100})
    assert not suite.starts[:, 5:].any()
    assert (np.linalg.norm(suite.starts[:, 2:4] - suite.goals[:, 2:4], axis=1) > 30).all()
    paths = np.stack([episode.state[:, :5] for episode in scripted])
    episode, step = np.argwhere((paths == suite.starts[0, :5]).all(-1))[0]
    np.testing.assert_array_equal(paths[episode, step + 50], suite.goals[0, :5])
    with pytest.raises(PlannableError, match="hold 0 goals"):
        make_suite("pusht", "go500", logged=list(scripted))


def test_absolute_and_relative_demonstrations_agree(scripted):
    relative = list(scripted)[:3]
    absolute = [Episode(e.observations, e.state[:-1, :2] + 100 * e.actions, e.state) for e in relative]
    np.testing.assert_allclose(Demonstrations.of(absolute).targets, Demonstrations.of(relative).targets)


@pytest.mark.usefixtures("token_audit")
def test_the_demo_holds_out_the_episodes_of_its_goals(scripted, tmp_path, cli):
    replayed = DEMOS["pusht"][0](torch.device("cpu"), 1, scripted.path).simulator.demonstrations
    assert len(np.unique(replayed.last)) == 217 < goal_episodes(scripted.path).start == 245
    output = cli("demo", "pusht", "--demos", scripted.path, "--scale", 0.004, "--out", tmp_path)
    assert [result["suite"]["name"] for result in output["results"]] == ["go25", "go50", "go75"]
    assert "demonstrations 245 to 299" in (tmp_path / "report.html").read_text()
