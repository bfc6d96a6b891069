"""The default encoder and objective keep what the actions move, and drop the rest."""

import numpy as np
import pytest
import torch
from light import light

import plannable
from plannable.audit.case import Case
from plannable.audit.nuisance import check_nuisance, unmoved_part
from plannable.data.corpus import Corpus
from plannable.model.metrics import LinearProbe, r_squared
from plannable.training.objectives import with_workable_objective
from plannable.training.train import build_model

HEIGHT, WIDTH = 24, 40


def scene(rng, steps=40):
    """The actions move a dot of 2 px. A square of 6 px drifts by itself, over a floor that no other episode has."""
    actions = rng.uniform(-1, 1, (steps // 5, 2)).repeat(5, 0)
    limits, dots = np.array([HEIGHT - 4, WIDTH - 4]), [rng.uniform(2, (HEIGHT - 4, WIDTH - 4))]
    for action in actions:
        dots.append(np.clip(dots[-1] + action, 2, limits))
    turns = rng.uniform(0, 7, 2) + rng.normal(0, 0.1, 2) * np.arange(steps + 1)[:, None]
    squares = (limits - 2) * (1 + np.sin(turns)) / 2
    floor = rng.uniform(90, 200, (2, 2, 3)).repeat(HEIGHT // 2, 0).repeat(WIDTH // 2, 1)
    frames = np.tile(floor.astype(np.uint8), (steps + 1, 1, 1, 1))
    for frame, (y, x), (top, left) in zip(frames, np.rint(dots).astype(int), squares.astype(int), strict=True):
        frame[top : top + 6, left : left + 6] = 0, 40, 255
        frame[y : y + 2, x : x + 2] = 255, 0, 0
    return plannable.Episode({"pixels": frames}, actions, np.column_stack([dots, squares]))


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    rng = np.random.default_rng(0)
    return plannable.write_dataset((scene(rng) for _ in range(300)), tmp_path_factory.mktemp("scenes") / "data")


@pytest.mark.xdist_group("scenes")
def test_the_latent_keeps_a_small_object_and_drops_a_large_distractor(scenes, tmp_path):
    config = light(600, "fitting.per_training_step=0.02", "training.refine=0.2", keeps=("heads.image",))
    model = plannable.train(scenes, tmp_path / "model", config, device="cpu")
    assert model.config.modalities["pixels"] == (HEIGHT, WIDTH, 3)
    assert model.config.predictor.history == 1
    case = Case.gather(model, scenes)
    latents, states = case.held.latents, case.held.states
    alone, with_square = (
        (LinearProbe(known, latents)(known) - latents).var(0).sum() / latents.var(0).sum()
        for known in (states[:, :2], states)
    )
    assert alone < 0.2
    assert alone - with_square < 0.06  # the share of the variance that the square takes
    assert min(r_squared(case.probe(latents), states)[:2]) > 0.95
    assert check_nuisance(case).verdict == "pass"
    frames = scenes[0].observations["pixels"]
    without_dot = np.where((frames == (255, 0, 0)).all(-1, keepdims=True), frames[:, :1, :1], frames)
    usual, lost = (model.encode(x).latent[:, -1] for x in (frames, without_dot))
    assert (usual == 0).float().mean() > 0.9
    assert (lost > 0).float().mean() > 0.9
    assert model.draw(latents[0]).shape == (HEIGHT, WIDTH, 3)


@pytest.mark.xdist_group("scenes")
@pytest.mark.parametrize(("weight", "verdict"), [(0, "pass"), (0.3, "fail")])
def test_the_audit_finds_a_latent_that_holds_the_floor(scenes, weight, verdict):
    def encode(frames):
        red = ((frames[..., 0] == 255) & (frames[..., 1] == 0)).float() / 4
        dot = torch.stack([red.sum(2) @ torch.arange(HEIGHT * 1.0), red.sum(1) @ torch.arange(WIDTH * 1.0)], 1)
        return torch.cat([dot, weight * frames[:, 0, -1].float()], 1)

    def predict(latents, actions):
        return latents[:, -1] + torch.nn.functional.pad(actions[:, -1].sum(1), (0, 3))

    finding = check_nuisance(Case.gather(plannable.wrap(encode, predict, scenes), scenes))
    assert finding.verdict == verdict
    assert finding.figures["between_episodes"] == pytest.approx(finding.figures["unmoved_share"], abs=0.03)


def test_the_unmoved_part_does_not_depend_on_the_latents_axes(rng):
    parts, mixing = rng.normal(size=(5000, 3)) * (1, 2, 3), rng.normal(size=(3, 3))
    effects = rng.normal(size=(500, 3)) * (0.5, 0.5, 0)
    found = unmoved_part(parts @ mixing, effects @ mixing)
    assert np.square(found - (parts * (0, 0, 1)) @ mixing).mean() < 0.01 * found.var()


@pytest.mark.parametrize(
    ("stored", "options", "has_gpu", "taken"),
    [
        ((48, 48), {}, False, (48, 48)),
        ((96, 96), {}, False, (96, 96)),
        ((126, 224), {}, False, (96, 168)),
        ((126, 224), {}, True, (126, 222)),
        ((224, 224), {"settings": ("encoders.image.cached_bytes=1000",)}, False, (64, 64)),
        ((112, 224), {"image_size": 32}, False, (16, 32)),
        ((5, 9), {}, False, (8, 16)),
    ],
)
def test_frames_keep_their_shape_at_the_size_that_the_data_and_the_device_allow(
    tmp_path, rng, stored, options, has_gpu, taken
):
    episode = plannable.Episode({"pixels": rng.integers(256, size=(3, *stored, 3), dtype=np.uint8)}, rng.random((2, 1)))
    corpus = Corpus.open(plannable.write_dataset([episode], tmp_path / "data"))
    model = build_model(corpus, plannable.TrainConfig(**options).recipe(has_gpu)).eval()
    assert model.config.modalities["pixels"] == (*taken, 3)
    assert model.encode(episode.observations["pixels"]).latent.isfinite().all()


@pytest.mark.parametrize(
    ("options", "objective"),
    [
        ({}, "control"),
        ({"inverse": 0}, "lewm"),
        ({"reconstruct": 0}, "lewm"),
        ({"settings": ("encoders.image.name=vit",), "image_size": 28}, "lewm"),
    ],
)
def test_sigreg_stands_in_where_nothing_would_fill_the_bottleneck(tiny_data, options, objective):
    model = build_model(Corpus.open(tiny_data), plannable.TrainConfig(**options).recipe())
    training = with_workable_objective(model).training
    assert (training.objective, training.weights["sigreg"] > 0) == (objective, objective == "lewm")


def test_the_default_goes_round_the_gusts_by_itself(tmp_path):
    data = plannable.collect("cliff", tmp_path / "data", 600)
    config = light(300, "training.refine=0.7", "heads.decoder=null", keeps=("heads.noise",))
    model = plannable.train(data, tmp_path / "model", config, device="cpu")
    careful, bold = (
        plannable.evaluate(plannable.Agent(model, planner=x), "cliff", "edge", goals=30).success.value
        for x in (None, "prior")
    )
    assert careful >= max(0.85, bold + 0.15)
