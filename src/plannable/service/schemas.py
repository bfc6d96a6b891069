"""The bodies of requests and responses, from which the OpenAPI schema is made."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from plannable.fleet.ledger import LOCAL, LONGEST_NAME
from plannable.model.recipe import MAX_CHUNKS
from plannable.service.wire import MAX_AXES

Name = Annotated[str, Field(min_length=1, max_length=LONGEST_NAME)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Packed(Body):
    """An array as little-endian bytes."""

    dtype: Literal["uint8", "float32", "float64", "int64"]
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


class Goal(Query):
    """Exactly one kind of goal."""

    examples: Observation | None = Field(None, description="The last leading axis runs over them")
    values: dict[Name, Packed | list[Any] | float] | None = Field(
        None, description="By the name of a vector or of one dimension, with null where any value will do"
    )
    observation: Observation | None = Field(None, description="What goes with the values, such as a picture")
    sentence: str | Annotated[list[str], Field(fail_fast=True)] | None = None
    reward: Literal["logged"] | Packed | list[Any] | None = Field(
        None, description="The logged one, or one for each moment of /logbook"
    )


class Logbook(Query):
    of: Literal["state", "observation"] | None = Field(None, description="By default the state, if one was logged")


Kind = Literal["latent", "places", "rewards"]


class Plan(Query):
    state: State
    goal: Array = Field(description="(..., latent), or what /goal gave")
    kind: Kind = Field("latent", description="Of the goal, as /goal gave it")
    goal_is_whole: bool = Field(True, description="False if the goal's observation left out modalities")
    committed: Array | None = Field(None, description="A chunk that will run first")
    previous: Array | None = Field(None, description="The last plan, from which the search starts")
    last_action: Array | None = Field(None, description="(..., action): the command in force, with null where unknown")
    max_change: Array | None = Field(None, description="(action): a lower limit than the logged one on a step's change")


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
    latents: Array = Field(description="null past the chunks that are in distribution")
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


class GoalAnswer(BaseModel):
    kind: Kind
    goal: Array


class PlanAnswer(BaseModel):
    actions: Array
    status: list[Any] | str
    version: int
    hold: list[Any] | bool = Field(description="Whether no plan may be followed, so that the actions are a hold")
    remaining: list[Any] | float | None = Field(description="The estimated steps to the goal")


class Memory(BaseModel):
    episode: int
    step: int
    distance: float
    actions: Array
    latents: Array


class ReportAnswer(BaseModel):
    stored: int
    surprise: Array
