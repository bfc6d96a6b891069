"""What the data means is inferred, can be corrected, and is checked wherever data meets data or a model."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from light import light
from scipy.signal import lfilter

import plannable
from benchmarks.safety import servo_episodes
from plannable import ColumnChoice, Episode, PlannableError, TrainConfig, write_dataset
from plannable.data.corpus import Corpus
from plannable.data.images import shrink
from plannable.envs.tworoom import TwoRoom
from plannable.heads.memory import Memory

ROOM = TwoRoom()
QUICK = TrainConfig(steps=2, batch=8)


@pytest.fixture
def arms(rng):
    return servo_episodes(20, 100, rng)


def smooth(rng, *shape):
    return lfilter([0.1], [1, -0.95], rng.normal(size=shape), axis=0)


def lagging(commands):
    return lfilter([0, 0.5], [1, -0.5], np.concatenate([commands, commands[-1:]]), axis=0)


def summed(commands):
    return np.concatenate([0 * commands[:1], commands.cumsum(0)])


def mobile_arm(arm, rng):
    wheels = smooth(rng, 100, 1)
    return Episode({"joints": arm.observations["sensors"], "place": summed(wheels)}, np.c_[arm.actions, wheels])


def wheels_with_a_speedometer(arm, rng):
    wheels = smooth(rng, 100, 2)
    return Episode({"a": lagging(wheels), "b": summed(lagging(wheels)[1:])}, wheels)


def driving_and_turning(arm, rng):
    commands = smooth(rng, 100, 2) + np.array([1, 0])
    speeds = lagging(commands)
    heading = summed(speeds[1:, 1]) + rng.uniform(0, 6)
    place = summed(speeds[1:, :1] * np.c_[np.cos(heading), np.sin(heading)][1:])
    return Episode({"pose": np.c_[place, heading % (2 * np.pi)], "a": speeds}, commands)


def steps_and_a_gripper(arm, rng):
    steps, grips = rng.normal(size=(100, 2)), np.sign(np.sin(np.arange(100) / 9 + rng.uniform(0, 6)))
    return Episode({"place": summed(steps)}, np.c_[steps, grips])


def filmed(actions, places):
    return Episode({"pixels": ROOM.observe(np.float32(60 * places + 112), 32, None)}, actions)


@pytest.mark.parametrize(
    ("make", "kinds"),
    [
        (lambda arm, rng: arm, "aa"),
        (lambda arm, rng: replace(arm, actions=arm.actions - arm.observations["sensors"][:-1]), "rr"),
        (lambda arm, rng: replace(arm, actions=np.degrees(arm.actions - [1, -1.5])), "aa"),
        (lambda arm, rng: filmed(arm.actions - [1, -1.5], arm.observations["sensors"] - [1, -1.5]), "aa"),
        (lambda arm, rng: filmed(np.diff(x := arm.observations["sensors"] - [1, -1.5], axis=0), x), "rr"),
        (mobile_arm, "aar"),
        (wheels_with_a_speedometer, "rr"),
        (steps_and_a_gripper, "rra"),
        (driving_and_turning, "rr"),
        (lambda arm, rng: Episode({"x": summed(x := smooth(rng, 20, 2)) / 10}, x), "rr"),
    ],
    ids=[
        "servo",
        "offsets",
        "other units",
        "targets on film",
        "steps on film",
        "mobile arm",
        "speedometer",
        "gripper",
        "base",
        "sum",
    ],
)
def test_the_kind_of_each_dimension_is_inferred(arms, rng, tmp_path, make, kinds):
    schema = write_dataset([make(arm, rng) for arm in arms], tmp_path / "data").schema
    assert "".join(x.kind[0] for x in schema.actions) == kinds


def test_bounds_may_come_as_arrays(arms, tmp_path):
    space = plannable.ActionSpace(np.float32([-9, -9]), np.float32([9, 9]))
    assert write_dataset(arms, tmp_path / "data", action_space=space).action_space.high == (9, 9)


def test_the_schema_is_printed_and_can_be_corrected(arms, tmp_path, capsys, cli):
    data = write_dataset(arms, tmp_path / "data", rate=30)
    printed = capsys.readouterr().err
    assert (
        printed
        == "Rate: 30 Hz.\nActions: absolute targets for 'sensors'.\nLargest change of a command in one step: 0.03.\n"
    )
    logged = np.abs(np.diff([episode.actions for episode in data], axis=1)).max((0, 1))
    assert [(x.sensor[1], x.max_change) for x in data.schema.actions] == list(enumerate(logged))
    plannable.export_dataset(data, tmp_path / "log.h5")
    options = ("--rate", 15, "--action-kind", "absolute,relative", "--max-change", 0.01)
    schema = cli("import", tmp_path / "log.h5", "--out", tmp_path / "other", *options)["schema"]
    assert (schema["rate"], [(x["kind"], x["max_change"]) for x in schema["actions"]]) == (
        15,
        [("absolute", 0.01), ("relative", 0.01)],
    )
    assert "--action-kind is" in cli(
        "import", tmp_path / "log.h5", "--out", tmp_path / "x", "--action-kind", "up", fails=True
    )


def test_g1s_actions_are_targets_for_its_joints(shared, tmp_path):
    schema = plannable.import_dataset(shared / "g1_lerobot", tmp_path / "data", episodes=range(6)).schema
    assert [x.sensor for x in schema.actions] == [("observation.state", index) for index in range(26)]
    assert (schema.rate, schema.actions[3].name, schema.fields["pixels"].keys) == (
        30,
        "kLeftElbow",
        ("observation.images.cam_high",),
    )


def named(episodes, path, order, names="xy"):
    moved = [Episode({"sensors": e.observations["sensors"][:, order]}, e.actions[:, order]) for e in episodes]
    spelt = [names[index] for index in order]
    return write_dataset(moved, path, names={"sensors": spelt, "actions": spelt})


def test_dimensions_are_matched_by_name_between_datasets_and_with_a_model(arms, tmp_path):
    first, swapped = named(arms[:10], tmp_path / "a", [0, 1]), named(arms[10:], tmp_path / "b", [1, 0])
    corpus = Corpus.open([first, swapped])
    for joined, original in zip(corpus.episodes(100), arms, strict=True):
        np.testing.assert_allclose(joined.actions, original.actions, atol=1e-6)
        np.testing.assert_allclose(joined.observations["sensors"], original.observations["sensors"], atol=1e-6)
    assert corpus.action_space.high[1] < 0 < corpus.action_space.low[0]
    plannable.train(first, tmp_path / "model", QUICK)
    model = plannable.fit(tmp_path / "model", swapped, plannable.FitConfig(steps=2))
    assert (model.schema.action_names, bool((model.heads[Memory].actions[:, 1] < 0).all())) == (("x", "y"), True)
    assert [x.sensor[1] for x in model.schema.actions] == [0, 1]
    with pytest.raises(PlannableError, match=r"\['x', 'z'\] and \['x', 'y'\]"):
        Corpus.open([first, named(arms, tmp_path / "c", [0, 1], "xz")])


def test_relative_and_absolute_actions_do_not_mix(arms, tmp_path):
    absolute = write_dataset(arms, tmp_path / "absolute")
    plannable.export_dataset(absolute, tmp_path / "log.h5")
    relative = plannable.import_dataset(tmp_path / "log.h5", tmp_path / "relative", ColumnChoice(relative_to="sensors"))
    plannable.train(absolute, tmp_path / "model", QUICK)
    for use in (lambda: Corpus.open([absolute, relative]), lambda: plannable.fit(tmp_path / "model", relative)):
        with pytest.raises(PlannableError, match="relative and absolute"):
            use()


def test_large_coordinates_keep_their_precision_from_the_store_to_the_agent(tmp_path, rng):
    steps = rng.uniform(-1, 1, (40, 60, 1))
    episodes = [Episode({"place": 5.4e6 + summed(x) / 100 * (index > 0)}, x) for index, x in enumerate(steps)]
    data = write_dataset(episodes, tmp_path / "data")  # whose first episode alone would fit in float32
    np.testing.assert_array_equal([e.observations["place"] for e in data], [e.observations["place"] for e in episodes])
    model = plannable.train(data, tmp_path / "model", light(100, batch=64), device="cpu")
    place, agent = np.array([5.4e6 - 0.03]), plannable.Agent.load(tmp_path / "model")
    assert model.decode(model.encode(place).latent)["place"].item() == pytest.approx(place[0], abs=0.005)
    agent.reset(place + 0.06)
    for _ in range(20):
        place = place + agent.act(place) / 100
    assert place[0] == pytest.approx(5.4e6 + 0.03, abs=0.015)


def test_resized_copies_of_training_episodes_are_recognised(room_model, room_data, tmp_path, token_audit):
    model = plannable.load(room_model, "cpu")
    seen = [e for e in map(room_data.__getitem__, range(30)) if e.key() in model.record["train_keys"]]
    copies = write_dataset(
        [replace(e, observations={"pixels": shrink(e.observations["pixels"], 30)}) for e in seen], tmp_path / "copies"
    )
    assert plannable.run_audit(model, copies)["prediction"].evidence == "conditional"
    with pytest.raises(PlannableError, match="not trained on"):
        plannable.evaluate(model, "tworoom", "go25", data=copies.path)
    train, held = Corpus.open([room_data, copies]).split(0.3, 5)
    assert not {train.motions[n] for n in train.numbers} & {held.motions[n] for n in held.numbers}


class Reach(gym.Env):
    """A Dict observation with a camera and a goal, and a state that is updated in place."""

    action_space = gym.spaces.Box(-1, 1, (2,))
    observation_space = gym.spaces.Dict(
        camera=gym.spaces.Box(0, 255, (32, 32, 3), np.uint8),
        arm=gym.spaces.Dict(place=gym.spaces.Box(0, 224, (2,))),
        desired_goal=gym.spaces.Box(0, 224, (2,)),
    )

    def __init__(self, speed):
        self.speed = speed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.float32(self.np_random.uniform(80, 140, 2))
        return self.step(0)[0], {"state": self.place}

    def step(self, action):
        self.place += self.speed * action
        seen = {"camera": ROOM.observe(self.place[None], 32, None)[0], "arm": {"place": self.place.copy()}}
        return seen | {"desired_goal": np.float32([9, 9])}, 0.0, False, False, {"state": self.place}


gym.register("Reach-v0", Reach)


def test_a_dict_observation_keeps_its_keys_and_its_options(tmp_path, cli):
    env, data = f"{__name__}:Reach-v0", tmp_path / "data"
    described = cli("collect", env, "--episodes", 4, "--steps", 30, "--options", '{"speed": 2}', "--out", data)
    assert described["observations"] == {"camera": [32, 32, 3], "arm/place": [2]}
    episode = plannable.open_dataset(data)[0]
    np.testing.assert_allclose(np.diff(episode.state, axis=0), 2 * episode.actions, atol=1e-4)
    agent = plannable.Agent(plannable.train(data, tmp_path / "model", QUICK))
    agent.reset(seen := Reach(2).reset(seed=0)[0])
    assert agent.act(seen).shape == (2,)
    assert cli("eval", tmp_path / "model", "--env", env, "--suite", "go5", "--goals", 2)["goals"] == 2


def test_agents_and_the_server_take_the_recordings_own_keys(tmp_path):
    from foreign.numbered import CAMERA, pictures, write_lerobot

    from benchmarks.serving import served

    data = plannable.import_dataset(
        write_lerobot(tmp_path / "log", "v2.1", [np.arange(30) / 30] * 3), tmp_path / "data"
    )
    model = plannable.train(data, tmp_path / "model", QUICK, device="cpu")
    seen = {CAMERA: pictures([5])[0], "observation.state": np.float32([5]), "timestamp": 0.1}
    wanted = model.encode({"pixels": seen[CAMERA], "observation.state": [5]}).latent
    np.testing.assert_array_equal(model.encode(seen).latent, wanted)
    with served(tmp_path / "model", tmp_path / "fleet") as url:
        client = plannable.Client(url)
        np.testing.assert_allclose(client.encode(seen).latent, wanted, atol=1e-5)
        np.testing.assert_allclose(
            client._ask("/encode", observation={CAMERA: seen[CAMERA], "observation.state": [5]})["latents"][0],
            wanted,
            atol=1e-5,
        )
        assert client.profile.schema == model.schema
