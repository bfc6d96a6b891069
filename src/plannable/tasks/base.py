"""The interface of a task. It needs no torch, so that a client can import it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from jaxtyping import Float

from plannable.data.observations import Observation

if TYPE_CHECKING:
    from torch import Tensor

    from plannable.world.world_model import WorldModel

Embed = Callable[[Observation], Float[np.ndarray, "*batch latent"]]


class Task(ABC):
    """What an agent is asked to achieve. Subclass it, and pass an instance to `agent.reset`."""

    is_place: ClassVar[bool] = False  # whether its embedding is a latent, towards which routes and the prior can lead

    def embed(self, embed: Embed) -> Float[np.ndarray, "*batch width"]:
        """Give the vector that the other methods get as `goal`. Leading axes make a batch of environments."""
        return np.zeros(0, np.float32)

    @abstractmethod
    def score(self, model: "WorldModel", trajectories: "Tensor", goal: "Tensor") -> "Tensor":
        """Map trajectories (problems, samples, chunks, latent) and goals (problems, width) to costs (problems,
        samples).
        """

    @abstractmethod
    def is_met(self, model: "WorldModel", summaries: "Tensor", goal: "Tensor") -> "Tensor":
        """Say for each of the states (problems, latent) whether it achieves its goal."""
