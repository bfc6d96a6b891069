"""What agents share: observations in, one raw action out per step, and a decision after every chunk."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from plannable.model.inputs import Observation, checked_observation
from plannable.model.state import State
from plannable.model.world_model import WorldModel
from plannable.planning.costs import Cost
from plannable.planning.problem import Candidates, Problem
from plannable.planning.reporting import Reporter
from plannable.runtime.errors import require
from plannable.runtime.graphs import TensorFunction, graphed

Plans = Float[Tensor, "problems horizon chunk"]


class ChunkedPolicy:
    """Give it a batch of observations, and it drives that many environments at once."""

    surprise: Any  # of the last chunk, if it reports: a number, or for a batch an array
    _batch: torch.Size | None
    _state: State | None
    _plans: Plans | None
    _queue: list[np.ndarray]  # what remains of the chunk being followed

    def __init__(self, model: WorldModel, engine: WorldModel, seed: int, reporter: Reporter | None = None) -> None:
        """`engine` does the computing: the model itself, or its tuned copy."""
        self._reporter = reporter
        self.model, self.codec, self.decisions = model, model.codec, 0
        self._engine, self._seed = engine, seed
        self._generator = torch.Generator(model.device)
        self._encoder: TensorFunction = lambda *inputs: (engine.encoder(*inputs),)
        if model.config.encoder != "custom":  # a user's code may wait for the device
            self._encoder = graphed(self._encoder, model.device)
        self._restart(None)

    @torch.no_grad()
    def act(self, observation: Observation) -> np.ndarray:
        """The next raw action, within bounds. Call it at every step of the environment."""
        flat, batch = checked_observation(observation, self.model.config)
        require(
            self._batch is None or batch == self._batch,
            f"The agent was reset with the batch shape {tuple(self._batch or ())}, not {tuple(batch)}.",
        )
        try:
            if self._reporter:
                self._reporter.see(flat)
            self._queue = self._queue or self._next_chunk(flat, batch)
        except BaseException:  # a second try must not take this moment for the end of a chunk
            self._restart(self._batch)
            raise
        return self._queue.pop(0)

    def _next_chunk(self, flat: dict[str, Tensor], batch: torch.Size) -> list[np.ndarray]:
        latent, history = self._encode(flat), self.model.config.predictor.history
        if self._state is None or self._plans is None:
            self._state = State(latent[:, None], latent.new_zeros(len(latent), 0, self.model.config.chunk))
        else:
            if self._reporter:
                path = self._state.after(self._plans[:, 0], latent, history + 1)
                self.surprise = self._reporter.report(path).reshape(batch)[()]
            self._state = self._state.after(self._plans[:, 0], latent, history)
        self._batch, self._plans = batch, self._decide(self._state)
        self.decisions += 1
        raw = self.codec.to_raw(self._plans[:, :1]).transpose(0, 1).cpu().numpy().reshape(self.codec.block, *batch, -1)
        return list(raw[..., 0].astype(np.int64) if self.codec.space.choices else raw)

    def narrow(self, keep: Bool[np.ndarray, "problems"]) -> None:
        """Carry on with only some of a batch with one axis, such as the episodes that have not ended."""
        self._batch = torch.Size([int(keep.sum())])
        self._queue = [actions[keep] for actions in self._queue]
        if self._reporter:
            self._reporter.narrow(keep)
        if self._state is not None and self._plans is not None:
            self._state = self._state[torch.from_numpy(keep)]
            self._plans = self._plans[torch.from_numpy(keep)]

    def _decide(self, state: State) -> Plans:
        raise NotImplementedError

    def _restart(self, batch: torch.Size | None) -> None:
        self._batch, self._state, self._plans, self._queue = batch, None, None, []
        self.surprise = None
        self._generator.manual_seed(self._seed)
        if self._reporter:
            self._reporter.restart()

    def _encode(self, flat: dict[str, Tensor]) -> Float[Tensor, "problems latent"]:
        latents = self._encoder(*self._engine.prepare(flat))[0]
        require(latents.isfinite().all(), "The observation is so far out of range that its latent is NaN or infinite.")
        return latents


def problem_of(model: WorldModel, state: State, goal: Float[Tensor, "problems latent"], cost: Cost) -> Problem:
    """Candidates per rollout are enough to fill a GPU, or few enough to stay in a CPU's cache."""

    def dynamics(start: tuple[Tensor, ...], candidates: Candidates) -> Tensor:
        return model.predict(State(*start[:2]), candidates)

    rows = 16_384 if goal.is_cuda else 320 if model.config.predictor.hidden > 512 else 1024
    start, codec = (state.latents, state.actions), model.codec
    return Problem(start, goal, dynamics, cost, *codec.bounds(), codec.block, bool(codec.space.choices), rows)
