import itertools
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import scipy.signal
import torch
from light import light
from scipy.integrate import quad

import plannable
from plannable import Episode, FitConfig, PlannableError, TrainConfig
from plannable.data.corpus import Corpus
from plannable.heads.distances import Reach
from plannable.heads.memory import Memory
from plannable.model.encoders.base import shifted
from plannable.model.trainer import Trainer
from plannable.runtime.progress import Budget
from plannable.training.monitor import spot_check
from plannable.training.objectives import OBJECTIVES, random_directions, sigreg
from plannable.training.train import build_model

LIGHT = light(1, "training.refine=0.1", "fitting.per_training_step=0.1").settings
QUICK = TrainConfig(steps=4, batch=8)


def test_sigreg_equals_its_integral():
    x = np.array([-1.0, 0.2, 0.5, 2.0])
    wanted = 4 * quad(lambda t: abs(np.exp(1j * t * x).mean() - np.exp(-t * t / 2)) ** 2 * np.exp(-t * t / 2), -3, 3)[0]
    assert sigreg(torch.tensor(x).float().view(4, 1, 1), torch.ones(1, 1)).item() == pytest.approx(wanted, rel=1e-3)


def test_sigreg_tells_gaussian_from_collapsed():
    torch.manual_seed(0)
    directions, latents = random_directions(16, 256, torch.device("cpu")), torch.randn(512, 4, 16)
    expected = (2 * np.pi) ** 0.5 * (1 - 3**-0.5)  # the integral of (1 - φ²) φ
    assert sigreg(latents, directions).item() == pytest.approx(expected, rel=0.15)
    assert sigreg(0.01 * latents, directions) > 100


def test_a_shift_moves_each_view_by_its_offset():
    images = torch.zeros(25, 9, 11, 3, dtype=torch.uint8)
    images[:, 4, 5, 1] = 255
    offsets = torch.cartesian_prod(*[torch.arange(-2, 3)] * 2)
    found = shifted(images, offsets).nonzero()
    assert found.tolist() == [[index, 4 - y, 5 - x, 1] for index, (y, x) in enumerate(offsets.tolist())]


def test_stop_gradient_changes_gradients_but_not_the_loss(tiny_data):
    results = []
    for config in (QUICK, replace(QUICK, stop_gradient=True)):
        model = build_model(Corpus.open(tiny_data), config.recipe())
        frames = torch.tensor(tiny_data[0].observations["pixels"][:32]).unflatten(0, (8, 4))
        loss = OBJECTIVES["lewm"](model)(torch.zeros(8, 15, 2), torch.ones(8, 2).bool(), frames)["prediction"]
        results.append((loss, torch.autograd.grad(loss, model.encoder.projector[0].weight)[0]))
    assert results[0][0] == results[1][0]
    assert not torch.allclose(results[0][1], results[1][1])


def test_training_learns_and_keeps_a_record(room_model, room_data):
    record = plannable.load(room_model).record
    assert record["curve"][0]["step"] == 0
    assert (
        record["held_out"]["error"] < 0.1 < 0.8 < min(record["curve"][0]["error"], record["held_out"]["shuffled_error"])
    )
    assert min(record["held_out"]["probe_r2"]) > 0.95
    assert len(set(room_data.keys) - set(record["train_keys"])) == record["held_out"]["episodes"] == 30


def test_a_killed_run_resumes_to_the_same_weights(tiny_data, tmp_path):
    config, out = TrainConfig(steps=120, batch=8, settings=LIGHT), tmp_path / "killed"
    command = ["train", tiny_data.path, "--out", out, "--steps", "120", "--batch", "8", "--device", "cpu"]
    command += ["--settings", *LIGHT]
    process = subprocess.Popen([sys.executable, "-m", "plannable", *command])
    while not (tmp_path / "killed.partial" / "checkpoint.safetensors").exists():
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    process.wait()
    with pytest.raises(PlannableError, match="does not exist"):
        plannable.load(out)
    with pytest.raises(PlannableError, match="--resume"):
        plannable.train(tiny_data, out, config)
    with pytest.raises(PlannableError, match="--steps was 120"):
        plannable.train(tiny_data, out, replace(config, steps=50), resume=True)
    seen = []
    plannable.train(tiny_data, out, config, resume=True, device="cpu", progress=lambda *a: seen.append(a))
    assert 2 <= sum(task == "train" for task, *_ in seen) < 6
    whole = plannable.train(tiny_data, tmp_path / "whole", config, device="cpu")
    torch.testing.assert_close(plannable.load(out, "cpu").state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["killed", "whole"]


def test_collapse_and_divergence_fail_loudly(tiny_data, tmp_path, rng):
    still = [Episode({"pixels": np.zeros((30, 16, 16, 3), np.uint8)}, rng.normal(size=(29, 2))) for _ in range(4)]
    with pytest.raises(PlannableError, match="collapsed"):
        plannable.train(plannable.write_dataset(still, tmp_path / "still"), tmp_path / "model", QUICK)
    with pytest.raises(PlannableError, match="diverged"):
        plannable.train(tiny_data, tmp_path / "model", replace(QUICK, learning_rate=1e4))
    assert [path.name for path in tmp_path.iterdir()] == ["still"]


def test_an_objective_that_has_overfitted_cools_down_and_ends():
    class Square(plannable.Objective):
        def __init__(self):
            super().__init__()
            self.x = torch.nn.Parameter(torch.ones(1))

        def forward(self):
            return {"square": self.x.square().sum()}

        def pause(self):
            self.has_overfitted = trainer.step >= 70

    (trainer := Trainer(Square(), 1e-2, 0, 0)).finish(Budget(1000), "", lambda *_: None)
    assert (trainer.step, trainer.done) == (115, 1)


def test_a_time_budget_ends_the_run(tiny_data, tmp_path, monkeypatch):
    """On a clock that advances only when it is read, so that the machine's speed plays no part."""
    for minutes in (1, 2):
        ticks = itertools.count()
        monkeypatch.setattr(time, "monotonic", lambda ticks=ticks: next(ticks) / 4)
        model = plannable.train(
            tiny_data, tmp_path / str(minutes), light(None, minutes=minutes, batch=8, history=2, keeps=("fitting",))
        )
        assert 0.7 * 60 * minutes < time.monotonic() < 1.05 * 60 * minutes
        assert Reach in model.heads


def test_a_run_of_given_steps_does_not_depend_on_the_clock(room_data, tmp_path, monkeypatch):
    data = plannable.write_dataset([room_data[index] for index in range(24)], tmp_path / "data")
    quick = plannable.train(data, tmp_path / "quick", light(30, batch=8), device="cpu")
    ticks = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: 1000.0 * next(ticks))
    slow = plannable.train(data, tmp_path / "slow", light(30, batch=8), device="cpu")
    torch.testing.assert_close(slow.state_dict(), quick.state_dict(), rtol=0, atol=0)


def test_overfitting_rolls_back_to_the_best_weights(tiny_data, tmp_path, monkeypatch):
    """The held-out error is made to fall and then rise, while the training error stays low."""
    errors, weights, restored, ticks = iter([1.0, 0.6, 0.4, 0.9, 0.3]), [], [], itertools.count()
    restore = Trainer.restore

    def measured(model, corpus, count):
        if len(corpus) > 5:
            return spot_check(model, corpus, count) | {"error": 0.01}
        weights.append(model.predictor.position.detach().clone())
        return spot_check(model, corpus, count) | {"error": next(errors)}

    def restoring(trainer, state):
        restore(trainer, state)
        restored.append(trainer.objective.model.predictor.position.detach().clone())

    monkeypatch.setattr(time, "monotonic", lambda: next(ticks) / 4)
    monkeypatch.setattr("plannable.training.train.spot_check", measured)
    monkeypatch.setattr(Trainer, "restore", restoring)
    monkeypatch.setattr("plannable.training.train.Job.finish", lambda job, clock: None)
    monkeypatch.setattr("plannable.training.train.judge", lambda *_: None)
    model = plannable.train(tiny_data, tmp_path / "model", TrainConfig(minutes=2, batch=8), device="cpu")
    assert [point["error"] for point in model.record["curve"]] == [1.0, 0.6, 0.4, 0.3]
    assert [torch.equal(restored[0], each) for each in weights] == [False, False, True, False, False]


def test_one_long_episode_trains_fits_and_is_audited_on_its_end(tmp_path, rng, token_audit):
    actions = rng.normal(size=(30_000, 1))
    places = scipy.signal.lfilter([0, 1], [1, -0.98], np.append(actions, 0))[:, None]
    data = plannable.write_dataset([Episode({"x": places}, actions)], tmp_path / "data")
    plannable.train(data, tmp_path / "model", light(60, batch=32), device="cpu")
    model = plannable.fit(tmp_path / "model", data, FitConfig(steps=5, frames=10_000), device="cpu")
    assert (model.record["held_out"]["error"] < 0.3, len(model.heads[Memory])) == (True, 10_000)
    case = plannable.run_audit(model, data).case
    assert (case.is_unseen, case.held.corpus.starts.tolist()) == (True, [27_001])


@pytest.mark.parametrize(("preset", "is_alike"), [("pldm", True), ("small", False)])
def test_only_an_encoder_that_learns_to_ignore_shifts_gets_one_for_each_frame(tiny_data, preset, is_alike):
    recipe = TrainConfig(preset, history=2, shift=2).recipe()
    offsets = OBJECTIVES[recipe.training.objective](build_model(Corpus.open(tiny_data), recipe)).offsets(200, 4)
    assert (offsets == offsets[:, :1]).all() == is_alike
    assert len(offsets[:, 0].unique(dim=0)) == 25


def test_fit_keeps_the_weights_and_holds_out_unseen_episodes(room_model, room_data, tmp_path):
    folder = shutil.copytree(room_model, tmp_path / "model")
    (folder / "fitted.safetensors").unlink()
    with pytest.raises(PlannableError, match="plannable fit"):
        plannable.Agent.load(folder, cost="trm")
    plannable.fit(folder, room_data, FitConfig(steps=3))
    assert (folder / "weights.safetensors").read_bytes() == (room_model / "weights.safetensors").read_bytes()
    assert plannable.Agent.load(folder).cost_name == "reach"
    seen = set(plannable.load(folder).record["train_keys"])
    only_seen = plannable.write_dataset((e for e in room_data if e.key() in seen), tmp_path / "seen")
    with pytest.raises(PlannableError, match="trained on every one"):
        plannable.fit(folder, only_seen)
