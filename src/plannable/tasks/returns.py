"""The task of earning a reward, as a search sees it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from plannable.heads.value import Value
from plannable.model.dynamics import State
from plannable.runtime.errors import require
from plannable.tasks.base import Task
from plannable.tasks.observation import Costs, Latents
from plannable.world.world_model import WorldModel


@dataclass(frozen=True)
class Return(Task):
    """Its goal is one of the places of most value, so that the prior and routes propose plans that lead there.

    Those and all others are scored by their return alone, which depends on their start and their actions too.
    """

    value: Value
    is_place = True

    @classmethod
    def of(cls, model: WorldModel, embedding: Tensor) -> "Return":
        with torch.random.fork_rng([]):
            value = Value.new(model).eval().requires_grad_(False)
        require(embedding.shape == value.to_vector().shape, "The goal is no reward of this model. Ground it again.")
        value.take_vector(embedding)
        return cls(value)

    def charge(self, state: State, chunks: Tensor, trajectories: Latents) -> Costs:
        return -self.value(state.path(trajectories), chunks)

    def score(self, model: WorldModel, trajectories: Latents, goal: Tensor) -> Costs:
        return model.recipe.planning.homing * model.steps_between(trajectories, goal[:, None, None]).mean(-1)

    def is_met(self, model: WorldModel, summaries: Tensor, goal: Tensor) -> Tensor:
        return model.is_near(summaries, goal)
