"""The bodies of requests and responses, from which the OpenAPI schema is made."""

import base64
import io
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from plannable.data.modalities import TEXT_BYTES
from plannable.data.transitions import Trail
from plannable.loop.interface import Profile
from plannable.loop.ledger import LOCAL, LONGEST_NAME
from plannable.model.config import MAX_CHUNKS, ModelConfig
from plannable.runtime.errors import PlannableError, require
from plannable.service.limits import Limits, at_most
from plannable.service.wire import MAX_AXES, unpacked

Name = Annotated[str, Field(min_length=1, max_length=LONGEST_NAME)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Packed(Body):
    """An array as little-endian bytes."""

    dtype: Literal["uint8", "float32", "int64"]
    shape: Annotated[list[Annotated[int, Field(ge=0, le=1 << 24)]], Field(max_length=MAX_AXES), Field(fail_fast=True)]
    data: str = Field(description="base64")


class Picture(Body):
    image: str = Field(description="A PNG or JPEG file, in base64")


Array = Annotated[
    Packed | list[Any], Field(union_mode="left_to_right", description="Nested lists of numbers, or packed")
]
Modality = Annotated[Packed | Picture | list[Any] | str, Field(union_mode="left_to_right")]
Observation = Annotated[
    Modality | dict[str, Modality], Field(union_mode="left_to_right", description="One modality, or several by name")
]


class Query(Body):
    packed: bool = Field(False, description="Whether arrays in the answer are packed")


class State(Body):
    latents: Array = Field(description="(..., frames, latent), oldest first")
    actions: Array | None = Field(None, description="(..., frames - 1, block, action), raw")

    def trail(self, profile: Profile) -> Trail:
        latents = numbers(self.latents, "latents")
        require(latents.ndim >= 2, f"latents must have the shape (..., frames, {profile.latent}), not {latents.shape}.")
        actions = None if self.actions is None else numbers(self.actions, "actions")
        if actions is None or not actions.size:
            actions = np.zeros((*latents.shape[:-2], 0, profile.action_block, len(profile.space.low)), np.float32)
        return Trail(latents, actions)


class Encode(Query):
    observation: Observation


class Rollout(Query):
    state: State
    actions: Array = Field(description="(..., chunks * block, action), raw")
    goal: Array | None = Field(None, description="A latent at which to stop")


class Branch(Query):
    state: State
    options: Array = Field(description="(options, block, action): the raw chunks that are tried at every node")
    k: int = Field(3, ge=1)
    depth: int = Field(4, ge=1, le=MAX_CHUNKS)
    goal: Array | None = None


class Plan(Query):
    state: State
    goal: Array = Field(description="(..., latent)")
    goal_is_whole: bool = Field(True, description="False if the goal's observation left out modalities")
    committed: Array | None = Field(None, description="A chunk that will run first")
    previous: Array | None = Field(None, description="The last plan, from which the search starts")


class Similar(Query):
    state: State
    count: int = Field(5, ge=1, le=100)
    chunks: int = Field(5, ge=1, le=MAX_CHUNKS)


class Report(Query):
    encoder: Name
    episodes: Annotated[list[Name], Field(fail_fast=True)]
    steps: Annotated[list[Annotated[int, Field(ge=0, lt=1 << 53)]], Field(fail_fast=True)]
    latents: Array = Field(description="(n, frames, latent). The last two frames are z and z′")
    actions: Array = Field(description="(n, frames - 1, block, action), raw")
    observations: Annotated[list[dict[str, Modality]], Field(fail_fast=True)] | None = Field(
        None, description="Of each, the block + 1 from z to z′"
    )
    contributor: Name = Field(LOCAL, description="On a server with tokens, the token's owner counts instead")


class Exclusion(Body):
    contributor: Name


class Failure(BaseModel):
    error: str


class RolloutAnswer(BaseModel):
    latents: Array = Field(description="null past the chunks that the model vouches for")
    epistemic: Array
    aleatoric: Array
    steps: Array | int
    stop: list[Any] | str
    ceiling: Array | float


class TreeAnswer(BaseModel):
    parent: Array
    depth: Array
    actions: Array
    latents: Array
    epistemic: Array
    aleatoric: Array
    stop: list[str]


class PlanAnswer(BaseModel):
    actions: Array
    status: list[Any] | str
    version: int


class Memory(BaseModel):
    episode: int
    step: int
    distance: float
    actions: Array
    latents: Array


class ReportAnswer(BaseModel):
    stored: int
    surprise: Array


def numbers(given: Packed | list[Any], name: str) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            array = (
                unpacked(**vars(given)).astype(np.float32, copy=False)
                if isinstance(given, Packed)
                else np.array(given, np.float32)
            )
    except (TypeError, ValueError, OverflowError) as error:
        cause = error if isinstance(error, PlannableError) else "It must be nested lists of numbers, of even lengths."
        raise PlannableError(f"'{name}' cannot be read. {cause}") from None
    require(
        array.ndim <= MAX_AXES and np.isfinite(array).all(), f"'{name}' must be finite, with at most {MAX_AXES} axes."
    )
    return array


def decoded(observations: list[Any], config: ModelConfig, limits: Limits) -> list[dict[str, Any]]:
    """Each as arrays by name. The size of a picture is read from its header, before it is decoded."""
    pixels, cameras = 0, [name for name in config.modalities if config.kind(name) == "image"]

    def modality(name: str, given: Any) -> Any:
        nonlocal pixels
        require(
            name in config.modalities, f"The observation has '{name}', but this model takes {list(config.modalities)}."
        )
        if isinstance(given, Picture):
            try:
                image = Image.open(io.BytesIO(base64.b64decode(given.image, validate=True)), formats=("PNG", "JPEG"))
                at_most(pixels := pixels + math.prod(image.size), limits.image_pixels, "pixels")
                return np.array(image.convert("RGB"))
            except Image.DecompressionBombError:
                at_most(limits.image_pixels + 1, limits.image_pixels, "or more pixels")
            except (OSError, ValueError, SyntaxError) as error:
                raise (
                    error
                    if isinstance(error, PlannableError)
                    else PlannableError(f"'{name}' is no whole PNG or JPEG in base64.")
                ) from None
        if config.kind(name) == "text":
            texts = [given] if isinstance(given, str) else given
            require(
                isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts),
                f"'{name}' must be text, or a list of texts.",
            )
            at_most(len(texts), limits.batch, "texts")
            at_most(max(map(len, texts)), TEXT_BYTES, "characters in one text")
            return np.array(given)
        require(not isinstance(given, str), f"""'{name}' must be an array, or for a picture {{"image": BASE64}}.""")
        if name not in cameras:
            return numbers(given, name)
        array = unpacked(**vars(given)) if isinstance(given, Packed) else numbers(given, name)
        require(
            array.dtype == np.uint8 or ((array >= 0) & (array <= 255) & (array % 1 == 0)).all(),
            f"'{name}' must hold whole numbers from 0 to 255.",
        )
        return array.astype(np.uint8, copy=False)

    default = (cameras or list(config.modalities))[0]
    named = (each if isinstance(each, Mapping) else {default: each} for each in observations)
    return [{name: modality(name, given) for name, given in each.items()} for each in named]
