"""A model on disk: `model.json`, `weights.safetensors`, and `fitted.safetensors` from `fit`."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from plannable.data.episode import Episode, motion_key
from plannable.data.images import picture_statistics
from plannable.data.inference import infer_schema
from plannable.data.schema import Field, Schema
from plannable.heads.anchors import Anchors
from plannable.heads.base import REGISTERED, Head, Heads
from plannable.heads.decoder import SensorDecoder
from plannable.heads.image_decoder import ImageDecoder
from plannable.heads.memory import Memory
from plannable.heads.routes import Routes
from plannable.model.latent_model import ActionCodec
from plannable.model.recipe import ENCODERS, ModelConfig, Recipe, changed
from plannable.runtime.devices import pick_device
from plannable.runtime.errors import DistortedHandOff, PlannableError, require
from plannable.runtime.files import MODEL, StrPath, new_folder, read_manifest, staged_file, write_json
from plannable.world.world_model import WorldModel

# Version 2 has no recipe, schema or checksums. Version 1 also has no null action, audio, text or filling, and no
# anchors, image decoder or surprise.
VERSION = 3
SHARED_BELOW = 8 << 20  # bytes. Smaller tensors are copied before saving, since safetensors refuses shared ones
MANIFEST, WEIGHTS, FITTED = MODEL.manifest, "weights.safetensors", "fitted.safetensors"


def load(path: StrPath, device: str | torch.device = "auto", *, fitted: bool = True) -> WorldModel:
    """Load a model. With `fitted=False`, leave out whatever `fit` made."""
    folder = Path(path)
    manifest = read_manifest(folder / MANIFEST, VERSION)
    try:
        is_old = manifest["version"] < 3
        config = ModelConfig.from_json(_upgraded(manifest["config"]) if is_old else manifest["config"])
        actions = manifest["actions"]
        with torch.random.fork_rng([]):
            model = WorldModel(config, actions and ActionCodec.from_json(actions, config.action_block))
            model.record = manifest["record"]
            if not is_old:
                model.recipe = changed(Recipe(encoders={}, heads={}), manifest["recipe"])
            elif any(entry["name"] == "conv" for entry in config.encoders.values()):
                # With no tolerance at edges, a mere change of the frames' size looks far outside the data.
                model.recipe = changed(model.recipe, {"safety": {"far_outside": None}})
            model.load_state_dict(read_tensors(folder / WEIGHTS)[0])
            if fitted and (folder / FITTED).exists():
                model.heads = _read_heads(model, folder / FITTED)
            model.schema = _remembered_schema(model) if is_old else Schema.from_json(manifest["schema"])
    except (KeyError, TypeError, RuntimeError) as error:
        raise PlannableError(
            f"The files in {folder} do not belong together ({str(error)[:200]}). Restore them from a copy."
        ) from None
    return model.to(pick_device(device)).eval().requires_grad_(False)


def save_as(model: WorldModel, out: StrPath, *, overwrite: bool = False) -> None:
    require(not model.is_wrapped, "A wrapped model's networks are yours to save.")
    with new_folder(Path(out), MODEL, overwrite) as folder:
        save(model, folder)


def save(model: WorldModel, folder: Path) -> None:
    """Write into a staged folder."""
    write_tensors(folder / WEIGHTS, model.state_dict())
    save_fitted(model, folder)


def save_fitted(model: WorldModel, folder: Path) -> None:
    """Write everything but the weights. The model loads at every moment in between."""
    if model.heads:
        parts = {head.name: [asdict(head.settings), head.shape] for head in model.heads}
        tensors = {f"{head.name}.{key}": x for head in model.heads for key, x in head.state_dict().items()}
        write_tensors(folder / FITTED, tensors, {"encoder": model.fingerprint(), "heads": parts})
    actions = model.action_codec.to_json() if model.action_codec else None
    manifest = {"version": VERSION, "config": asdict(model.config), "actions": actions, "record": model.record}
    write_json(folder / MANIFEST, manifest | {"schema": model.schema.to_json(), "recipe": asdict(model.recipe)})


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: Mapping[str, Any] | None = None) -> None:
    with staged_file(path) as staging:
        staging.touch()
        mode = staging.stat().st_mode  # safetensors would leave the file private to its owner
        flat = {
            name: tensor.detach().to("cpu", copy=tensor.nbytes < SHARED_BELOW).contiguous()
            for name, tensor in tensors.items()
        }
        try:
            save_file(flat, staging, {"notes": json.dumps(notes or {}), "checksum": _checksum(flat)})
        except SafetensorError as error:
            raise PlannableError(f"Cannot write {path}: {error}") from None
        staging.chmod(mode)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, FileNotFoundError) as error:
        raise PlannableError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from None
    require(
        "checksum" not in metadata or metadata["checksum"] == _checksum(tensors),
        f"{path} is damaged: it does not match its checksum. Restore it from a copy.",
    )
    return tensors, json.loads(metadata.get("notes", "{}"))


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _upgraded(config: Mapping[str, Any]) -> dict[str, Any]:
    """Before version 3, a configuration held the settings of every encoder in fields of its own."""
    kept = {name: x for name, x in config.items() if name in ModelConfig.__annotations__}
    image = {"channels": config["channels"], "edges": 0.0} if config["encoder"] == "conv" else config["vit"]
    text = {"weights": config.get("sentence_encoder"), "width": config.get("sentence_width")}
    settings = {"image": {"name": config["encoder"], **image}, "text": text}
    kinds = {name: ModelConfig.from_json(kept).kind(name) for name in kept["modalities"]}
    return kept | {"encoders": {name: {"name": ENCODERS[x], **settings.get(x, {})} for name, x in kinds.items()}}


def _read_heads(model: WorldModel, path: Path) -> Heads:
    tensors, notes = read_tensors(path)
    if notes["encoder"] != model.fingerprint():
        raise DistortedHandOff(
            f"{path} was fitted to another encoder ({notes['encoder']}, not {model.fingerprint()}).",
            "Run `plannable fit MODEL DATA` again.",
        )
    heads = Heads()
    # Before version 3, heads had the default settings, and the image decoder was called the painter.
    for name, (settings, shape) in (notes.get("heads") or {k: ({}, x[1]) for k, x in notes["parts"].items()}).items():
        kind = REGISTERED[ImageDecoder.name if name == "painter" else name]
        own = {key.removeprefix(f"{name}."): x for key, x in tensors.items() if key.startswith(f"{name}.")}
        if kind is Routes and "heads" not in notes:
            head: Head = Routes.from_table(own, model.action_block)
        else:
            head = kind(kind.settings_from(settings), **shape)
            head.load_state_dict({key: own[key] for key in head.state_dict()})
        heads = heads.plus(head.eval().requires_grad_(False))
    return heads


@torch.no_grad()
def _remembered_schema(model: WorldModel) -> Schema:
    """Infer the schema of a model of format version 1 or 2, whose memory holds its data's actions and latents."""
    if Memory not in model.heads or model.action_codec is None:
        return Schema()
    memory, episodes = model.heads[Memory], list[Episode]()
    for start, end in itertools.pairwise(memory.starts.tolist()):
        if (actions := memory.actions[start : end - 1]).any():  # a passive episode's are all zero
            latents = memory.latents[memory.slots[start : end if len(episodes) < 200 else start].long()].float()
            sensors = model.decode(latents) if SensorDecoder in model.heads else {"latent": latents}
            episodes.append(Episode({name: x.numpy() for name, x in sensors.items() if len(x)}, actions.numpy()))
    model.record.setdefault("train_motions", [motion_key(x.actions) for x in episodes if x.actions is not None])
    inferred = infer_schema(episodes, model.codec.space)
    fields = {
        name: replace(x, longest_repeat=None) for name, x in inferred.fields.items() if name in model.config.sensors
    }
    for name, frames in zip(
        model.config.modalities, model.heads[Anchors].inputs if Anchors in model.heads else (), strict=False
    ):
        if frames.dtype == torch.uint8 and frames.ndim == 4:
            contrast, smoothness = (float(x.min()) for x in picture_statistics(frames.numpy()))
            fields[name] = Field(contrast=contrast, smoothness=smoothness, longest_repeat=len(frames))
    dimensions = tuple(x if x.sensor and x.sensor[0] in fields else replace(x, sensor=None) for x in inferred.actions)
    return Schema(fields=fields, actions=dimensions)
