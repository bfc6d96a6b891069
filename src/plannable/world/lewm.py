"""Import a LeWM checkpoint of stable-worldmodel: `config.json` beside `weights.pt` or `weights_epoch_N.pt`.

The configuration is only read, never instantiated, and sizes come from the tensors wherever they can.
"""

import math
import pickle
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plannable.data.episode import PIXELS
from plannable.data.readers.opening import CHECKPOINT_CONFIG, CHECKPOINT_WEIGHTS, checkpoint_weights
from plannable.model.encoders.vit import ViTConfig, vit_weights
from plannable.model.recipe import MAX_HISTORY, ModelConfig, PredictorConfig
from plannable.runtime.errors import PlannableError, require, required
from plannable.runtime.files import MODEL, StrPath, new_folder, read_json
from plannable.runtime.hub import Repository
from plannable.world import checkpoint
from plannable.world.world_model import WorldModel

HEAD_WIDTH = 64  # of every ViT size that LeWM offers

RENAMES = {
    r"projector\.net\.": "encoder.projector.",
    r"pred_proj\.net\.": "predictor.head.1.",
    r"predictor\.transformer\.norm\.": "predictor.head.0.",
    r"action_encoder\.embed\.": "predictor.condition.",
    r"predictor\.transformer\.layers\.(\d+)\.attn\.norm\.": r"predictor.blocks.\1.qkv.0.",
    r"predictor\.transformer\.layers\.(\d+)\.attn\.to_qkv\.": r"predictor.blocks.\1.qkv.1.",
    r"predictor\.transformer\.layers\.(\d+)\.attn\.to_out\.": r"predictor.blocks.\1.out.",
    r"predictor\.transformer\.layers\.(\d+)\.mlp\.net\.": r"predictor.blocks.\1.mlp.",
}


def import_lewm(source: StrPath, out: StrPath, action_block: int = 5, *, overwrite: bool = False) -> WorldModel:
    """Convert a checkpoint into a model, which plans once `fit` has seen its training data."""
    with new_folder(Path(out), MODEL, overwrite, [source]) as folder:
        model = read_lewm(source, action_block)
        checkpoint.save(model, folder)
    return model


def read_lewm(source: StrPath, action_block: int = 5) -> WorldModel:
    if Path(source).exists():
        file = required(
            checkpoint_weights(Path(source)), f"{source} has no {CHECKPOINT_WEIGHTS} or weights_epoch_N.pt."
        )
    else:
        _, file = map(Repository.named(source).file, (CHECKPOINT_CONFIG, CHECKPOINT_WEIGHTS))
    config = file.with_name(CHECKPOINT_CONFIG)
    require(config.is_file(), f"{source} has no {CHECKPOINT_CONFIG}, which a LeWM checkpoint keeps beside its weights.")
    try:
        weights = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError:
        raise PlannableError(
            f"{file} is not a plain state dict. It may be truncated, a Git LFS pointer, or a pickled "
            "object, which is never run. Download it again, or save `model.state_dict()`."
        ) from None
    try:
        content = read_json(config)
        model = WorldModel(_config(content.get("model", content), weights, action_block), None)
        model.load_state_dict(_converted(weights, model.config))
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise PlannableError(f"{source} does not hold the LeWM architecture: {error!r:.300}") from None
    model.record = {"imported_from": "LeWM", "weights_file": file.name}
    return model.eval().requires_grad_(False)


def _config(content: dict[str, Any], weights: dict[str, Tensor], action_block: int) -> ModelConfig:
    encoder, predictor = content["encoder"], content["predictor"]
    width, _, patch, _ = weights["encoder.embeddings.patch_embeddings.projection.weight"].shape
    vit = vit_weights(weights, "encoder.", encoder["image_size"] // patch)
    chunk, history = weights["action_encoder.patch_embed.weight"].shape[1], predictor["num_frames"]
    require(
        action_block > 0 and chunk % action_block == 0,
        f"The checkpoint takes {chunk} action values a step, which is no multiple of --action-block {action_block}.",
    )
    require(history <= MAX_HISTORY, f"The checkpoint attends to {history} frames, but the limit is {MAX_HISTORY}.")
    require(
        predictor["input_dim"] == predictor["hidden_dim"],
        "The checkpoint's predictor has a hidden_dim other than its input_dim, which is not supported.",
    )
    size, depth = encoder["image_size"], sum(name.endswith("qkv.weight") for name in vit)
    shape = ViTConfig(size, width, depth, math.ceil(width / HEAD_WIDTH), len(vit["blocks.0.expand.weight"]), patch)
    widths = predictor["hidden_dim"], predictor["depth"], predictor["mlp_dim"]
    attention = predictor["heads"], predictor.get("dim_head", 64), predictor.get("dropout", 0.0)
    action, output, projector = (
        len(weights[f"{x}.0.weight"]) for x in ("action_encoder.embed", "pred_proj.net", "projector.net")
    )
    dynamics = PredictorConfig(history, *widths, *attention, action, output)
    images, encoders = {PIXELS: (size, size, 3)}, {PIXELS: {"name": "vit", **asdict(shape)}}
    return ModelConfig(
        images, chunk // action_block, action_block, predictor["input_dim"], encoders, projector, dynamics
    )


def _converted(weights: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    vit = vit_weights(weights, "encoder.", config.modalities[PIXELS][0] // config.encoders[PIXELS]["patch"])
    ours = {f"encoder.branches.0.vit.{name}": value for name, value in vit.items()}
    for name, value in weights.items():
        ours |= {re.sub(old, new, name): value for old, new in RENAMES.items() if re.match(old, name)}
    ours["predictor.position"] = weights["predictor.pos_embedding"][0]
    # The kernel-1 convolution over actions is linear, so it joins the layer after it.
    first = ours["predictor.condition.0.weight"]
    ours["predictor.condition.0.weight"] = first @ weights["action_encoder.patch_embed.weight"][..., 0]
    ours["predictor.condition.0.bias"] = (
        ours["predictor.condition.0.bias"] + first @ weights["action_encoder.patch_embed.bias"]
    )
    for kind in ("weight", "bias"):  # every block's modulation comes from one matrix product
        names = (f"predictor.transformer.layers.{i}.adaLN_modulation.1.{kind}" for i in range(config.predictor.depth))
        ours[f"predictor.condition.4.{kind}"] = torch.cat([weights[name] for name in names])
    return ours
