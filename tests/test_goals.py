"""Examples, values, sentences and rewards, on two joints that follow their targets."""

import json
import subprocess
import sys
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image

import plannable
from benchmarks.safety import CENTRE, follow
from benchmarks.serving import served
from plannable import Examples, PlannableError, Reward, Sentence, Values
from plannable.cli.command import parsed_goal
from plannable.heads.value import Value
from plannable.service.access import issue_token
from plannable.tasks.goals import as_goal
from plannable.tasks.wording import words_of

pytestmark = pytest.mark.xdist_group("servo")
STARTS = CENTRE + np.array([[-0.5, 0.4], [-0.4, -0.5], [-0.3, 0.0], [-0.6, -0.1]])
NAN = np.nan


@pytest.fixture(scope="module")
def agent(servo_model):
    return plannable.Agent.load(servo_model, device="cpu")


def driven(agent, goal, joints=STARTS, steps=90):
    """Give where the joints end, from their centre."""
    agent.reset(goal)
    for _ in range(steps):
        joints = follow(joints, agent.act(joints))
    return joints - CENTRE


@pytest.mark.parametrize("goal", [[1.4, NAN], {"q0": 1.4}, {"sensors": {"Q0": 1.4}}, {"sensors": [1.4, None]}], ids=str)
def test_values_have_several_spellings(agent, goal):
    vectors, others = as_goal(goal, agent.model.inputs).split(agent.model.inputs)
    np.testing.assert_array_equal(vectors["sensors"], [1.4, NAN])
    assert not others


def test_only_readings_make_a_goal_partial_and_their_order_does_not_matter(agent):
    inputs, whole = agent.model.inputs, {"sensors": CENTRE, "depth": np.full(3, NAN)}
    assert as_goal(whole, inputs).keys() == whole.keys()
    assert Values({"q0": 1.4, "sensors": [NAN, -1]}).split(inputs)[0]["sensors"].tolist() == [1.4, -1]
    assert words_of("Turn to -90, top-left") != words_of("turn to +90 top left") != words_of("turn to 90.5 top left")


def test_one_observation_serves_a_batch_but_a_robot_keeps_its_one_goal(agent, servo_model, tmp_path):
    agent.reset(CENTRE)
    assert agent.act(STARTS).shape == (4, 2)
    with plannable.Fleet(servo_model, tmp_path, device="cpu") as fleet:
        robot = plannable.RobotAgent(fleet)
        robot.reset({"q0": 1.4}, CENTRE)
        with pytest.raises(PlannableError, match="one goal"):
            robot.reset({"q0": [1.2, 1.3]})
        assert (robot.act(CENTRE[None]).tolist(), robot.status) == (CENTRE.tolist(), "fault")


def test_one_joint_is_reached_wherever_the_other_is(agent):
    wanted = np.array([0.4, 0.2, 0.5, 0.0])
    ends = driven(agent, {"q0": CENTRE[0] + wanted})
    assert np.abs(ends[:, 0] - wanted).max() < 0.06
    assert (agent.status == "reached").sum() >= 3


def test_what_varies_among_examples_does_not_matter(agent):
    shown = CENTRE + np.column_stack([np.full(6, 0.4), np.linspace(-0.7, 0.7, 6)])
    ends = driven(agent, Examples(list(shown)))
    assert np.abs(ends[:, 0] - 0.4).max() < 0.1
    driven(agent, Examples(shown), CENTRE + np.array([[0.4, 0.1], [0.0, 0.1]]), 1)
    assert agent.is_met.tolist() == [True, False]


def test_a_logged_sentence_needs_no_sentence_encoder(agent, monkeypatch):
    monkeypatch.setattr("plannable.tasks.wording.embedding", None)
    ends = driven(agent, ["Raise the shoulder, and raise the elbow!", "raise the shoulder and lower the elbow"] * 2)
    assert (ends * [[1, 1], [1, -1], [1, 1], [1, -1]] > 0.05).all()


def test_a_new_wording_is_understood_and_an_unknown_request_is_refused(agent):
    try:
        found = agent.policy.ground(Sentence("please raise your shoulder and then raise your elbow"))
    except PlannableError as error:
        if "did not load" not in str(error):
            raise
        pytest.skip("the Hugging Face hub is out of reach")
    np.testing.assert_array_equal(found, agent.policy.ground(Sentence("raise the shoulder and raise the elbow")))
    for text in ("make me a coffee", "go to the kitchen"):
        with pytest.raises(PlannableError, match=r"knows no task like.*the elbow"):
            agent.reset(text)


def test_the_logged_reward_and_a_new_one_lead_to_their_own_peaks(agent):
    assert np.abs(driven(agent, Reward()) - (0.4, 0.3)).max() < 0.2
    ends = driven(agent, Reward(lambda obs: -abs(obs["q0"] - 1.3) - abs(obs[1] + 1.9)))
    assert np.abs(ends - (0.3, -0.4)).max() < 0.2
    assert "reached" not in agent.status


def test_a_plans_return_is_the_discounted_sum_until_it_terminates(agent):
    value, path, chunks = Value.new(agent.model), torch.zeros(4, agent.model.config.latent), torch.zeros(3, 10)
    value.ending.fill_(7)
    value.outcomes = lambda features: (torch.tensor([1.0, 2.0, 100.0]), torch.tensor([0.0, 1.0, 0.0]))
    value.worth = lambda features: torch.tensor([5.0, 50.0, 500.0])
    gamma = 0.99**5
    ended = 1 + gamma * (2 + gamma * 7)
    assert value(path, chunks).item() == pytest.approx((1 + gamma * 5 + 2 * ended) / 3)


@pytest.mark.parametrize(
    ("goal", "cause"),
    [
        ([NAN, NAN], "asks for nothing"),
        ({"q0": 1.0, "q7": 1.0}, "names 'q7'.*q0"),
        ({"q0": 57.0}, "Check its units"),
        ([1.0, NAN, 2.0], "must have 2 values"),
        (Values({"q0": "high"}), "must be numbers"),
        (Values({"state": [1.0, NAN]}), "logged no state"),
        ({"q0": [1.0, 1.1], "sensors": [[NAN, -1.0]] * 3}, "different shapes"),
        (Examples([[1e30, 1.0]]), "In the goal.*units"),
        (Examples([]), "1 to 1,024 examples"),
        ("?!", "no words"),
        (Reward(lambda obs: 1), "asks for nothing"),
        (Reward(lambda obs: obs), "one number"),
        (Reward(lambda obs: NAN), "NaN"),
        (Reward(lambda state: state[0]), "logged no state"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_goal_is_refused_and_the_former_one_stays(agent, goal, cause):
    agent.reset({"q0": 1.4})
    with pytest.raises(PlannableError, match=cause):
        agent.reset(goal)
    assert agent.act(STARTS[0]).shape == (2,)


def test_every_kind_travels_to_a_server_from_a_client_with_no_torch(agent, servo_model, tmp_path):
    tokens = {name: issue_token(tmp_path / "tokens.json", name, name == "operator") for name in ("operator", "arm")}
    with served(servo_model, tmp_path / "fleet", "--device", "cpu", "--tokens", tmp_path / "tokens.json") as url:
        program = f"""
import json, sys, numpy as np, plannable as p
client, joints, firsts = p.Client({url!r}, {tokens["operator"]!r}), np.array({STARTS[2].tolist()}), []
goals = {{"q0": 1.5}}, p.Examples([[1.5, -1.9], [1.5, -1.1]]), "raise the shoulder and lower the elbow", p.Reward()
for goal in (*goals, p.Reward(lambda obs: -obs["q0"])):
    (agent := client.agent()).reset(goal)
    firsts.append(float([agent.act(joints) for _ in range(5)][-1][0] - joints[0]))
(robot := p.RobotAgent(client)).reset({{"q0": 1.5}})
firsts.append(float([robot.act(joints) for _ in range(10)][-1][0] - joints[0]))
assert "torch" not in sys.modules
print(json.dumps(firsts))
"""
        moves = json.loads(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
        assert np.sign(moves).tolist() == [1, 1, 1, 1, -1, 1]
        client = plannable.Client(url, tokens["arm"])
        task = Values({"q1": [-1.2, -1.7]})
        np.testing.assert_allclose(client.ground(task), agent.policy.ground(task), atol=1e-3)
        with pytest.raises(PlannableError, match="may not"):
            client.agent().reset(Reward(lambda obs: obs[0]))
        with pytest.raises(PlannableError, match="no reward of this model"):
            client.plan(client.encode(STARTS[0]), np.zeros(9000), task=Reward())


class Joints(gym.Env):
    """It pays for the first joint's height, and calls 0.3 a success."""

    action_space = observation_space = gym.spaces.Box(-3, 3, (2,))

    def reset(self, *, seed=None, options=None):
        self.joints = STARTS[seed % 4].astype("f4")
        return self.joints, {}

    def step(self, action):
        self.joints = follow(self.joints, action)
        height = float(self.joints[0] - CENTRE[0])
        return self.joints, height, False, False, {"is_success": height > 0.3}


def test_eval_reports_an_environments_own_return_and_success(servo_model, cli, monkeypatch):
    monkeypatch.setitem(gym.registry, "Joints-v0", gym.envs.registration.EnvSpec("Joints-v0", Joints, 0, False, 60))
    output = cli("eval", servo_model, "--env", "Joints-v0", "--task", "q0=1.5", "--goals", 3)
    assert (output["steps"], output["success"]["value"], output["terminated"]["value"]) == (60, 1, 0)
    assert output["return"]["value"] == pytest.approx(np.mean(output["returns"]))
    assert output["baselines"]["do_nothing"]["return"]["value"] == pytest.approx(-60 + 0.55, abs=0.2)
    assert plannable.evaluate(servo_model, Joints(), task={"q0": 0.5}, goals=1, steps=20).success.value == 0
    assert "either --suite" in cli(
        "eval", servo_model, "--env", "Joints-v0", "--task", "a", "--suite", "go5", fails=True
    )


def test_the_words_of_a_command_line_name_each_kind(tmp_path):
    assert parsed_goal(["go", "left"]) == "go left"
    assert parsed_goal(["a.PNG"]) == "a.PNG"
    assert parsed_goal(["a.png", "b.jpg"]).observations == ["a.png", "b.jpg"]
    assert parsed_goal([str(tmp_path)]).observations == str(tmp_path)
    assert parsed_goal(["q0=1", "state=2,nan"]).wanted == {"q0": "1", "state": ["2", "nan"]}
    assert (parsed_goal(["reward"]).function, parsed_goal(["reward", "numpy:sum"]).function) == (None, np.sum)


def test_pictures_come_from_paths_and_a_pictures_model_takes_the_state_by_name(room_model, room_data, tmp_path):
    agent, frames = plannable.Agent.load(room_model, device="cpu"), room_data[0].observations["pixels"]
    for index in range(2):
        Image.fromarray(frames[50 + index]).resize((32 << index,) * 2).save(tmp_path / f"{index}.png")
    actions = []
    for goal in (frames[50], tmp_path / "0.png", str(tmp_path / "0.png"), {"pixels": tmp_path / "0.png"}):
        agent.reset(goal)
        actions.append(agent.act(frames[0]))
    assert np.ptp(actions, axis=0).max() == 0
    assert agent.policy.ground(Examples(tmp_path)).ndim == 1
    refusals = [("lost.png", "cannot be read"), ("go left", "knows none"), (Reward(), "no rewards")]
    for goal, cause in (*refusals, ({"pixels": 0 * frames[0], "x": 100}, "blank")):
        with pytest.raises(PlannableError, match=cause):
            agent.reset(goal)
    result = plannable.evaluate(agent, "tworoom", task={"x": 180}, success=lambda x: abs(x["x"] - 180) < 8, goals=8)
    assert result.success.value >= 7 / 8 > result.baselines["random"].success.mean()
    seen = []
    task = Reward(lambda picture: seen.append(picture) or 0)
    task.labels(agent.policy.grounding.logbook(task.takes()), agent.model.inputs)
    assert any((seen[0] == episode.observations["pixels"]).all((1, 2, 3)).any() for episode in room_data)


def test_rewards_tasks_and_terminations_survive_the_store_and_an_export(tmp_path, rng):
    plain = [plannable.Episode({"x": rng.random((n, 2))}, rng.random((n - 1, 1))) for n in (5, 7, 6)]
    told = [replace(plain[0], rewards=rng.random(4), task="=öffne die Tür", terminated=True), plain[1]]
    told.append(replace(plain[2], rewards=np.arange(5), terminated=False))
    stored = plannable.write_dataset(told, tmp_path / "data")
    plannable.export_dataset(stored, tmp_path / "log.h5")
    for data in (stored, plannable.import_dataset(tmp_path / "log.h5", tmp_path / "again")):
        for found, wanted in zip(data, told, strict=True):
            assert (found.task, found.terminated, list(found.observations)) == (wanted.task, wanted.terminated, ["x"])
            assert found.rewards is wanted.rewards is None or np.allclose(found.rewards, wanted.rewards)
    with pytest.raises(PlannableError, match="'rewards' must be 4 numbers"):
        plannable.write_dataset([replace(plain[0], rewards=np.zeros(5))], tmp_path / "bad")


@pytest.mark.parametrize(
    ("column", "cells", "wanted"),
    [
        ("reward", "1 2 3 4", [1, 2, 3]),
        ("next.reward", "0 0 0 1", [0, 0, 1]),  # a success on the row whose action is dropped
        ("Rewards", "nan 2 3 4", [2, 3, 4]),  # each came with the frame after its action
        ("reward", "1 nan 3 4", None),
    ],
)
def test_a_tables_rewards_line_up_with_their_actions(tmp_path, cli, column, cells, wanted):
    rows = [f"{i * i},{i / 3},{cell},go home" for i, cell in enumerate(cells.split())]
    (tmp_path / "log.csv").write_text("\n".join([f"x,action,{column},Task", *rows]))
    output = cli("import", tmp_path / "log.csv", "--out", tmp_path / "data")
    (episode,) = plannable.open_dataset(tmp_path / "data")
    assert (wanted and episode.rewards.tolist(), episode.task) == (wanted, "go home")
    assert output["origin"]["unreadable"][column] == (wanted is None) == (episode.rewards is None)


def test_rewards_move_with_shifted_actions_and_a_gap_achieves_no_task(tmp_path, cli):
    steps = [0, 1, 2, 3, 4, 20, 21, 22, 23, 24]
    rows = [f"{t},{t},{t % 3 / 4},{100 if t == 24 else -t},{int(t == 24)},open it" for t in steps]
    (tmp_path / "log.csv").write_text("\n".join(["step,x,action,reward,terminated,task", *rows]))
    cli("import", tmp_path / "log.csv", "--out", tmp_path / "data", "--shift-actions", 1, "--episode-column", "none")
    found = [(x.rewards.tolist(), x.task, x.terminated) for x in plannable.open_dataset(tmp_path / "data")]
    assert found == [([-1, -2, -3], None, False), ([-21, -22, 77], "open it", True)]


def test_collect_keeps_rewards_and_says_which_episodes_terminated(tmp_path):
    data = plannable.collect("CartPole-v1", tmp_path / "data", 6, steps=11, observe="vector")
    assert {len(x.actions) < 11 for x in data} == {True, False}
    assert all(x.rewards.tolist() == [1] * len(x.actions) and (x.terminated or len(x.actions) == 11) for x in data)
