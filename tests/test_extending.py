"""An encoder, a head and a task each take one file outside the package, and every setting lives in the saved recipe."""

import json
import shutil
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
import torch
from light import light
from outside.encoder import Fourier
from outside.head import Height
from outside.task import Level

import plannable
from plannable import Agent, Episode, FitConfig, PlannableError, TrainConfig
from plannable.heads.base import REGISTERED, fit_heads
from plannable.heads.distances import TRM, Reach
from plannable.heads.memory import Memory
from plannable.heads.noise import Noise

pytestmark = pytest.mark.xdist_group("extending")
SETTINGS = ("encoders.place.name=fourier", "encoders.place.waves=24", "heads.height.hidden=16")


def moved(places, actions):
    return np.clip(places + 0.05 * actions, -1, 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rng, folder, episodes = np.random.default_rng(0), tmp_path_factory.mktemp("outside"), []
    for _ in range(150):
        actions, places = rng.uniform(-1, 1, (8, 2)).repeat(5, 0), [rng.uniform(-1, 1, 2)]
        for action in actions:
            places.append(moved(places[-1], action))
        episodes.append(Episode({"place": np.array(places)}, actions, np.array(places)))
    data = plannable.write_dataset(episodes, folder / "data", rate=200)
    config = light(300, *SETTINGS, "fitting.per_training_step=1", batch=64, keeps=("heads.trm",))
    plannable.train(data, folder / "model", config, device="cpu")
    return folder


def test_an_encoder_from_outside_trains_loads_and_plans(folder):
    model = plannable.load(folder / "model", "cpu")
    assert (type(model.encoder.named["place"]), model.encoder.named["place"].features) == (Fourier, 48)
    assert 0 < model.record["curve"][-1]["losses"]["reconstruct"] < 0.05
    agent, place = Agent(model, planner="cem"), np.array([-0.6, 0.5])
    agent.reset([0.5, -0.4])
    for _ in range(41):
        place = moved(place, agent.act(place))
    assert np.abs(place - [0.5, -0.4]).max() < 0.2


def test_a_head_from_outside_is_fitted_saved_and_loaded(folder, monkeypatch, rng):
    model, places = plannable.load(folder / "model", "cpu"), rng.uniform(-0.9, 0.9, (50, 2))
    head = model.heads[Height]
    assert head.settings.hidden == model.recipe.heads["height"]["hidden"] == 16
    np.testing.assert_allclose(head(model.encode(places).summary), places[:, 0], atol=0.15)
    monkeypatch.delitem(REGISTERED, "height")
    with pytest.raises(PlannableError, match=r"no head 'height'.*import the module"):
        plannable.load(folder / "model")


def test_a_task_from_outside_is_pursued_and_met(folder, tmp_path):
    agent, places = Agent.load(folder / "model", device="cpu"), np.array([[-0.7, 0.0], [0.7, 0.3]])
    agent.reset(Level([0.5, -0.2]))
    agent.act(places)
    assert not agent.is_met.any()
    for _ in range(50):
        places = moved(places, agent.act(places))
    assert agent.is_met.all()
    np.testing.assert_allclose(places[:, 0], [0.5, -0.2], atol=0.2)
    with plannable.Fleet(folder / "model", tmp_path, device="cpu") as fleet:
        served = plannable.ServedAgent(fleet)
        served.reset(Level(0.9))
        assert np.mean([served.act(places[1])[0] for _ in range(5)]) > 0.3


def test_fitting_is_pure_and_a_head_does_not_depend_on_the_others(folder):
    model = plannable.load(folder / "model", "cpu")
    table, heads = model.heads[Memory].experience().table(model), model.heads
    before = {head.name: {k: x.clone() for k, x in head.state_dict().items()} for head in heads}
    alone = fit_heads(model, table, table, 9, ["trm"])
    again = fit_heads(model, table, table, 9, heads=heads, previous=heads)
    torch.testing.assert_close(alone[TRM].state_dict(), again[TRM].state_dict(), rtol=0, atol=0)
    torch.testing.assert_close({head.name: head.state_dict() for head in model.heads}, before, rtol=0, atol=0)
    assert again[Reach] is not heads[Reach]
    with pytest.raises(FrozenInstanceError):
        heads.by_name = {}


def test_controls_are_fitted_only_when_asked_for(folder):
    model = plannable.load(folder / "model", "cpu")
    assert Agent(model, "trm_short", "cem").cost.distance.settings.longest_chunks == 2
    assert not {"trm_short", "trm_shuffled"} & model.heads.by_name.keys()


def test_the_saved_recipe_rules_and_can_be_changed(folder, tmp_path, cli):
    path = shutil.copytree(folder / "model", tmp_path / "model")
    assert json.loads((path / "model.json").read_text())["recipe"]["heads"]["reach"]["expectile"] == 0.9
    settings = ("planning.planner=mine", 'planning.strategies.mine={"search": "mppi", "horizon": 2}', "heads.trm=null")
    cli("fit", path, folder / "data", "--steps", 3, "--settings", *settings, "heads.noise.rank=2")
    model = plannable.fit(path, folder / "data", FitConfig(steps=3), device="cpu")  # which keeps those
    assert (model.recipe, model.heads[Noise].settings.rank, TRM in model.heads) == (
        plannable.load(path).recipe,
        2,
        False,
    )
    assert Agent(model).strategy.search == plannable.MPPI(horizon=2)
    assert Agent(model, settings=["planning.strategies.mine.horizon=4"]).strategy.horizon == 4
    assert Agent(model).strategy.horizon == 2


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("planning.mlid=3", "no setting 'planning.mlid'"),
        ("heads.reach.expectil=1", "no setting 'heads.reach.expectil'"),
        ("heads.nothing={}", "no head 'nothing'"),
        ("encoders.sensors.name=none", "no encoder 'none'"),
        ("training.batch=many", "'training.batch' cannot be 'many'"),
        ("training.batch=2.5", "'training.batch' cannot be 2.5"),
        ("training.batch=null", "'training.batch' cannot be None"),
        ("encoders.plaec.name=fourier", "there are only"),
        ("training.weights.sigerg=1", "no loss 'sigerg'"),
        ("heads.trm=false", "'heads' cannot be"),
        ("safety.freeze=[10]", "'safety.freeze' cannot be"),
        ("training.batch", "SECTION.NAME=VALUE"),
    ],
)
def test_a_bad_setting_is_named_before_training(folder, tmp_path, setting, cause):
    with pytest.raises(PlannableError, match=cause):
        plannable.train(folder / "data", tmp_path / "model", TrainConfig(settings=(setting,)))
