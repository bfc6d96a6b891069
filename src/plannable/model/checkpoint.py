"""A model on disk: `model.json`, `weights.safetensors`, and `fitted.safetensors` from `fit`."""

import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from plannable.data.episode import Episode, motion_key
from plannable.data.images import picture_statistics
from plannable.data.inference import infer_schema
from plannable.data.schema import Field, Schema
from plannable.model.actions import ActionCodec
from plannable.model.anchors import Anchors
from plannable.model.config import ModelConfig
from plannable.model.decoder import SensorDecoder
from plannable.model.distances import DistanceHead
from plannable.model.memory import Memory
from plannable.model.noise import NoiseHead
from plannable.model.painter import Painter
from plannable.model.prior import ActionPrior
from plannable.model.routes import Routes
from plannable.model.surprise import Surprise
from plannable.model.uncertainty import Uncertainty
from plannable.model.world_model import WorldModel
from plannable.runtime.devices import pick_device
from plannable.runtime.errors import DistortedHandOff, PlannableError, require
from plannable.runtime.files import MODEL, StrPath, new_folder, read_manifest, staged_file, write_json

VERSION = (
    3  # 2 has no schema or checksums, and 1 also no null action, audio, text, filling, anchors, painter or surprise
)
SHARED_BELOW = 8 << 20  # bytes. Smaller tensors are copied before saving, since safetensors refuses shared ones
MANIFEST, WEIGHTS, FITTED = MODEL.manifest, "weights.safetensors", "fitted.safetensors"

PARTS: dict[str, Callable[..., nn.Module]] = {
    kind.__name__: kind
    for kind in (
        ActionPrior,
        Anchors,
        DistanceHead,
        Memory,
        NoiseHead,
        Painter,
        Routes,
        SensorDecoder,
        Surprise,
        Uncertainty,
    )
}
"""What `fitted.safetensors` may hold. Each keeps its constructor's arguments in `.spec`."""


def load(path: StrPath, device: str | torch.device = "auto", *, fitted: bool = True) -> WorldModel:
    """Load a model. With `fitted=False`, leave out whatever `fit` made."""
    folder = Path(path)
    manifest = read_manifest(folder / MANIFEST, VERSION)
    try:
        config, actions = ModelConfig.from_json(manifest["config"]), manifest["actions"]
        with torch.random.fork_rng([]):
            model = WorldModel(config, actions and ActionCodec.from_json(actions, config.action_block))
            model.record = manifest["record"]
            model.load_state_dict(read_tensors(folder / WEIGHTS)[0])
            if fitted and (folder / FITTED).exists():
                _load_fitted(model, folder / FITTED)
            stored = manifest.get("schema")
            model.schema = Schema.from_json(stored) if stored else _remembered_schema(model)
    except (KeyError, TypeError, RuntimeError) as error:
        raise PlannableError(
            f"The files in {folder} do not belong together ({str(error)[:200]}). Restore them from a copy."
        ) from None
    return model.to(pick_device(device)).eval().requires_grad_(False)


def save_as(model: WorldModel, out: StrPath, *, overwrite: bool = False) -> None:
    require(model.config.encoder != "custom", "A wrapped model's networks are yours to save.")
    with new_folder(Path(out), MODEL, overwrite) as folder:
        save(model, folder)


def save(model: WorldModel, folder: Path) -> None:
    """Write into a staged folder."""
    write_tensors(folder / WEIGHTS, {k: v for k, v in model.state_dict().items() if not k.startswith("fitted.")})
    save_fitted(model, folder)


def save_fitted(model: WorldModel, folder: Path) -> None:
    """Write everything but the weights. The model loads at every moment in between."""
    if len(model.fitted):
        parts = {name: [type(part).__name__, part.spec] for name, part in model.fitted.items()}
        write_tensors(folder / FITTED, model.fitted.state_dict(), {"encoder": model.fingerprint(), "parts": parts})
    actions = model.action_codec.to_json() if model.action_codec else None
    manifest = {"version": VERSION, "config": asdict(model.config), "actions": actions, "record": model.record}
    write_json(folder / MANIFEST, manifest | {"schema": model.schema.to_json()})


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


def _load_fitted(model: WorldModel, path: Path) -> None:
    tensors, notes = read_tensors(path)
    if notes["encoder"] != model.fingerprint():
        raise DistortedHandOff(
            f"{path} was fitted to another encoder ({notes['encoder']}, not {model.fingerprint()}).",
            "Run `plannable fit MODEL DATA` again.",
        )
    for name, (kind, spec) in notes["parts"].items():
        model.fitted[name] = PARTS[kind](**spec)
    model.fitted.load_state_dict(tensors)


@torch.no_grad()
def _remembered_schema(model: WorldModel) -> Schema:
    """Infer the schema of a model of format version 1 or 2, whose memory holds its data's actions and latents."""
    if "memory" not in model.fitted or model.action_codec is None:
        return Schema()
    memory, episodes = model.part("memory"), list[Episode]()
    for start, end in itertools.pairwise(memory.starts.tolist()):
        if (actions := memory.actions[start : end - 1]).any():  # a passive episode's are all zero
            latents = memory.latents[memory.slots[start : end if len(episodes) < 200 else start].long()].float()
            sensors = model.decode(latents) if "decoder" in model.fitted else {"latent": latents}
            episodes.append(Episode({name: x.numpy() for name, x in sensors.items() if len(x)}, actions.numpy()))
    model.record.setdefault("train_motions", [motion_key(x.actions) for x in episodes if x.actions is not None])
    inferred = infer_schema(episodes, model.codec.space)
    fields = {
        name: replace(x, longest_repeat=None) for name, x in inferred.fields.items() if name in model.config.sensors
    }
    for name, frames in zip(
        model.config.modalities, model.part("anchors").inputs if "anchors" in model.fitted else (), strict=False
    ):
        if frames.dtype == torch.uint8 and frames.ndim == 4:
            contrast, smoothness = (float(x.min()) for x in picture_statistics(frames.numpy()))
            fields[name] = Field(
                contrast=contrast, smoothness=smoothness, longest_repeat=len(frames)
            )  # the most lenient
    actions = tuple(x if x.sensor and x.sensor[0] in fields else replace(x, sensor=None) for x in inferred.actions)
    return Schema(fields=fields, actions=actions)
