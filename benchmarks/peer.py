"""stable-worldmodel 0.1.1, and one 18M-parameter checkpoint written by its classes for both sides to run."""

import functools
import importlib
import importlib.util
import json
import runpy
import sys
import types
from pathlib import Path

import torch

import plannable
from benchmarks.timing import DEVICE, SCRATCH
from plannable.model.encoders.vit import IMAGENET_MEAN, IMAGENET_STD

# By its path, since other packages install a `tests` of their own.
REFERENCE = runpy.run_path(str(Path(__file__).parents[1] / "tests/reference.py"))
PREDICTOR = {"num_frames": 3, "input_dim": 192, "hidden_dim": 192, "output_dim": 192, "depth": 6, "heads": 16}
PREDICTOR |= {"mlp_dim": 2048, "dim_head": 64, "dropout": 0.1}


@functools.cache
def _skip_package_files():
    """The peer's `__init__` files import its simulators and databases, which the timed code does not need."""
    root = importlib.util.find_spec("stable_worldmodel").submodule_search_locations[0]
    for name in ("", ".wm", ".solver", ".data", ".data.formats"):
        package = sys.modules["stable_worldmodel" + name] = types.ModuleType("stable_worldmodel" + name)
        package.__path__ = [root + name.replace(".", "/")]


def module(name):
    _skip_package_files()
    return importlib.import_module(f"stable_worldmodel.{name}")


def new_model():
    from transformers import ViTConfig, ViTModel

    parts = module("wm.lewm.module")
    torch.manual_seed(0)
    vit = ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768, patch_size=14, image_size=224)
    return module("wm.lewm.lewm").LeWM(
        ViTModel(vit, add_pooling_layer=False),
        parts.Predictor(**PREDICTOR),
        parts.Embedder(input_dim=10, emb_dim=192),
        *(parts.MLP(192, 2048, 192, norm_fn=torch.nn.BatchNorm1d) for _ in range(2)),
    )


@functools.cache
def dataset():
    return plannable.collect("tworoom", SCRATCH / "frames", 20, steps=50, image_size=224)


@functools.cache
def both_models():
    """The peer's model with non-trivial gates and BatchNorm statistics, and ours after `import` and `fit`."""
    theirs = REFERENCE["randomised"](new_model()).requires_grad_(False)
    folder = SCRATCH / "checkpoint"
    folder.mkdir()
    torch.save(theirs.state_dict(), folder / "weights.pt")
    (folder / "config.json").write_text(json.dumps({"encoder": {"image_size": 224}, "predictor": PREDICTOR}))
    plannable.import_lewm(folder, SCRATCH / "imported")
    return theirs.to(DEVICE), plannable.fit(SCRATCH / "imported", dataset(), plannable.FitConfig(steps=20))


def pixels(images):
    """Frames as the peer takes them. This is never timed for it, while our own normalising always is."""
    scaled = torch.as_tensor(images).to(DEVICE) / 255
    return ((scaled - scaled.new_tensor(IMAGENET_MEAN)) / scaled.new_tensor(IMAGENET_STD)).movedim(-1, -3).contiguous()
