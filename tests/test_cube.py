import subprocess
import sys

import numpy as np
import pytest

import plannable
from plannable.envs.collection import play
from plannable.envs.cube import CUBE, Cube

pytest.importorskip("ogbench")


def test_the_oracle_moves_the_cube_and_a_seed_repeats_it():
    cube, before = Cube(), np.random.get_state()[1].copy()
    (states, actions), (again, _) = (play(cube, None, 60, 0, (0, 2)) for _ in range(2))
    assert (states.shape[2], actions.shape[2]) == (len(cube.state_names), 5)
    assert (states[:, :, CUBE][..., 2].max(1) > 0.1).all()  # lifted
    assert not cube.reached(states[:, 0], states[:, -1]).any()
    np.testing.assert_allclose(states[..., CUBE], again[..., CUBE], atol=0.01)
    np.testing.assert_array_equal(np.random.get_state()[1], before)


def test_frames_show_the_cube_where_mujoco_renders(tmp_path, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "egl")
    probe = "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).close()"
    if subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode:
        pytest.skip("MuJoCo cannot render here")
    command = ["collect", "cube", "--episodes", "2", "--steps", "20", "--out", tmp_path / "data"]
    done = subprocess.run([sys.executable, "-m", "plannable", *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    frames = plannable.open_dataset(tmp_path / "data")[0].observations["pixels"].astype(int)
    assert frames.shape == (21, 64, 64, 3)
    assert 2 <= (frames[0, ..., 0] > frames[0, ..., 2] + 60).sum() <= 60  # the red cube
    assert (frames[0] != frames[-1]).any()
