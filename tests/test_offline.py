"""Absolute targets as changes, doubt by modality, and the comparison of an agent with its log."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from light import light

import plannable
from benchmarks.safety import CENTRE, follow, servo_episodes
from plannable import ActionSpace, Agent
from plannable.evaluation.offline import frechet, reversals
from plannable.evaluation.verdict import AGENT, HOLD, LINE, LOG, WRONG
from plannable.model.encoders.appearance import Appearance, thumbnail
from plannable.model.latent_model import ActionCodec

servo = pytest.mark.xdist_group("servo")


@given(st.integers(0, 1000), st.integers(1, 6), st.integers(1, 6))
def test_frechet_is_its_recursive_definition(seed, first, second):
    ours, theirs = (
        np.random.default_rng([seed, size, i]).normal(size=(size, 2)) for i, size in enumerate((first, second))
    )

    @functools.cache
    def leash(i, j):
        earlier = [leash(a, b) for a, b in ((i - 1, j), (i, j - 1), (i - 1, j - 1)) if min(a, b) >= 0]
        return max(np.linalg.norm(ours[i] - theirs[j]), min(earlier, default=0))

    assert frechet(ours[None], theirs[None])[0] == pytest.approx(leash(first - 1, second - 1))


def test_pace_does_not_count_and_a_zigzag_does():
    slow, fast = np.array([[0, 0, 0, 1, 2], [0, 1, 2, 2, 2]], float)[:, None, :, None]
    assert frechet(slow, fast) == 0
    assert reversals(slow) == 0
    assert reversals(np.array([0, 1, 0, 1, 2.0])[None, :, None]) == pytest.approx(2 / 3)


@given(st.integers(0, 1000))
def test_only_targets_become_changes_and_come_back(seed):
    codec = ActionCodec(ActionSpace((-9.0, -9.0), (9.0, 9.0)), [0, 0], [1, 1], 3, step=[0.5, 0])
    steps = torch.randn(4, 7, 2, generator=torch.Generator().manual_seed(seed))
    changes = codec.to_changes(chunks := codec.to_chunks(steps[:, 1:]), steps[:, 0])
    assert torch.allclose(changes.view(4, 6, 2)[..., 0], 2 * steps.diff(dim=1)[..., 0])
    assert torch.equal(changes.view(4, 6, 2)[..., 1], steps[:, 1:, 1])
    assert torch.allclose(codec.from_changes(changes, steps[:, 0]), chunks, atol=1e-5)


def test_an_idle_joint_that_rests_elsewhere_is_no_new_world(tmp_path, rng):
    episodes = servo_episodes(30, 40, rng)
    for index, x in enumerate(episodes):
        idle = 0.5 + rng.normal(0, 0.02) + rng.normal(0, 3e-4, (41, 1)).cumsum(0)
        seen = np.hstack([x.observations["sensors"], idle])
        episodes[index] = plannable.Episode({"sensors": seen}, np.hstack([x.actions, idle[1:]]))
    data = plannable.write_dataset(episodes, tmp_path / "data", action_kind="absolute", target_of="sensors")
    model = plannable.train(data, tmp_path / "model", light(20, batch=16), device="cpu")
    here, idle, active = model.encode(np.array([*CENTRE, 0.5]) + 0.08 * np.eye(4, 3, -1)[[0, 3, 1]]).latent
    assert (idle - here).norm() < (active - here).norm()


def test_a_turned_or_recoloured_scene_is_strange_and_a_moved_object_is_not():
    generator = torch.Generator().manual_seed(0)
    scene = torch.randn(1, 4, 4, 3, generator=generator).repeat_interleave(8, 1).repeat_interleave(8, 2)
    pictures = scene + 0.1 * torch.randn(300, 32, 32, 3, generator=generator)
    (appearance := Appearance()).calibrate(thumbnail(pictures[:200]), thumbnail(pictures[200:]), 0.08, 1.6)
    moved = pictures[:1].clone()
    moved[:, 3:5, 9:11] += 3
    scores = appearance(thumbnail(torch.cat([moved, pictures[:1].flip(1, 2), pictures[:1].flip(3)])))
    assert scores[0] < 1 < scores[1:].min()


def test_an_upside_down_camera_is_flagged_in_the_observation_and_in_the_goal(room_model, room_data):
    agent, frames = Agent.load(room_model, device="cpu"), room_data[0].observations["pixels"]
    statuses = []
    for seen, goal in ((frames[0], frames[30]), (frames[0][::-1], frames[30]), (frames[0], frames[30][::-1])):
        agent.reset(goal)
        agent.act(seen)
        statuses.append((agent.status, agent.doubt["pixels"] > 1))
    assert statuses == [("ok", False), ("uncertain", True), ("uncertain", False)]


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    episodes = servo_episodes(6, 100, np.random.default_rng(5))
    return plannable.write_dataset(episodes, tmp_path_factory.mktemp("fresh") / "data", rate=30)


@servo
def test_the_agent_follows_a_fresh_log_better_than_holding_still(servo_model, fresh, cli):
    result = cli("eval", servo_model, "--data", fresh.path, "--goals", 24, "--ahead", 15)
    rows = result["rows"]
    assert (result["verdict"], result["starts"], result["ahead"]) == ("better", 24, 15)
    assert (rows[LOG]["error"], rows[LOG]["fidelity"], rows[HOLD]["relative_error"]) == pytest.approx((0, 1, 1))
    assert rows[AGENT]["relative_error"] < 0.6
    assert min(rows[AGENT]["fidelity"], rows[LINE]["fidelity"]) > rows[WRONG]["fidelity"] + 0.2 > 0
    assert rows[AGENT]["reversals"] < 2 * rows[LOG]["reversals"]
    assert rows[AGENT]["largest_jump"] <= 1 + 1e-6
    assert result["at_goal"] == {"drift": pytest.approx(0, abs=1e-6), "statuses": {"reached": 1.0}}


@servo
def test_an_agent_that_flees_its_goal_is_worse_than_holding_still(servo_model, fresh):
    def fleeing(latents, goal):
        return -(latents[:, :, -1] - goal[:, None]).square().sum(-1)

    result = plannable.evaluate_offline(
        servo_model, fresh, cost=fleeing, planner="cem", goals=12, ahead=15, controls=False
    )
    assert result.summary["verdict"] == "worse"


@servo
def test_only_unseen_episodes_judge(servo_model, cli):
    data, model = plannable.open_dataset(servo_model.with_name("data")), plannable.load(servo_model)
    judged = model.record["offline"]["episodes"]
    assert judged
    assert not {data.keys[index] for index in judged} & set(model.record["train_keys"])
    seen = next(index for index, key in enumerate(data.keys) if key in model.record["train_keys"])
    assert "every one" in cli("eval", servo_model, "--data", data.path, "--episodes", seen, seen + 1, fails=True)
    assert "--data" in cli("eval", servo_model, fails=True)
    assert "long enough" in cli("eval", servo_model, "--data", data.path, "--ahead", 500, fails=True)


@servo
def test_a_model_that_lost_to_holding_still_is_never_ok(servo_model):
    statuses = []
    for verdict in ("better", "worse"):
        (model := plannable.load(servo_model)).record["offline"]["verdict"] = verdict
        (agent := Agent(model)).reset(CENTRE + 0.5)
        agent.act(CENTRE)
        statuses.append(agent.status)
    assert statuses == ["ok", "uncertain"]


@servo
def test_a_servo_settles_at_its_goal_and_sets_off_again_when_it_is_moved(servo_model):
    agent, joints, goal, sent = Agent.load(servo_model), CENTRE - 0.2, CENTRE + 0.3, []
    agent.reset(goal)
    for _ in range(120):
        sent.append(agent.act(joints))
        joints = follow(joints, sent[-1])
    assert (agent.status, agent.holding) == ("reached", True)
    assert np.abs(joints - goal).max() < 0.05
    assert not np.diff(sent[-20:], axis=0).any()
    for _ in range(5):
        agent.act(joints - 0.4, last_action=joints - 0.4)
    assert agent.status not in ("reached", "stuck")


@servo
def test_an_arm_that_gets_nowhere_is_stuck(servo_model, rng):
    agent = Agent.load(servo_model)
    agent.reset(CENTRE + 0.5)
    statuses = []
    for _ in range(60):
        agent.act(CENTRE + rng.normal(0, 1e-3, 2), last_action=CENTRE)
        statuses.append(agent.status)
    assert (statuses[0], statuses[-1]) == ("ok", "stuck")


@servo
def test_the_report_of_a_robot_leads_with_its_verdict(servo_model, token_audit, monkeypatch, tmp_path, viewed):
    monkeypatch.setattr("plannable.audit.offline.STARTS", 24)
    audit = plannable.run_audit(servo_model, servo_model.with_name("data"))
    plannable.write_audit(audit, tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert text.index("The agent beats holding still.") < text.index("Planned and logged") < text.index("Verdicts")
    assert all(name in text for name in (str(servo_model), "Held-out episodes", "Each joint"))
    assert (audit["straightness"].verdict, audit["straightness"].badge) == ("pass", "noted")
    viewed((tmp_path / "report.html").as_uri())
