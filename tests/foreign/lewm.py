"""A tiny LeWM checkpoint with random weights, under the published names."""

import json

import torch

WIDTH, DEPTH = 128, 2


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


def write_checkpoint(folder, weights):
    folder.mkdir()
    torch.save(weights, folder / "weights.pt")
    predictor = {"num_frames": 3, "input_dim": WIDTH, "hidden_dim": WIDTH, "depth": DEPTH, "heads": 2, "dim_head": 8}
    config = {"_target_": "os.abort", "encoder": {"image_size": 28}, "predictor": predictor | {"mlp_dim": 32}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
