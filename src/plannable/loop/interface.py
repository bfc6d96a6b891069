"""What a fleet in this process and a server's client have in common. Nothing here needs torch."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Float

from plannable.data.episode import ActionSpace
from plannable.data.transitions import ANOMALOUS, Trail, Transitions


@dataclass(frozen=True)
class Profile:
    """What stays the same from one version of a model to the next."""

    encoder: str
    modalities: list[str]
    latent: int
    action_block: int
    history: int
    space: ActionSpace

    def at(self, latent: Float[np.ndarray, "*batch latent"]) -> Trail:
        """A state with no history."""
        shape = (*latent.shape[:-1], 0, self.action_block, len(self.space.low))
        return Trail(latent[..., None, :], np.zeros(shape, np.float32))


@dataclass(frozen=True)
class Decision:
    actions: Float[np.ndarray, "*batch steps action"]  # the whole plan, raw
    status: Any  # as an agent's
    version: int


@dataclass(frozen=True)
class Receipt:
    stored: int  # those that were not there already
    surprise: Float[np.ndarray, "n"]

    @property
    def anomalies(self) -> Bool[np.ndarray, "n"]:
        return self.surprise > ANOMALOUS


class Service(Protocol):
    @property
    def profile(self) -> Profile: ...

    def encode(self, observation: Any) -> Trail: ...

    def plan(
        self,
        state: Trail,
        goal: np.ndarray,
        committed: np.ndarray | None = None,
        previous: np.ndarray | None = None,
        goal_is_whole: bool = True,
    ) -> Decision: ...

    def submit(self, transitions: Transitions) -> object: ...
