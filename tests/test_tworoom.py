import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from scipy.sparse.csgraph import shortest_path

import plannable
from plannable.data.images import resize, resize_matrix
from plannable.envs.tworoom import TwoRoom, route_length


def test_gymnasium_checker():
    env = gym.make("plannable/TwoRoom-v0", render_mode="rgb_array")
    check_env(env.unwrapped)
    assert env.observation_space.shape == (224, 224, 3)


def test_reference_positions_and_frames(shared):
    reference, env = np.load(shared / "tworoom_reference.npz"), gym.make("plannable/TwoRoom-v0", image_size=8)
    for positions, actions in zip(reference["positions"], reference["actions"], strict=True):
        env.reset(options={"state": positions[0]})
        np.testing.assert_allclose([env.step(a)[4]["state"] for a in actions], positions[1:], atol=1e-3, rtol=0)
    env = gym.make("plannable/TwoRoom-v0")
    for position, frame in zip(reference["positions"][:8, 0], reference["first_frames"], strict=True):
        assert np.abs(env.reset(options={"state": position})[0].astype(int) - frame).max() <= 1


@pytest.mark.parametrize(
    ("start", "action", "end"),
    [
        ((98, 150), (1, 0), (99.5, 150)),
        ((126, 150), (-1, 1), (124.5, 155)),
        ((98, 60), (1, 0), (103, 60)),
        ((110, 63), (0, 1), (99.5, 68)),
        ((23, 50), (-3, 3), (21, 55)),
    ],
)
def test_known_steps(start, action, end, rng):
    np.testing.assert_allclose(TwoRoom().step(np.array([start], np.float32), np.array([action]), rng)[0], end)


@pytest.mark.parametrize("size", [32, 50])
def test_small_frames_equal_resized_large_ones(size, rng):
    room = TwoRoom()
    states = np.concatenate([room.sample_states(20, rng), [[112, 60], [100, 100]]])
    resized = resize(torch.from_numpy(room.observe(states, 224, rng)), size, size).numpy()
    assert np.abs(room.observe(states, size, rng).astype(int) - resized).max() <= 2


def test_route_length_equals_a_visibility_graph(rng):
    room = TwoRoom()
    points = np.concatenate([room.sample_states(40, rng), [[x, y] for x in (100, 124) for y in (33.25, 64.75)]])
    lines = points[:, None, None] + np.linspace(0, 1, 400)[:, None] * (points[None, :] - points[:, None])[:, :, None]
    visible = room.is_free(lines.reshape(-1, 2)).reshape(lines.shape[:3]).all(-1)
    routes = shortest_path(np.linalg.norm(points[:, None] - points, axis=-1) * visible)
    np.testing.assert_allclose(route_length(points[:40, None], points[None, :40]), routes[:40, :40], atol=0.3)


def test_collected_actions_leave_their_observation(tiny_data, tmp_path, rng):
    episode, room = tiny_data[3], TwoRoom()
    np.testing.assert_array_equal(room.step(episode.state[:-1], episode.actions, rng), episode.state[1:])
    np.testing.assert_array_equal(room.observe(episode.state, 16, rng), episode.observations["pixels"])
    assert plannable.collect("tworoom", tmp_path / "again", 12, steps=40, image_size=16).keys == tiny_data.keys


@pytest.mark.parametrize("size", [16, 32, 50, 300])
def test_the_resize_matrix_is_torchs_resize(size):
    wanted = torch.nn.functional.interpolate(torch.eye(224)[None, None], (224, size), mode="bilinear", antialias=True)
    np.testing.assert_allclose(resize_matrix(224, size), wanted[0, 0], atol=1e-4)
