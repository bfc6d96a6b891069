"""Checkpoint import, against a forward pass that reads a LeWM state dict by its own names."""

import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from foreign.lewm import DEPTH, WIDTH, lewm_weights, write_checkpoint
from reference import relative_error

import plannable
from plannable import PlannableError, TrainConfig
from plannable.model.encoders.dino import DinoEncoder

NEW_SPELLING = {
    r"encoder\.layer\.": "layers.",
    r"attention\.attention\.(.)\w+": r"attention.\1_proj",
    r"attention\.output\.dense": "attention.o_proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}


def plain_lewm(w, images, chunks):
    """The latent of each image, and the prediction after each chunk."""

    def pair(name):
        return w[f"{name}.weight"], w.get(f"{name}.bias")

    def linear(x, name):
        return F.linear(x, *pair(name))

    def norm(x, name, eps=1e-5):
        return F.layer_norm(x, (WIDTH,), *pair(name), eps)

    def attention(parts, causal):
        heads = (part.unflatten(-1, (2, -1)).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(*heads, is_causal=causal).transpose(1, 2).flatten(2)

    def project(x, net):
        x = F.batch_norm(
            linear(x, f"{net}.0"), w[f"{net}.1.running_mean"], w[f"{net}.1.running_var"], *pair(f"{net}.1")
        )
        return linear(F.gelu(x), f"{net}.3")

    pixels = (images / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    x = F.conv2d(pixels.permute(0, 3, 1, 2), *pair("encoder.embeddings.patch_embeddings.projection"), stride=14)
    x = torch.cat([w["encoder.embeddings.cls_token"].expand(len(x), 1, -1), x.flatten(2).mT], 1)
    x = x + w["encoder.embeddings.position_embeddings"]
    for vit in (f"encoder.encoder.layer.{i}" for i in range(DEPTH)):
        normed = norm(x, f"{vit}.layernorm_before", 1e-12)
        parts = [linear(normed, f"{vit}.attention.attention.{name}") for name in ("query", "key", "value")]
        x = x + linear(attention(parts, False), f"{vit}.attention.output.dense")
        hidden = F.gelu(linear(norm(x, f"{vit}.layernorm_after", 1e-12), f"{vit}.intermediate.dense"))
        x = x + linear(hidden, f"{vit}.output.dense")
    latents = [project(norm(x, "encoder.layernorm", 1e-12)[:, 0], "projector.net")]
    actions = linear(F.conv1d(chunks.mT, *pair("action_encoder.patch_embed")).mT, "action_encoder.embed.0")
    actions = F.silu(linear(F.silu(actions), "action_encoder.embed.2"))
    for end in range(1, chunks.shape[1] + 1):
        x = torch.stack(latents[-3:], 1) + w["predictor.pos_embedding"][:, :end]
        for block in (f"predictor.transformer.layers.{i}" for i in range(DEPTH)):
            m = linear(actions[:, :end][:, -3:], f"{block}.adaLN_modulation.1").chunk(6, -1)
            normed = norm(F.layer_norm(x, (WIDTH,), eps=1e-6) * (1 + m[1]) + m[0], f"{block}.attn.norm")
            mixed = attention(linear(normed, f"{block}.attn.to_qkv").chunk(3, -1), True)
            x = x + m[2] * linear(mixed, f"{block}.attn.to_out.0")
            normed = norm(F.layer_norm(x, (WIDTH,), eps=1e-6) * (1 + m[4]) + m[3], f"{block}.mlp.net.0")
            x = x + m[5] * linear(F.gelu(linear(normed, f"{block}.mlp.net.1")), f"{block}.mlp.net.4")
        latents.append(project(norm(x, "predictor.transformer.norm")[:, -1], "pred_proj.net"))
    return torch.stack(latents, 1)


@pytest.mark.parametrize("respell", [{}, NEW_SPELLING], ids=["published", "transformers 5"])
def test_import_keeps_the_predictions(tmp_path, cli, respell):
    weights = saved = lewm_weights()
    for old, new in respell.items():
        saved = {re.sub(old, new, name): value for name, value in saved.items()}
    assert cli("inspect", write_checkpoint(tmp_path / "lewm", saved))["kind"] == "LeWM checkpoint"
    cli("import", tmp_path / "lewm", "--out", tmp_path / "model")
    model = plannable.load(tmp_path / "model", "cpu")
    images, chunks = torch.randint(256, (4, 28, 28, 3), dtype=torch.uint8), torch.randn(4, 5, 10)
    state, wanted = model.encode(images), plain_lewm(weights, images, chunks)
    assert relative_error(state.latent, wanted[:, 0]) < 1e-5
    assert relative_error(model.predict(state, chunks), wanted[:, 1:]) < 1e-5


def test_it_plans_only_once_fit_has_the_action_statistics(tmp_path, tiny_data):
    out, image = tmp_path / "model", tiny_data[0].observations["pixels"][0]
    plannable.import_lewm(write_checkpoint(tmp_path / "lewm", lewm_weights()), out)
    before = (out / "weights.safetensors").read_bytes()
    with pytest.raises(PlannableError, match="how its actions were normalised"):
        plannable.Agent.load(out)
    plannable.fit(out, tiny_data, plannable.FitConfig(steps=3))
    agent = plannable.Agent.load(out)
    agent.reset(image)
    assert abs(agent.act(image)).max() <= 1
    assert (out / "weights.safetensors").read_bytes() == before


def test_pickled_objects_and_other_architectures_are_refused(tmp_path):
    with pytest.raises(PlannableError, match="never run"):
        plannable.import_lewm(write_checkpoint(tmp_path / "object", torch.nn.Linear(1, 1)), tmp_path / "model")
    with pytest.raises(PlannableError, match="LeWM architecture"):
        plannable.import_lewm(write_checkpoint(tmp_path / "other", {"w": torch.ones(1)}), tmp_path / "model")


def test_a_hub_name_is_downloaded(tmp_path, cli, monkeypatch):
    folder, asked = write_checkpoint(tmp_path / "cache", lewm_weights()), []

    def download(repo, name, repo_type=None, revision=None):
        asked.append(repo)
        return (folder / name).resolve(strict=True)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert cli("import", "some-lab/lewm-pusht", "--out", tmp_path / "model")["imported_from"] == "LeWM"
    assert set(asked) == {"some-lab/lewm-pusht"}


def test_the_weights_of_a_training_run_import(tmp_path, cli):
    folder = write_checkpoint(tmp_path / "run", lewm_weights())
    shutil.copy((folder / "weights.pt").rename(folder / "weights_epoch_10.pt"), folder / "weights_epoch_9.pt")
    assert cli("import", folder, "--out", tmp_path / "last")["weights_file"] == "weights_epoch_10.pt"
    assert (
        cli("import", folder / "weights_epoch_9.pt", "--out", tmp_path / "one")["weights_file"] == "weights_epoch_9.pt"
    )


@pytest.mark.parametrize("preset", ["lewm", "pldm"])
def test_presets_train(preset, tiny_data, tmp_path):
    config = TrainConfig(preset, steps=1, batch=4, image_size=28, straighten=0.1)
    model = plannable.train(tiny_data, tmp_path / "model", config)
    losses = model.record["curve"][-1]["losses"]
    assert "straighten" in losses
    assert ("inverse" in losses) == (preset == "pldm") != ("sigreg" in losses)
    assert preset != "lewm" or 17e6 < model.describe()["parameters"] < 19e6


def test_dino_equals_the_reference_and_stays_frozen(tiny_data, tmp_path):
    transformers = pytest.importorskip("transformers")
    vit = (dino := DinoEncoder((56, 56, 3), DinoEncoder.Settings())).vit
    try:
        dino.load_pretrained()
    except PlannableError:
        pytest.skip("the Hugging Face hub is out of reach")
    images = torch.tensor(tiny_data[0].observations["pixels"][:2]).repeat(1, 4, 4, 1)[:, :56, :56]
    pixels = ((images - vit.embed.mean) / vit.embed.std).permute(0, 3, 1, 2)
    wanted = transformers.AutoModel.from_pretrained(dino.settings.weights)(pixels).last_hidden_state
    assert relative_error(vit(images), wanted) < 1e-4
    model = plannable.train(tiny_data, tmp_path / "model", TrainConfig("dino", steps=2, batch=8, image_size=56))
    torch.testing.assert_close(model.encoder.branches[0].vit.cpu().state_dict(), vit.state_dict(), rtol=0, atol=0)
    assert plannable.load(tmp_path / "model").encode(images).latent.isfinite().all()
