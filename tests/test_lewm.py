"""Checkpoint import, against a forward pass that reads a LeWM state dict by its own names."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from reference import relative_error

import plannable
from plannable import PlannableError, TrainConfig
from plannable.model import pretrained
from plannable.model.vit import ViT
from plannable.training.config import PRESETS

WIDTH, DEPTH = 128, 2
NEW_SPELLING = {
    r"encoder\.layer\.": "layers.",
    r"attention\.attention\.(.)\w+": r"attention.\1_proj",
    r"attention\.output\.dense": "attention.o_proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}


def lewm_weights():
    torch.manual_seed(0)
    layers = {"encoder.embeddings.patch_embeddings.projection": (WIDTH, 3, 14, 14), "encoder.layernorm": (WIDTH,)}
    layers |= {"action_encoder.patch_embed": (10, 10, 1), "predictor.transformer.norm": (WIDTH,)}
    layers |= {"action_encoder.embed.0": (24, 10), "action_encoder.embed.2": (WIDTH, 24)}
    weights = {"encoder.embeddings.cls_token": torch.randn(1, 1, WIDTH)}
    weights |= {"encoder.embeddings.position_embeddings": torch.randn(1, 5, WIDTH)}
    weights |= {"predictor.pos_embedding": torch.randn(1, 3, WIDTH)}
    for net in ("projector.net", "pred_proj.net"):
        layers |= {f"{net}.0": (20, WIDTH), f"{net}.1": (20,), f"{net}.3": (WIDTH, 20)}
        weights |= {f"{net}.1.running_mean": torch.randn(20), f"{net}.1.running_var": torch.rand(20) + 0.5}
        weights |= {f"{net}.1.num_batches_tracked": torch.tensor(7)}
    for i in range(DEPTH):
        vit, block = f"encoder.encoder.layer.{i}", f"predictor.transformer.layers.{i}"
        square = ("attention.query", "attention.key", "attention.value", "output.dense")
        layers |= {f"{vit}.attention.{name}": (WIDTH, WIDTH) for name in square}
        layers |= {f"{vit}.intermediate.dense": (32, WIDTH), f"{vit}.output.dense": (WIDTH, 32)}
        layers |= {f"{vit}.layernorm_{name}": (WIDTH,) for name in ("before", "after")}
        layers |= {f"{block}.attn.norm": (WIDTH,), f"{block}.attn.to_out.0": (WIDTH, 16)}
        layers |= {f"{block}.mlp.net.0": (WIDTH,), f"{block}.mlp.net.1": (32, WIDTH), f"{block}.mlp.net.4": (WIDTH, 32)}
        layers |= {f"{block}.adaLN_modulation.1": (6 * WIDTH, WIDTH)}
        weights[f"{block}.attn.to_qkv.weight"] = torch.randn(48, WIDTH) / WIDTH**0.5
    for name, shape in layers.items():
        weight = torch.randn(shape)
        weights[f"{name}.weight"] = weight / weight[0].numel() ** 0.5 if len(shape) > 1 else 1 + 0.2 * weight
        weights[f"{name}.bias"] = 0.2 * torch.randn(shape[0])
    return weights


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


def write_checkpoint(folder, weights):
    folder.mkdir()
    torch.save(weights, folder / "weights.pt")
    predictor = {"num_frames": 3, "input_dim": WIDTH, "hidden_dim": WIDTH, "depth": DEPTH, "heads": 2, "dim_head": 8}
    config = {"_target_": "os.abort", "encoder": {"image_size": 28}, "predictor": predictor | {"mlp_dim": 32}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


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
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, name: asked.append(repo) or folder / name)
    assert cli("import", "some-lab/lewm-pusht", "--out", tmp_path / "model")["imported_from"] == "LeWM"
    assert set(asked) == {"some-lab/lewm-pusht"}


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
    vit = ViT(56, PRESETS["dino"].vit)
    try:
        pretrained.load_dino(vit)
    except PlannableError:
        pytest.skip("the Hugging Face hub is out of reach")
    images = torch.tensor(tiny_data[0].observations["pixels"][:2]).repeat(1, 4, 4, 1)[:, :56, :56]
    pixels = ((images - vit.embed.mean) / vit.embed.std).permute(0, 3, 1, 2)
    wanted = transformers.AutoModel.from_pretrained(pretrained.DINO)(pixels).last_hidden_state
    assert relative_error(vit(images), wanted) < 1e-4
    model = plannable.train(tiny_data, tmp_path / "model", TrainConfig("dino", steps=2, batch=8, image_size=56))
    torch.testing.assert_close(model.encoder.branches[0].vit.cpu().state_dict(), vit.state_dict(), rtol=0, atol=0)
    assert plannable.load(tmp_path / "model").encode(images).latent.isfinite().all()
