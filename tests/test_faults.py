"""What goes wrong on real machines gets a clear message, and loses nothing."""

import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import plannable
from plannable import PlannableError

FIXTURE = Path(__file__).parent / "fixtures/v1/model"


def on_a_full_disk(*arguments):
    """No file may pass 20 KB."""
    command = [sys.executable, "-B", "-m", "plannable", *map(str, arguments)]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000,) * 2),
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "too large" in done.stderr.splitlines()[-1]


def test_a_full_disk_leaves_old_output_whole(tiny_data, room_data, room_model, tmp_path):
    out, log = tmp_path / "données d'essai", tmp_path / "mon journal.h5"
    plannable.export_dataset(tiny_data, log)
    plannable.import_dataset(log, out, episodes=range(2))
    model = shutil.copytree(room_model, tmp_path / "modèle un")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    on_a_full_disk("import", log, "--out", out, "--overwrite", "--skip-damaged")
    on_a_full_disk("export", tiny_data.path, "--out", log, "--overwrite")
    on_a_full_disk("fit", model, room_data.path, "--steps", 2, "--frames", 2000)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors", "fitted.safetensors"])
def test_a_truncated_model_is_named(room_model, tmp_path, name):
    file = shutil.copytree(room_model, tmp_path / "model") / name
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(PlannableError, match=f"{name}.*Restore"):
        plannable.Agent.load(tmp_path / "model")


def test_a_newer_model_asks_for_an_upgrade(tmp_path, cli):
    (tmp_path / "model.json").write_text(json.dumps({"version": 99}))
    for command in (["inspect"], ["serve"], ["audit", tmp_path]):
        assert "Upgrade" in cli(*command[:1], tmp_path, *command[1:], fails=True)


def test_nan_never_becomes_an_action(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "model")
    with plannable.Fleet(folder, device="cpu") as fleet:
        fine, bad = ({"pixels": np.zeros((8, 8, 3), np.uint8), "position": np.array([60, y])} for y in (60, np.nan))
        for agent in (plannable.Agent(fleet.model), plannable.ServedAgent(fleet)):
            agent.reset(fine)
            assert not agent.act(bad).any()
            assert (agent.status, "NaN" in str(agent.fault)) == ("fault", True)
        broken = plannable.Agent(fleet.model, lambda z, goal: z[:, :, 0, 0] * torch.nan, "mppi")
        broken.reset(fine)
        with pytest.raises(PlannableError, match="NaN"):
            broken.act(fine)
        robot = plannable.RobotAgent(fleet, rate=1000, actions="relative")
        robot.reset(fine)
        assert not np.any([robot.act(bad) for _ in range(11)])
        assert (robot.status, "NaN" in str(robot.fault)) == ("fault", True)
