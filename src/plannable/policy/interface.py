"""What a policy in this process, a fleet and a server's client have in common. Nothing here needs torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Float

from plannable.data.episode import ActionSpace
from plannable.data.observations import Inputs, Observation
from plannable.data.schema import Schema
from plannable.data.transitions import ANOMALOUS, Trail, Transitions
from plannable.model.recipe import Safety, changed
from plannable.tasks.base import Task
from plannable.tasks.goals import Grounded


@dataclass(frozen=True)
class Profile:
    """What stays the same from one version of a model to the next."""

    encoder: str
    modalities: list[str]
    latent: int
    action_block: int
    history: int
    space: ActionSpace
    inputs: Inputs
    is_reliable: bool  # whether the model has been shown to predict better than "nothing changes"
    safety: Safety = Safety()
    goal_radius: float = 0.0  # the squared distance, per dimension, within which a latent is at a goal

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Profile":
        given = content["inputs"]
        shapes = {name: tuple(shape) for name, shape in given["shapes"].items()}
        inputs = Inputs(shapes, given["kinds"], given["fills"], Schema.from_json(given["schema"]))
        space, safety = ActionSpace.from_json(content["space"]), changed(Safety(), content["safety"])
        return cls(**{**content, "space": space, "inputs": inputs, "safety": safety})

    @property
    def schema(self) -> Schema:
        return self.inputs.schema

    def at(self, latent: Float[np.ndarray, "*batch latent"]) -> Trail:
        """Give a state with no history."""
        shape = (*latent.shape[:-1], 0, self.action_block, len(self.space.low))
        return Trail(latent[..., None, :], np.zeros(shape, np.float32))


@dataclass(frozen=True)
class Decision:
    actions: Float[np.ndarray, "*batch steps action"]  # the whole plan, raw; NaN for a hold that cannot be known
    status: Any  # as an agent's
    version: int
    hold: Any  # whether no plan may be followed, so that `actions` are a hold
    remaining: Any = None  # the estimated steps to the goal; None or NaN where the goal is no place


@dataclass(frozen=True)
class Receipt:
    stored: int  # those that were not there already
    surprise: Float[np.ndarray, "n"]

    @property
    def anomalies(self) -> Bool[np.ndarray, "n"]:
        return self.surprise > ANOMALOUS


class Policy(Protocol):
    @property
    def profile(self) -> Profile: ...

    def encode(self, observation: Observation) -> Trail: ...

    def ground(self, task: Grounded) -> Float[np.ndarray, "*batch width"]:
        """Give the embedding of a built-in task, which `plan` takes as its `goal`."""

    def plan(
        self,
        state: Trail,
        goal: Float[np.ndarray, "*batch latent"],
        committed: Float[np.ndarray, "*batch block action"] | None = None,
        previous: Float[np.ndarray, "*batch steps action"] | None = None,
        goal_is_whole: bool = True,
        last_action: Float[np.ndarray, "*batch action"] | None = None,
        max_change: Float[np.ndarray, "*#batch action"] | None = None,
        task: Task | None = None,
    ) -> Decision:
        """Plan from `state`, or from where the `committed` chunk will lead.

        `previous` is the last plan, from which the search starts. The plan keeps to the logged change per step, or to a
        smaller `max_change`, counting from `last_action`. `goal` is the embedding of `task`, or with none an
        observation's latent.
        """


class Service(Policy, Protocol):
    def submit(self, transitions: Transitions) -> object: ...
