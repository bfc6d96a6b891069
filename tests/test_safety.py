"""No agent moves a robot further in a step than its data did, and each holds when it should."""

from concurrent.futures import Future
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plannable
from benchmarks.safety import CENTRE, follow
from plannable import ActionSpace, Agent, Fleet, PlannableError, RobotAgent, Schema
from plannable.data.observations import Inputs
from plannable.data.schema import ActionDimension, Field
from plannable.envs.tworoom import TwoRoom
from plannable.heads.uncertainty import Uncertainty
from plannable.model.metrics import LinearProbe
from plannable.planning.problem import within_reach
from plannable.policy import robot as robots
from plannable.policy.interface import Decision, Profile
from plannable.policy.safety import CommandLimits
from plannable.world.checkpoint import _remembered_schema

ROOM = TwoRoom()
servo = pytest.mark.xdist_group("servo")


@pytest.fixture
def clock(monkeypatch):
    """Time passes only while a robot agent sleeps, and its plans are ready at once."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic, clock.sleep = lambda: clock.now, lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(robots, "time", clock)
    monkeypatch.setattr(robots, "ThreadPoolExecutor", lambda workers: SimpleNamespace(submit=finished))
    return clock


def finished(work, future=None):
    future = future or Future()
    try:
        future.set_result(work())
    except PlannableError as error:
        future.set_exception(error)
    return future


@pytest.fixture(params=["Agent", "ServedAgent", "RobotAgent"])
def make_agent(request, tmp_path, clock):
    fleets = []

    def make(model, **options):
        fleets.append(fleet := Fleet(model, tmp_path / str(len(fleets)), device="cpu", **options))
        if request.param == "Agent":
            return Agent(fleet.model, ledger=fleet, **options), fleet
        rate = {} if request.param == "ServedAgent" or fleet.model.schema.rate else {"rate": 30}
        return getattr(plannable, request.param)(fleet, **rate), fleet

    yield make
    for fleet in fleets:
        fleet.close()


def frame(x, y, size=32):
    return ROOM.observe(np.float32([[x, y]]), size, None)[0]


def drive(agent, start, goal, steps):
    states, statuses = [np.float32([start])], []
    agent.reset(frame(*goal))
    for _ in range(steps):
        states.append(ROOM.step(states[-1], agent.act(frame(*states[-1][0]))[None], None))
        statuses.append(agent.status)
    return np.concatenate(states), statuses


@servo
def test_a_servo_reaches_its_goals_with_no_jump(servo_model, make_agent, clock):
    agent, reached = make_agent(servo_model)[0], 0
    for joints, goal in CENTRE + np.random.default_rng(1).uniform(-0.7, 0.7, (6, 2, 2)):
        clock.now += 2
        agent.reset({"q0": goal[0], "q1": goal[1]})
        sent = [joints]
        while len(sent) < 100 and np.abs(joints - goal).max() > 0.08:
            sent.append(agent.act(joints))
            joints = follow(joints, sent[-1])
        reached += len(sent) < 100
        assert 0.02 < np.abs(np.diff(sent, axis=0)).max() <= 0.03 + 1e-6
    assert reached >= 5


@servo
def test_the_first_command_counts_from_last_action(servo_model, make_agent):
    agent = make_agent(servo_model)[0]
    agent.reset(CENTRE + 0.5)
    assert np.abs(agent.act(CENTRE, last_action=CENTRE - 0.2) - (CENTRE - 0.2)).max() <= 0.03 + 1e-6


@servo
@pytest.mark.parametrize("spoil", [np.degrees, lambda joints: joints * np.nan, lambda joints: CENTRE])
def test_a_faulty_or_frozen_sensor_holds_the_last_target_until_it_recovers(servo_model, make_agent, spoil):
    (agent, fleet), joints, sent = make_agent(servo_model), CENTRE - 0.5, []
    agent.reset(CENTRE + 0.7)
    for step in range(80):
        sent.append(agent.act(spoil(joints) if 12 <= step < 60 else joints))
        joints = follow(joints, sent[-1])
        assert (agent.status == "fault" and agent.holding) or not 25 <= step < 60
    assert not np.diff(sent[25:60], axis=0).any()
    assert np.abs(np.diff(sent, axis=0)).max() <= 0.03 + 1e-6 < np.abs(sent[-1] - sent[60]).max()
    assert "'sensors'" in str(agent.fault)
    assert not set(fleet.ledger.recent(100).steps.tolist()) & set(range(5, 12))


@servo
def test_one_stuck_joint_is_a_fault(servo_model, make_agent):
    agent, joints = make_agent(servo_model)[0], CENTRE - 0.5
    agent.reset(CENTRE + 0.7)
    for _ in range(40):
        joints = follow(joints, agent.act(np.array([CENTRE[0] - 0.5, joints[1]])))
    assert (agent.status, "value 0" in str(agent.fault)) == ("fault", True)


@servo
def test_a_driver_that_gives_zeros_never_sets_the_target(servo_model, make_agent, clock):
    agent = make_agent(servo_model)[0]
    agent.reset(CENTRE + 0.5)
    with pytest.raises(PlannableError, match=r"exactly zero.*last_action"):
        agent.act(np.zeros(2))
    last = agent.act(CENTRE)
    for reading in (np.zeros(2), np.full(2, np.nan)):
        clock.now += 2
        np.testing.assert_array_equal(agent.act(reading), last)


@servo
def test_with_no_known_target_a_faulty_sensor_gives_no_command(servo_model, make_agent):
    agent = make_agent(servo_model)[0]
    agent.reset(CENTRE)
    with pytest.raises(PlannableError, match=r"units.*last_action"):
        agent.act(np.degrees(CENTRE))
    np.testing.assert_allclose(agent.act(np.degrees(CENTRE), last_action=CENTRE), CENTRE)


@servo
def test_a_robot_refuses_what_contradicts_an_absolute_model(servo_model, tmp_path):
    with Fleet(servo_model, tmp_path) as fleet:
        for options, cause in (
            ({"actions": "relative"}, "are absolute, not relative"),
            ({"rate": 10}, "30 Hz, so at 10 Hz"),
        ):
            with pytest.raises(PlannableError, match=cause):
                RobotAgent(fleet, **options)


def test_a_robot_refuses_what_contradicts_a_relative_model(room_model, tmp_path):
    with Fleet(room_model, tmp_path) as fleet:
        for options, cause in (({"rate": 30, "actions": "absolute"}, "are relative, not absolute"), ({}, "pass rate=")):
            with pytest.raises(PlannableError, match=cause):
                RobotAgent(fleet, **options)


@servo
@pytest.mark.parametrize("resets", [True, False])
def test_after_a_pause_a_robot_that_was_moved_stays_where_it_is(servo_model, tmp_path, clock, resets):
    with Fleet(servo_model, tmp_path, device="cpu") as fleet:
        robot, joints = RobotAgent(fleet), CENTRE - 0.6
        robot.reset(CENTRE)
        for _ in range(12):
            joints = follow(joints, last := robot.act(joints))
        robot.reset(CENTRE)
        np.testing.assert_array_equal(robot.act(joints), last)  # with no pause, the target in force stands
        clock.now += 2
        if resets:
            robot.reset(CENTRE)
        np.testing.assert_allclose([robot.act(CENTRE + 0.6) for _ in range(4)], [CENTRE + 0.6] * 4, atol=1e-6)


@servo
def test_a_released_model_gets_its_limits_from_its_memory(servo_model):
    actions = _remembered_schema(plannable.load(servo_model)).actions
    assert [(x.kind, x.sensor) for x in actions] == [("absolute", ("sensors", 0)), ("absolute", ("sensors", 1))]
    assert [x.max_change for x in actions] == pytest.approx([0.03, 0.03], abs=1e-3)


def test_after_a_pause_a_relative_hold_is_rest(room_model, tmp_path, clock):
    with Fleet(room_model, tmp_path, device="cpu") as fleet:
        robot = RobotAgent(fleet, rate=30, max_change=0.1)
        path, _ = drive(robot, (60, 190), (60, 40), 22)
        assert np.abs(path[-1] - path[-2]).max() > 2
        clock.now += 2
        assert not np.diff(drive(robot, (60, 100), (60, 40), 5)[0], axis=0).any()


@pytest.mark.parametrize("kind", ["frozen", "black", "noise", "black goal"])
def test_a_dead_camera_holds_and_stays_out_of_the_ledger(room_model, make_agent, kind, rng):
    agent, fleet = make_agent(room_model)
    agent.reset(frame(60, 40) * (kind != "black goal"))
    shown = {"black": lambda: frame(60, 190) * 0, "noise": lambda: rng.integers(256, size=(32, 32, 3), dtype=np.uint8)}
    sent = np.array([agent.act(shown.get(kind, lambda: frame(60, 190))()) for _ in range(100)])
    assert not sent[35 if kind == "frozen" else 0 :].any()
    assert agent.holding
    assert agent.status != "ok"
    assert len(fleet.ledger) <= 3  # a freeze takes two chunks to tell


def test_one_faulty_environment_of_a_batch_holds_alone(room_model):
    agent = Agent.load(room_model)
    agent.reset(np.stack([frame(60, 60)] * 2))
    actions = agent.act(np.stack([frame(60, 150), frame(60, 150) * 0]))
    assert (agent.status.tolist(), actions.any(1).tolist()) == (["ok", "fault"], [True, False])


@pytest.fixture(scope="module")
def position(room_model):
    states = TwoRoom().sample_states(2000, np.random.default_rng(0))
    latents = plannable.load(room_model, "cpu").encode(TwoRoom().observe(states, 32, None)).latent
    return LinearProbe(latents, torch.tensor(states))


def test_a_forbidden_band_is_not_crossed(room_model, make_agent, position):
    agent = make_agent(room_model, constraint=lambda z: (position(z)[..., 1] - 120).abs() < 7)[0]
    for x in (40, 80, 150):
        path, _ = drive(agent, (x, 180), (x, 60), 50)
        assert 113 < path[:, 1].min() < 160


def test_with_everything_forbidden_it_holds(room_model, make_agent):
    path, statuses = drive(make_agent(room_model, constraint=lambda z: z[..., 0] < np.inf)[0], (60, 190), (60, 50), 15)
    assert (statuses[-1], np.ptp(path, axis=0).max()) == ("constraint", 0)


def test_mild_doubt_does_not_freeze_an_agent(room_model, make_agent):
    agent, fleet = make_agent(room_model)
    model, start = fleet.model, fleet.model.encode(frame(60, 190))
    still = model.chunks(np.zeros((5, 2)))
    dropout = model.heads[Uncertainty].signals(model.heads, start.path(model.predict(start, still)), still)[0, 3]
    model.heads[Uncertainty].limits[3] = dropout / 6  # so that it doubts every plan a little
    path, statuses = drive(agent, (60, 190), (60, 60), 60)
    assert statuses.count("uncertain") > 20
    assert np.linalg.norm(path - (60, 60), axis=1).min() < 16


def test_where_every_choice_moves_the_robot_there_is_no_hold(tmp_path, rng):
    moves = np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1], [0, 0]])

    def rest(choices):
        logs = [rng.integers(choices, size=30) for _ in range(8)]
        episodes = [plannable.Episode({"at": moves[np.r_[4, x]].cumsum(0)}, x[:, None]) for x in logs]
        (dimension,) = plannable.write_dataset(episodes, tmp_path / str(choices)).schema.actions
        return dimension.can_rest and dimension.rest

    assert (rest(5), rest(4)) == (4, False)
    model = plannable.train(tmp_path / "4", tmp_path / "model", plannable.TrainConfig(steps=2, batch=8), device="cpu")
    (agent := Agent(model)).reset([1.0, 1.0])
    with pytest.raises(PlannableError, match="rest="):
        agent.act([np.nan, 0.0])
    (agent := Agent(model, rest=2)).reset([1.0, 1.0])
    assert agent.act([np.nan, 0.0]) == 2


def test_the_ledger_holds_what_really_ran(room_model, make_agent):
    (agent, fleet), state, ran = make_agent(room_model), np.float32([[60, 190]]), [None]
    agent.reset(frame(60, 40))
    for _ in range(31):
        ran.append(0.4 * agent.act(frame(*state[0]), last_action=ran[-1]))
        state = TwoRoom().step(state, ran[-1][None], None)
    np.testing.assert_allclose(fleet.ledger.recent(10).actions.reshape(-1, 2), ran[1:31])
    assert not fleet.ledger.contributors()[0]["anomalies"]


def test_a_model_that_predicts_worse_than_no_change_is_never_ok(room_model, make_agent, tmp_path):
    model = plannable.load(room_model, "cpu")
    model.record["held_out"]["error"] = 2.85
    plannable.save_as(model, tmp_path / "poor")
    agent = make_agent(tmp_path / "poor")[0]
    path, statuses = drive(agent, (60, 190), (60, 60), 15)
    assert (statuses[-1], "ok" in statuses) == ("uncertain", False)
    assert np.ptp(path, axis=0).any() != isinstance(agent, RobotAgent)


@pytest.mark.parametrize("size", [48, 64, 128])
def test_frames_of_another_size_are_familiar(room_model, size, rng):
    model = plannable.load(room_model, "cpu")
    latents = model.encode(TwoRoom().observe(TwoRoom().sample_states(300, rng), size, None)).latent
    assert (model.unfamiliarity(latents) < 1).float().mean() > 0.85


def test_unfitted_and_wrapped_models_plan_on_latent_distance(room_model, room_data):
    model = plannable.load(room_model, "cpu", fitted=False)

    def predict(latents, actions):
        return model.predict(plannable.State(latents, actions[:, :0, 0].repeat(1, 1, 5)), model.chunks(actions[:, 0]))[
            :, 0
        ]

    wrapped = plannable.wrap(lambda frames: model.encode(frames).latent, predict, room_data)
    for each in (model, wrapped):
        path, statuses = drive(Agent(each, planner=plannable.CEM(horizon=1)), (60, 120), (60, 90), 15)
        assert np.linalg.norm(path - (60, 90), axis=1).min() < 16
        assert set(statuses) == {"uncertain"}
    with pytest.raises(PlannableError, match="wrapped model"):
        plannable.fit(wrapped, room_data)


def test_collecting_with_a_policy_sends_no_other_action(tmp_path):
    sent = []
    env = gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda action: sent.append(action) or action, None)
    plannable.collect(env, tmp_path / "data", 2, steps=5, policy=lambda observation: [0.25])
    assert np.ravel(sent).tolist() == [0.25] * 10


@given(st.integers(0, 999), st.floats(1e-4, 2), st.floats(-300, 300))
def test_limits_hold_to_the_last_bit_and_the_search_follows_the_same_ones(seed, change, origin):
    rng, space = np.random.default_rng(seed), ActionSpace((-400.0,) * 2, (400.0,) * 2)
    limits = CommandLimits.of(space, Schema(actions=(ActionDimension(kind="absolute", max_change=change),) * 2))
    last, plan = origin + rng.normal(size=(1, 2)), origin + rng.normal(size=(1, 10, 2))
    commands = limits.followed(plan, last)
    assert np.abs(np.diff(np.concatenate([last[:, None], commands], 1), axis=1)).max() <= change
    searched = within_reach(torch.tensor(plan).view(1, 1, 2, 10), torch.tensor(last), torch.full((1, 2), change))
    np.testing.assert_allclose(searched.view(1, 10, 2), commands, atol=5e-4)


def test_a_hold_keeps_targets_and_stops_everything_else():
    kinds = tuple(ActionDimension(kind=kind, max_change=0.1) for kind in ("absolute", "relative", "unknown"))
    limits = CommandLimits.of(ActionSpace((-1.0,) * 3, (1.0,) * 3), Schema(actions=kinds))
    np.testing.assert_allclose(limits.hold(np.full(3, 0.8)), [0.8, 0, 0.7], atol=1e-6)


class Scripted:
    """A service whose plans aim at 10, and are ready only when the test says so."""

    def __init__(self, kind):
        schema = Schema(10.0, {"x": Field()}, (ActionDimension(kind=kind),))
        inputs = Inputs({"x": (1,)}, {"x": "sensors"}, False, schema)
        self.profile = Profile("encoder", ["x"], 1, 2, 1, ActionSpace((-20.0,), (20.0,)), inputs, True)
        self.status, self.reports, self.jobs = "ok", [], []

    def encode(self, observation):
        return self.profile.at(np.zeros((1, 1), np.float32))

    def plan(self, *asked):
        if self.status == "away":
            raise PlannableError("The server is away.")
        return Decision(np.full((1, 4, 1), 10.0), [self.status], 0, [self.status == "constraint"])

    def submit(self, transitions):
        self.reports.append(transitions.trails.actions.ravel().tolist())

    def start(self, work):
        self.jobs.append((work, future := Future()))
        return future

    def chunk(self, agent, status=None):
        """The next two actions, during which the plan comes back with `status`, or does not come back."""
        actions = [float(agent.act(np.zeros(1))[0]) for _ in range(2)]
        if status:
            self.status = status
            finished(*self.jobs.pop())
        return actions, agent.status


def scripted(kind, monkeypatch, **options):
    service = Scripted(kind)
    monkeypatch.setattr(robots, "ThreadPoolExecutor", lambda workers: SimpleNamespace(submit=service.start))
    return service, RobotAgent(service, **options)


def test_absolute_actions_ramp_and_hold_their_last_target(clock, monkeypatch):
    service, agent = scripted("absolute", monkeypatch, max_change=1)
    with pytest.raises(PlannableError, match="present one"):
        agent.reset(0)
    agent.reset(0, target=[3])
    assert [service.chunk(agent, status) for status in ("ok", None, "ok", "away", "constraint", "uncertain", "ok")] == [
        ([3, 3], "idle"),
        ([4, 5], "ok"),
        ([5, 5], "late"),
        ([5, 5], "late"),  # a plan that comes late is stale
        ([5, 5], "fault"),
        ([5, 5], "constraint"),
        ([6, 7], "uncertain"),
    ]
    assert service.reports[0] == [3, 3]
    assert (agent.missed, clock.now) == (0, pytest.approx(1.3))
    clock.now += 0.5
    assert (service.chunk(agent), agent.missed) == (([7, 7], "late"), 1)  # that plan was for half a second ago


def test_relative_actions_ramp_up_and_stop_at_once(clock, monkeypatch):
    service, agent = scripted("relative", monkeypatch, max_change=4)
    agent.reset(0)
    assert [service.chunk(agent, status)[0] for status in ("ok", "away", "away")] == [[0, 0], [4, 8], [0, 0]]


def test_a_sensor_that_raises_is_a_hold(clock, monkeypatch):
    service, agent = scripted("relative", monkeypatch)
    agent.reset(0)
    service.chunk(agent, "ok")
    assert [agent.act(np.zeros(1))[0], agent.act(lambda: 1 / 0)[0], agent.status] == [10, 0, "fault"]
    assert isinstance(agent.fault, ZeroDivisionError)


def test_a_robot_is_asked_for_a_kind_of_action_that_its_model_lacks(clock, monkeypatch):
    with pytest.raises(PlannableError, match="pass actions="):
        scripted("unknown", monkeypatch)
    service, agent = scripted("unknown", monkeypatch, actions="absolute")
    agent.reset(0, target=[3])
    assert service.chunk(agent) == ([3, 3], "idle")
