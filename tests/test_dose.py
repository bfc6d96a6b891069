from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from light import light

import plannable
from plannable.demo.running import run_demo
from plannable.envs.dose import HIGH_DOSE, HIGHEST_LOGGED, LOW_DOSE, TARGET_DOSE, Dose


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["Dose", "Cliff", "Maze", "PushT"])
def test_gymnasium_checker(name):
    check_env(gym.make(f"plannable/{name}-v0").unwrapped, skip_render_check=True)


def test_the_response_saturates_turns_toxic_and_gets_noisier(rng):
    outcomes = {}
    for dose in (LOW_DOSE, TARGET_DOSE, HIGHEST_LOGGED, HIGH_DOSE):
        states = np.tile(np.float32([1, 0, 0]), (500, 1))
        for _ in range(60):
            states = Dose().step(states, np.full((500, 1), dose), rng)
        outcomes[dose] = np.log(states[:, 0])
    assert outcomes[HIGH_DOSE].mean() < outcomes[LOW_DOSE].mean() < outcomes[TARGET_DOSE].mean() - 0.5
    assert outcomes[HIGHEST_LOGGED].mean() == pytest.approx(outcomes[TARGET_DOSE].mean(), abs=0.1)
    assert outcomes[TARGET_DOSE].std() > 2 * outcomes[LOW_DOSE].std()


@pytest.mark.usefixtures("token_audit")
def test_the_demo_gives_calibrated_bands_and_refuses_the_high_dose(tmp_path, token_audit, monkeypatch):
    monkeypatch.setattr("plannable.demo.running.TrainConfig", partial(light, keeps=("heads.t", "heads.decoder")))
    doses = run_demo("dose", tmp_path, scale=0.4)["doses"]
    assert [doses[name]["stop"] for name in ("low", "target", "high")] == ["horizon", "horizon", "uncertain"]
    assert doses["low"]["high"][-1][0] < doses["target"]["low"][-1][0]
    assert "outside the data" in (tmp_path / "report.html").read_text()
    model, fresh = plannable.load(tmp_path / "model", "cpu"), plannable.collect("dose", tmp_path / "new", 200, seed=7)
    readings = np.stack([episode.observations["sensors"][30:56:5] for episode in fresh])
    forecast = model.forecast(model.encode(readings[:, 0]), np.stack([episode.actions[30:55] for episode in fresh]))
    inside = (forecast.low["sensors"].numpy() <= readings[:, 1:]) & (
        readings[:, 1:] <= forecast.high["sensors"].numpy()
    )
    np.testing.assert_allclose(inside[forecast.rollout.stop == "horizon"].mean((0, 2)), 0.9, atol=0.07)
    plans = np.full((1, 7, 10, 1), 0.3) + np.linspace(0, 0.1, 7)[:, None, None]
    together = model.forecast(model.encode(readings[:3, 0]), plans).high["sensors"]
    alone = model.forecast(model.encode(readings[2, 0]), plans[0, 6]).high["sensors"]
    np.testing.assert_allclose(together[2, 6], alone, rtol=1e-4)
    assert together.shape == (3, 7, 2, 4) and alone.isfinite().all()
    calm, noisy = (model.rollout(model.encode(readings[:, 0]), np.full((10, 1), dose)) for dose in (0.1, 0.45))
    assert noisy.aleatoric.nanmedian() > calm.aleatoric.nanmedian()
