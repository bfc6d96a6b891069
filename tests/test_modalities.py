"""Several modalities, missing ones, passive episodes, and environments that are not built in."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from light import light

import plannable
from benchmarks.recordings import position_error, windy_episodes
from plannable import Episode, PlannableError
from plannable.data import writing
from plannable.data.alignment import check_alignment
from plannable.model.encoders.audio import AudioEncoder, log_mel

QUICK = light(20, batch=16, keeps=("heads.image", "heads.t"))


def test_a_tone_lands_in_its_mel_band():
    time = torch.arange(3200) / 16_000
    for hertz in (300, 1000, 4000):
        bands = log_mel(torch.sin(2 * torch.pi * hertz * time)[None], AudioEncoder.Settings()).view(48, -1)
        wanted = np.log1p(hertz / 700) / np.log1p(8000 / 700) * 49 - 1
        assert abs(bands.mean(1).argmax() - wanted) < 1


def test_a_fact_that_only_the_sound_carries(tmp_path):
    data = plannable.write_dataset(windy_episodes("audio", 200, 0), tmp_path / "data")
    model = plannable.train(
        data,
        tmp_path / "model",
        light(180, "fitting.per_training_step=0.2", "training.refine=0.5", batch=64),
        device="cpu",
    )
    fresh = list(windy_episodes("audio", 100, 1))
    assert position_error(model, fresh) < 0.15
    assert position_error(model, fresh, without="audio") > 0.5


def test_text_trains_saves_and_may_stand_for_a_batch(tmp_path):
    data = plannable.write_dataset(windy_episodes("text", 12, 0), tmp_path / "data")
    try:
        trained = plannable.train(data, tmp_path / "model", QUICK, device="cpu")
    except PlannableError as error:
        if "did not load" not in str(error):
            raise
        pytest.skip("the Hugging Face hub is out of reach")
    model, places = plannable.load(tmp_path / "model", "cpu"), np.zeros((2, 2))
    east = model.encode({"position": places, "text": "east"}).latent
    both = trained.encode({"position": places, "text": ["east", "west"]}).latent
    torch.testing.assert_close(east[0], both[0])
    assert not torch.allclose(east[1], both[1])


@pytest.fixture
def patchy(tmp_path, tiny_data, monkeypatch):
    """Every episode lacks something: its sensors, its camera or its actions."""
    monkeypatch.setattr(writing, "SHARD_BYTES", 60_000)
    episodes = [
        Episode(
            {name: x for name, x in (("pixels", e.observations["pixels"]), ("joints", e.state)) if name != lacks},
            None if lacks == "actions" else np.insert(e.actions, 1, 0.3, axis=1),
        )
        for e, lacks in zip(tiny_data, ["joints", "joints", "joints", "pixels", "actions", "actions"] * 2, strict=True)
    ]
    space = plannable.ActionSpace((-1, -1, -1), (1, 1, 1))
    return episodes, plannable.write_dataset(episodes, tmp_path / "data", action_space=space)


def test_what_an_episode_lacks_stays_missing(patchy):
    for given, stored in zip(*patchy, strict=True):
        assert set(stored.observations) == set(given.observations)
        for name, values in given.observations.items():
            np.testing.assert_array_equal(stored.observations[name], values)
        np.testing.assert_equal(stored.actions, given.actions)
    assert [episode.key() for episode in patchy[1]] == patchy[1].keys


def test_a_patchy_dataset_trains_and_plans_to_a_partial_goal(patchy, tiny_data, tmp_path):
    videos = plannable.write_dataset([Episode(tiny_data[0].observations)], tmp_path / "videos")
    plannable.train([patchy[1], videos], tmp_path / "model", QUICK, device="cpu")
    model = plannable.fit(tmp_path / "model", [videos, patchy[1]], plannable.FitConfig(steps=20), device="cpu")
    seen = {name: values[0] for name, values in patchy[1][4].observations.items()}
    state = model.encode(seen)
    assert not torch.allclose(model.anticipate(state, 1), model.predict(state, torch.zeros(1, model.config.chunk)))
    for planner in ("cem", "guided", "gradient"):
        agent = plannable.Agent(model, planner=planner)
        agent.reset(tiny_data[1].observations["pixels"][-1])
        actions = np.array([agent.act(seen) for _ in range(10)])
        assert np.isfinite(actions).all()
        assert (actions[:, 1] == np.float32(0.3)).all()  # it never moved in the data
    with pytest.raises(PlannableError, match="jionts"):
        model.encode({"pixels": seen["pixels"], "jionts": seen["joints"]})


def test_one_video_gives_a_model_that_anticipates_but_cannot_plan(tiny_data, tmp_path):
    frames = tiny_data[0].observations["pixels"]
    data = plannable.write_dataset([Episode({"pixels": frames})], tmp_path / "data")
    plannable.train(data, tmp_path / "model", QUICK, device="cpu")
    model = plannable.load(tmp_path / "model", "cpu")
    assert model.anticipate(model.encode(frames[0]), 3).isfinite().all()
    with pytest.raises(PlannableError, match="passive episodes alone"):
        plannable.Agent(model)


def test_a_shift_shows_in_frames_alone(room_data):
    for shift in (0, 5, -1):
        episodes = (Episode(e.observations, np.roll(e.actions, shift, 0)) for e in room_data)
        assert check_alignment(episodes).shift == shift


def test_collecting_a_gymnasium_id_keeps_actions_in_step(tmp_path, cli, monkeypatch):
    (tmp_path / "my_policy.py").write_text("def lean(observation):\n    return int(observation[2] > 0)\n")
    monkeypatch.chdir(tmp_path)
    options = ["--observe", "both", "--policy", "my_policy:lean", "--image-size", 32, "--steps", 8]
    cli("collect", "CartPole-v1", "--episodes", 2, "--out", "data", *options)
    episode = plannable.open_dataset("data")[1]
    assert episode.observations["pixels"].shape == (9, 21, 32, 3)
    np.testing.assert_array_equal(episode.actions[:, 0], episode.state[:-1, 2] > 0)
    np.testing.assert_array_equal(episode.actions[:, 0], np.diff(episode.state[:, 1]) > 0)
    assert "no environment" in cli("collect", "Nowhere-v0", "--episodes", 1, "--out", "other", fails=True)


class Line(gym.Env):
    """Three choices, numbered from -1, move a point."""

    observation_space, action_space = gym.spaces.Box(-200, 200, (1,)), gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-20, 20, 1).astype(np.float32)
        return self.place, {}

    def step(self, action):
        self.place = self.place + np.float32(action)
        return self.place, 0.0, False, False, {}


def test_an_agent_beats_random_on_replayed_goals(tmp_path):
    data = plannable.collect(Line(), tmp_path / "data", 60, steps=60)
    model = plannable.train(data, tmp_path / "model", light(150, batch=64), device="cpu")
    result = plannable.evaluate(model, Line(), "go25", goals=25).to_json()
    assert result["success_rate"] >= 0.9
    assert result["baselines"]["random"]["paired_gain"]["low"] > 0
    assert result["baselines"]["do_nothing"]["success_rate"] == 0
