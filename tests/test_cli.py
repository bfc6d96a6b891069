import json
import subprocess
import sys
import time

import pytest

from plannable.report.page import Section, write_report


def test_the_commands_chain(tmp_path, cli):
    data, model = tmp_path / "my data", tmp_path / "modèle"
    assert cli("collect", "tworoom", "--episodes", 6, "--image-size", 16, "--out", data)["frames"] == 606
    assert cli("inspect", data)["observations"] == {"pixels": [16, 16, 3]}
    assert cli("train", data, "--out", model, "--steps", 2, "--batch", 8)["held_out"]["chunks"] == 5
    assert "reach" in cli("fit", model, data, "--steps", 2)["fitted"]
    assert cli("inspect", model)["steps"] == 2
    result = cli("eval", model, "--env", "tworoom", "--suite", "hard", "--goals", 2, "--out", tmp_path / "r.json")
    assert json.loads((tmp_path / "r.json").read_text()) == result
    assert len(result["suite"]["goals"]) == 2
    assert "--overwrite" in cli("train", data, "--out", model, fails=True)
    assert "no suite 'easy'" in cli("eval", model, "--env", "tworoom", "--suite", "easy", fails=True)
    logged = ("eval", model, "--env", "tworoom", "--suite", "go25", "--episodes")
    assert "give that too" in cli(*logged, 0, 3, fails=True)
    cli("export", data, "--out", tmp_path / "log.h5")
    assert "may have trained" in cli(*logged[:-1], "--data", tmp_path / "log.h5", fails=True)
    for span in ((3, 3), (2, 9)):
        assert "does not fit the 6 episodes" in cli(*logged, *span, "--data", data, fails=True)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("collect moon --episodes 1 --out {}/x", "no environment 'moon'"),
        ("collect tworoom --episodes 0 --out {}/x", "episodes must be positive"),
        ("train {}/missing --out {}/x", "missing does not exist"),
        ("train {} --out {}/x --steps 5 --minutes 1", "not both"),
        ("inspect {}", "no format"),
        ("eval {} --env tworoom --suite hard", "holds no model.json"),
        ("demo --out {}/x --device abacus", "'abacus' is not available"),
    ],
)
def test_bad_input_gets_a_message(tmp_path, cli, command, cause):
    assert cause in cli(*(word.format(tmp_path) for word in command.split()), fails=True)
    assert not list(tmp_path.iterdir())


def test_help_needs_no_torch():
    check = "import sys, plannable.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_text_stays_text_in_a_report(tmp_path):
    write_report(tmp_path / "page.html", "<script>", ["<script>"], [Section("<script>", "", table=[["<script>"]])])
    assert "<script>" not in (tmp_path / "page.html").read_text()


def test_a_killed_collection_leaves_nothing_that_opens(tmp_path, cli):
    out = tmp_path / "data"
    process = subprocess.Popen(
        [sys.executable, "-m", "plannable", "collect", "tworoom", "--episodes", "9999", "--out", out]
    )
    while not list(tmp_path.glob("*/shard-*/*.bin")):
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    process.wait()
    for path in (out, *tmp_path.iterdir()):
        assert cli("inspect", path, fails=True)
    assert cli("collect", "tworoom", "--episodes", 2, "--out", out)["episodes"] == 2
    assert list(tmp_path.iterdir()) == [out]
