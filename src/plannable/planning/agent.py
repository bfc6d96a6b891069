"""The agent: observations in, one raw action out per step, replanning after every chunk."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from plannable.model.checkpoint import load
from plannable.model.inputs import Observation, checked_observation
from plannable.model.state import State
from plannable.model.tuned import tuned
from plannable.model.world_model import WorldModel
from plannable.planning.costs import Cost, default_cost, make_cost
from plannable.planning.planners import make_planner
from plannable.planning.problem import Planner, Problem
from plannable.planning.sampling import SamplingPlanner
from plannable.runtime.errors import require
from plannable.runtime.files import StrPath
from plannable.runtime.graphs import graphed


class Agent:
    """Give it a batch of goals and of observations, and it drives that many environments at once."""

    def __init__(
        self,
        model: WorldModel,
        cost: str | Cost | None = None,
        planner: str | Planner | None = None,
        *,
        warm_start: bool = True,
        fast: bool = True,
        compile: bool = True,
        seed: int = 0,
    ) -> None:
        """`warm_start` begins each search from the rest of the last plan.

        `fast=False` keeps to the plain float32 model, and `compile=False` to the fast one without a compiler.
        """
        self.model, self.codec = model, model.codec
        self.planner, self.warm_start, self._seed = make_planner(planner), warm_start, seed
        sampling = isinstance(self.planner, SamplingPlanner)  # other planners may need gradients
        self._fast = tuned(model, compile) if fast and sampling else model
        cost = cost or default_cost(model)
        self.cost_name = cost if isinstance(cost, str) else "custom"
        self.cost = make_cost(cost, self._fast) if isinstance(cost, str) else cost
        self._generator = torch.Generator(model.device).manual_seed(seed)
        self._encode = graphed(lambda *inputs: (self._fast.encoder(*inputs),), model.device)
        # A user's callables may wait for the device, which a CUDA graph cannot hold.
        capturable = isinstance(cost, str) and sampling
        self._search = graphed(self._plan, model.device, self._generator) if capturable else self._plan
        self._goal: Tensor | None = None
        self._state: State | None = None
        self._plan_ahead: Tensor | None = None
        self._batch = torch.Size()
        self._queue: list[np.ndarray] = []
        self.decisions = 0

    @classmethod
    def load(
        cls,
        path: StrPath,
        cost: str | Cost | None = None,
        planner: str | Planner | None = None,
        *,
        device: str = "auto",
        **options: Any,
    ) -> "Agent":
        return cls(load(path, device), cost, planner, **options)

    @torch.no_grad()
    def reset(self, goal: Observation) -> None:
        """Forget the past, and head for the observation `goal`."""
        prepared, self._batch = self._fast.prepare(goal)
        (self._goal,) = self._encode(*prepared)
        self._state, self._plan_ahead, self._queue = None, None, []
        self._generator.manual_seed(self._seed)

    @torch.no_grad()
    def act(self, observation: Observation) -> np.ndarray:
        """The next raw action, within bounds. Call it at every step of the environment."""
        require(self._goal is not None, "The agent has no goal. Call agent.reset(goal_observation) first.")
        _, batch = checked_observation(observation, self.model.config.modalities)
        require(batch == self._batch, f"The goal has the batch shape {tuple(self._batch)}, not {tuple(batch)}.")
        if not self._queue:
            raw = self.codec.to_raw(self._decide(observation)[:, :1]).transpose(0, 1).cpu().numpy()
            raw = raw.reshape(len(raw), *batch, -1)
            self._queue = list(raw[..., 0].astype(np.int64) if self.codec.space.choices else raw)
        return self._queue.pop(0)

    def _decide(self, observation: Observation) -> Float[Tensor, "problems horizon chunk"]:
        assert self._goal is not None
        (latent,) = self._encode(*self._fast.prepare(observation)[0])
        guess = latent.new_zeros(len(latent), self.planner.horizon, self.codec.block * self.codec.space.width)
        if self._state is None or self._plan_ahead is None:
            self._state = State(latent[:, None], guess[:, :0])
        else:
            self._state = self._state.after(self._plan_ahead[:, 0], latent, self.model.config.predictor.history)
            if self.warm_start:
                guess[:, :-1] = self._plan_ahead[:, 1:]
        (self._plan_ahead,) = self._search(self._state.latents, self._state.actions, self._goal, guess)
        self.decisions += 1
        return self._plan_ahead

    def _plan(self, latents: Tensor, actions: Tensor, goal: Tensor, guess: Tensor) -> tuple[Tensor, ...]:
        problem = Problem(
            (latents, actions),
            goal,
            lambda start, chunks: self._fast.predict(State(*start), chunks),
            self.cost,
            *self.codec.bounds(),
            self.codec.block,
            discrete=bool(self.codec.space.choices),
            rows=rows_at_once(self.model),
        )
        return (self.planner.plan(problem, self._generator, guess).actions,)


def rows_at_once(model: WorldModel) -> int:
    """Candidates per rollout: enough to fill a GPU, or few enough to stay in a CPU's cache."""
    if model.device.type == "cuda":
        return 16_384
    return 320 if model.config.predictor.hidden > 512 else 1024
