import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import plannable
from plannable.cli.main import main

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture
def shared():
    if not SHARED.exists():
        pytest.skip("the reference data is not beside this checkout")
    return SHARED


@pytest.fixture(scope="session")
def room_data(tmp_path_factory):
    return plannable.collect("tworoom", tmp_path_factory.mktemp("room") / "data", 300)


@pytest.fixture(scope="session")
def room_model(room_data):
    """The folder of a model that is good enough to plan with."""
    out = room_data.path.with_name("model")
    plannable.train(room_data, out, plannable.TrainConfig(steps=700, batch=64, shift=0), device="cpu")
    return out


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    return plannable.collect("tworoom", tmp_path_factory.mktemp("tiny") / "data", 12, steps=40, image_size=16)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def cli(capsys):
    """Run a command with --json, and return what it printed."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        if fails:
            with pytest.raises(SystemExit) as stop:
                main([*map(str, arguments), "--json"])
            assert stop.value.code == 1
        else:
            main([*map(str, arguments), "--json"])
        output = json.loads(capsys.readouterr().out)
        return output["error"] if fails else output

    return run
