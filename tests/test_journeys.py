"""The examples and the code in the docs, at a tiny size."""

import contextlib
import functools
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from foreign.lewm import lewm_weights, write_checkpoint

import plannable
from benchmarks.serving import served
from examples import checkpoint, demo, fleet, recordings
from plannable.cli.main import parse
from plannable.runtime.progress import silent
from plannable.service.access import digest, read_members

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

SAYS = {  # something that only a command which did its job prints
    "Audit": "prediction (",
    "Collect": "episodes: 4",
    "Evaluate": "Success on 2 goals",
    "Export": "columns: pixels",
    "Fit": "Fitted memory",
    "Import": "Imported 12 episodes and 492 frames",
    "Inspect": "episodes: 12",
    "Token": "",
    "Train": "for 2 steps",
}
GIVES = {  # what must hold once a page's code has run
    "README.md": lambda x: x.action.shape == (2,) and x.agent.decisions == 1,
    "audit.md": lambda x: Path("audit.html").stat().st_size > 10_000 and Path("what-if.png").exists(),
    "data.md": lambda x: np.array_equal(x.stored[0].actions, x.actions) and x.stored.schema.rate == 30,
    "environments.md": lambda x: plannable.open_dataset("cart").action_space.choices == 2,
    "extending.md": lambda x: x.agent.is_met is False and x.action.any(),
    "goals.md": lambda x: x.action.shape == (2,) and x.agent.decisions == 1,
    "loop.md": lambda x: len(x.ledger) == 1 and x.reward.shape == (8,),
    "planning.md": lambda x: x.actions.shape == (1, 5, 2) and x.agent.status != "idle",
    "safety.md": lambda x: x.command.shape == (2,) and x.robot.status != "fault",
    "serving.md": lambda x: x.agent.decisions == 1 and x.state.latent.shape == (32,),
    "uncertainty.md": lambda x: x.rollout.steps > 0 and len(x.tree) >= 3 and x.moment.distance >= 0,
}

pytestmark = pytest.mark.usefixtures("token_audit")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def test_the_demo(tmp_path, capsys, cli):
    demo.main(tmp_path, scale=0.01)
    assert "decisions" in capsys.readouterr().out
    assert "Verdicts" in (tmp_path / "report.html").read_text()
    assert len(json.loads((tmp_path / "results.json").read_text())["findings"]) == 11
    assert "data:image/gif" in (tmp_path / "report.html").read_text()
    assert "--overwrite" in cli("demo", "--out", tmp_path, fails=True)


def test_recordings_to_an_audit_and_an_agent(tmp_path, capsys):
    recordings.main(ROOT / "tests/foreign/lerobot-v3.0", tmp_path, minutes=0.05, action_block=1)
    assert "The first action" in capsys.readouterr().out
    assert "push &lt;b&gt;left" in (tmp_path / "report.html").read_text()


def test_a_checkpoint_to_a_diagnosis_and_a_planner(tiny_data, tmp_path, capsys):
    plannable.export_dataset(tiny_data, tmp_path / "log.h5")
    checkpoint.main(write_checkpoint(tmp_path / "lewm", lewm_weights()), tmp_path / "log.h5", tmp_path, minutes=0.03)
    printed = capsys.readouterr().out
    assert re.search("before, selection.*“latent”.*after, selection.*“reach”.*plans with 'reach'", printed, re.S)


def test_a_served_model_with_several_clients(room_model, capsys):
    fleet.main(room_model, episodes=2, goals=2)
    assert "With version 0" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_links_in_the_docs(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        if "plannable" in (words := shlex.split(line, comments=True)):
            assert parse(words[words.index("plannable") + 1 :])
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        assert not anchor or anchor in [
            re.sub(r"[^\w ]", "", x).replace(" ", "-") for x in re.findall("# (.*)", file.read_text().lower())
        ]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "plannable " in "".join(blocks(page, "sh"))], ids=lambda page: page.name
)
def test_commands_in_the_docs_run(page, room_model, room_data, tiny_data, tmp_path, monkeypatch):
    """At a tiny size. Those that need the hub, a download or several processes have tests of their own."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(room_model, "model")
    plannable.write_dataset([room_data[index] for index in range(-12, 0)], "data")
    plannable.export_dataset(tiny_data, "recordings/log.h5")
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("plannable") and not re.search("lewm-pusht|pusht.zarr| serve ", line):
            command = tiny(parse(shlex.split(line, comments=True)[1:]))
            output = command.run(silent)
            assert json.loads(json.dumps(output, allow_nan=False)).keys() == output.keys()
            said = SAYS[type(command).__name__]
            if getattr(command, "suite", "") is None and hasattr(command, "ahead"):
                said = "return" if command.task else "holding still"
            assert said in command.summarise(output)
            assert getattr(command, "out", None) is None or command.out.exists()
            assert "token" not in output or digest(output["token"]) in read_members(command.tokens)


def tiny(command):
    smaller = {"goals": 2, "fitting": plannable.FitConfig(steps=2), "overwrite": True}
    if hasattr(command, "training"):
        smaller["training"] = replace(command.training, steps=2, minutes=None, batch=8)
    smaller |= {"steps": 10} if getattr(command, "task", ()) else {}
    if isinstance(getattr(command, "episodes", None), int):
        smaller |= {"episodes": 4, "steps": 40}
    return replace(command, **{name: value for name, value in smaller.items() if hasattr(command, name)})


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_in_the_docs(page, room_model, room_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(room_model, "model")
    plannable.write_dataset([room_data[index] for index in range(-12, 0)], "data")
    monkeypatch.setattr("plannable.audit.repair.STEPS", 200)
    monkeypatch.setattr(
        plannable,
        "practise",
        functools.partial(lambda f, m, **_: f(m, transitions=16, steps=2), plannable.practise),
        raising=False,
    )
    episode, model = room_data[0], plannable.load("model", "cpu")
    frames, latent = episode.observations["pixels"], torch.zeros(1, 2)
    names = {"plannable": plannable, "model": model, "frames": frames[:26], "joints": episode.state[:26]}
    names |= {"actions": np.array(episode.actions[:25]), "observation": frames[0], "image": frames[0]}
    names |= {"next_observation": frames[5], "goal_image": frames[-1], "in_danger": lambda z: z[..., 0] > 9}
    names |= {
        "propose": lambda states: np.zeros((3, 5, 2)),
        "z0": latent,
        "goal": latent,
        "low": latent[0] - 1,
        "high": latent[0] + 1,
    }
    names |= {"my_dynamics": lambda start, plans: plans.cumsum(2), "my_cost": lambda z, goal: z[:, :, -1].norm(dim=-1)}
    with served("model", "fleet") if page.name == "serving.md" else contextlib.nullcontext() as names["url"]:
        for block in blocks(page, "python"):
            exec(block, names)
        assert GIVES[page.name](SimpleNamespace(**names))
