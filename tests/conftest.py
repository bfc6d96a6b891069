import gc
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from light import UNUSED, light

import plannable
from benchmarks.safety import CENTRE, servo_episodes
from plannable.cli.main import main

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process runs all that needs the trained model, so that it is trained once."""
    for item in items:
        if "room_model" in item.fixturenames:
            item.own_markers[:] = [mark for mark in item.own_markers if mark.name != "xdist_group"]
            item.add_marker(pytest.mark.xdist_group("room"))


@pytest.fixture(autouse=True)
def _frozen_heap():
    """Training collects garbage, which would otherwise walk over every library that an earlier test imported."""
    gc.freeze()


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
    config = light(500, "heads.image_decoder.steps=0.35", keeps=(*UNUSED, "heads.noise", "heads.reach"))
    plannable.train(room_data, out, config, device="cpu")
    return out


@pytest.fixture(scope="session")
def servo_model(tmp_path_factory):
    folder, episodes = tmp_path_factory.mktemp("servo"), servo_episodes(120, 100, np.random.default_rng(0))
    for index, episode in enumerate(episodes):
        joints = episode.observations["sensors"] - CENTRE
        task = "{} the shoulder and {} the elbow".format(*np.where(joints[-1] > 0, "raise", "lower"))
        rewards = -np.linalg.norm(joints[1:] - (0.4, 0.3), axis=1)
        episodes[index] = replace(episode, rewards=rewards, task=task if np.abs(joints[-1]).min() > 0.15 else None)
    data = plannable.write_dataset(episodes, folder / "data", rate=30, names={"sensors": ["q0", "q1"]})
    config = light(
        400, "fitting.per_training_step=2", "heads.value.steps=1.2", "training.refine=0.7", batch=64, keeps=("fitting",)
    )
    plannable.train(data, folder / "model", config, device="cpu")
    return folder / "model"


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


@pytest.fixture
def browser():
    """Chromium or Chrome from the system, or Playwright's own."""
    from playwright.sync_api import Error, sync_playwright

    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_playwright() as playwright:
        try:
            chromium = playwright.chromium.launch(executable_path=found)
        except Error:
            pytest.skip("no Chromium is installed")
        yield chromium
        chromium.close()


@pytest.fixture
def viewed(request):
    """Open a page at a laptop's and a phone's width, check that it is whole, and return the last view."""

    def view(url):
        browser = request.getfixturevalue("browser")  # only now, so that a test's earlier checks run without one
        for width in (1280, 375):
            page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
            page.on("request", lambda sent, seen=requests: seen.append(sent.url))
            page.goto(url)
            assert [each for each in requests if not each.startswith("data:")] == [page.url]
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.locator("script").count() == 0
        return page

    return view


@pytest.fixture
def quick_audit(monkeypatch):
    smaller = {"gauge.AIMED_PROBLEMS": 3, "gauge.RANDOM_TWISTS": 3, "gauge.STRESSED_COSTS": ("latent",)}
    for name, value in (smaller | {"case.FRAMES": 12_000, "worlds.GOALS": 4}).items():
        monkeypatch.setattr(f"plannable.audit.{name}", value)


@pytest.fixture
def token_audit(quick_audit, monkeypatch):
    """For tests that run an audit on their way, and do not judge its figures."""
    monkeypatch.setattr("plannable.audit.worlds.PROBLEMS", 8)
    monkeypatch.setattr("plannable.audit.gauge.BUDGETS", (0.1,))
    monkeypatch.setattr("plannable.audit.gauge.CLOSED_LOOP_SECONDS", 0.5)
