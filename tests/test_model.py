import shutil

import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st

import plannable
from plannable import ActionSpace, PlannableError, WorldModel
from plannable.inference.folding import optimised
from plannable.model.dynamics import Predictor
from plannable.model.encoders.vit import ViTConfig
from plannable.model.latent_model import ActionCodec
from plannable.model.metrics import effective_rank, straightness
from plannable.model.recipe import ModelConfig, PredictorConfig
from plannable.world import checkpoint


def small_predictor(history, projector, attends=True, waves=0):
    heads = 2 if history > 1 and attends else 0
    return PredictorConfig(history, 16, 2, 24, heads, head_width=4, action_hidden=8, projector=projector, waves=waves)


@given(
    st.integers(1, 4), st.integers(1, 4), st.integers(1, 6), st.sampled_from([0, 12]), st.booleans(), st.integers(0, 2)
)
def test_cached_rollout_equals_the_plain_one(history, known, chunks, projector, attends, waves):
    torch.manual_seed(0)
    predictor = reference.randomised(Predictor(6, 4, small_predictor(history, projector, attends, waves)))
    latents, actions = torch.randn(3, known, 6), torch.randn(3, known - 1 + chunks, 4)
    torch.testing.assert_close(
        predictor.rollout(latents, actions), reference.rollout(predictor, latents, actions), atol=1e-3, rtol=1e-3
    )
    window = latents[:, :history], actions[:, : min(history, known)]
    torch.testing.assert_close(predictor(*window), reference.predict_window(predictor, *window))


@pytest.fixture
def vit_model():
    torch.manual_seed(0)
    config = ModelConfig(
        {"pixels": (28, 28, 3)},
        2,
        5,
        16,
        {"pixels": {"name": "vit", **vars(ViTConfig(28, 16, 2, 2, 32))}},
        predictor=small_predictor(3, 12),
    )
    codec = ActionCodec(ActionSpace((-1, -1), (1, 1)), [0.1, 0.0], [0.5, 2.0], 5)
    return reference.randomised(WorldModel(config, codec))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_the_optimised_copy_agrees_and_leaves_the_model_alone(vit_model, dtype, tolerance, rng):
    images, chunks = rng.integers(256, size=(4, 40, 30, 3), dtype=np.uint8), torch.randn(4, 7, 5, 10)
    wanted = vit_model.predict(vit_model.encode(images), chunks)
    fast = optimised(vit_model, dtype=dtype)
    assert reference.relative_error(fast.predict(fast.encode(images), chunks), wanted) < tolerance
    assert torch.equal(vit_model.predict(vit_model.encode(images), chunks), wanted)


def test_a_vit_learns_the_same_in_bfloat16(vit_model, rng):
    encoder = vit_model.encoder.requires_grad_()
    images = torch.from_numpy(rng.integers(256, size=(4, 28, 28, 3), dtype=np.uint8))

    def gradients(rounded):
        with torch.autocast("cpu", torch.bfloat16, enabled=rounded):
            loss = encoder(images).square().sum()
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(encoder.parameters()))])

    assert 0 < reference.relative_error(gradients(True), gradients(False)) < 0.03


def test_history_slides(vit_model, rng):
    images, actions = rng.integers(256, size=(5, 28, 28, 3), dtype=np.uint8), rng.normal(size=(20, 2))
    state = vit_model.encode(images[0])
    for step in range(4):
        state = vit_model.observe(state, actions[5 * step : 5 * step + 5], images[step + 1])
    torch.testing.assert_close(state.latents, vit_model.encode(images[2:]).latent)
    torch.testing.assert_close(state.actions, vit_model.chunks(actions[10:]))


def test_actions_are_z_scored_then_joined_in_time_order(vit_model):
    raw = torch.arange(10.0).reshape(5, 2) / 10
    chunk = vit_model.chunks(raw)
    torch.testing.assert_close(chunk[0, :4], torch.tensor([-0.2, 0.05, 0.2, 0.15]))
    torch.testing.assert_close(vit_model.codec.to_raw(chunk), raw)


def test_bad_input_is_named(room_model):
    model, image = plannable.load(room_model), np.zeros((50, 70, 3), np.uint8)
    for bad, cause in ((image / 255, "uint8"), (image.transpose(2, 0, 1), "height, width, 3"), ({"a": image}, "needs")):
        with pytest.raises(PlannableError, match=cause):
            model.encode(bad)
    for bad, cause in ((np.zeros((7, 2)), r"chunks \* 5"), (np.zeros((5, 3)), "shape"), ([[np.nan] * 2] * 5, "NaN")):
        with pytest.raises(PlannableError, match=cause):
            model.rollout(model.encode(image), bad)


def test_damaged_and_mismatched_files_are_refused(room_model, tmp_path):
    folder = shutil.copytree(room_model, tmp_path / "model")
    weights, _ = checkpoint.read_tensors(folder / checkpoint.WEIGHTS)
    weights["encoder.projector.3.bias"] = weights["encoder.projector.3.bias"] + 1
    checkpoint.write_tensors(folder / checkpoint.WEIGHTS, weights)
    with pytest.raises(PlannableError, match="another encoder"):
        plannable.load(folder)
    (folder / checkpoint.WEIGHTS).write_bytes((folder / checkpoint.WEIGHTS).read_bytes()[:-100])
    with pytest.raises(PlannableError, match=r"weights\.safetensors is missing or damaged"):
        plannable.load(folder)


def test_known_straightness_and_rank():
    angles = torch.arange(6) * torch.pi / 3
    hexagon = torch.stack([angles.cos(), angles.sin(), torch.zeros(6)], 1)
    assert straightness(hexagon[None]).item() == pytest.approx(0.5)
    assert effective_rank(hexagon) == pytest.approx(2)
