"""The agent that reaches goal observations with a model in this process."""

from dataclasses import replace
from typing import Any

import numpy as np

from plannable.data.observations import Observation
from plannable.data.transitions import Sink, Transitions
from plannable.heads.surprise import Surprise
from plannable.planning.strategies import Planning
from plannable.policy.local import LocalPolicy, as_state
from plannable.policy.stepping import SteppedAgent
from plannable.runtime.errors import required
from plannable.runtime.files import StrPath
from plannable.tasks.base import Task
from plannable.tasks.observation import Cost
from plannable.world.checkpoint import load
from plannable.world.world_model import WorldModel


class Agent(SteppedAgent):
    policy: LocalPolicy

    def __init__(
        self,
        model: WorldModel,
        cost: str | Cost | None = None,
        planner: Planning = None,
        *,
        ledger: Sink | None = None,
        keep_observations: bool = False,
        max_change: Any = None,
        rest: Any = None,
        **options: Any,
    ) -> None:
        """`ledger` is a ledger, a fleet or a client, which is told of every chunk. `options` are `LocalPolicy`'s.

        `max_change` lowers the logged limit on a command's change per step. `rest` is the relative or discrete action
        that holds still, by default zero or the choice under which the least moved in the data.
        """
        self._verifier = None if ledger is None else _Verifier(model, ledger)
        super().__init__(
            LocalPolicy(model, cost, planner, **options), self._verifier, keep_observations, max_change, rest
        )
        self.model, self.strategy = model, self.policy.strategy
        self.cost, self.cost_name = self.policy.cost, self.policy.cost_name

    @classmethod
    def load(
        cls,
        path: StrPath,
        cost: str | Cost | None = None,
        planner: Planning = None,
        *,
        device: str = "auto",
        **options: Any,
    ) -> "Agent":
        return cls(load(path, device), cost, planner, **options)

    @property
    def surprise(self) -> Any:
        """Of the last chunk that it reported: a number, or for a batch an array."""
        latest = self._verifier.latest if self._verifier else None
        return self._shaped(latest) if latest is not None and len(latest) == len(self._last) else latest

    @property
    def is_met(self) -> Any:
        """Whether the model finds the goal met at the latest decision: a boolean, or for a batch an array."""
        trail = required((self._batch is not None and self._history.trail) or None, "The agent has not decided yet.")
        summaries = as_state(self.model, trail).summary
        met = (self._task or self.policy.task).is_met(self.model, summaries, summaries.new_tensor(self._goal))
        return self._shaped(met.cpu().numpy())

    def reset(self, goal: Observation | Task) -> None:
        super().reset(goal)
        self.policy.reseed()
        if self._verifier:
            self._verifier.latest = None


class _Verifier:
    """Adds each transition's surprise on its way to the sink."""

    def __init__(self, model: WorldModel, sink: Sink) -> None:
        model.heads[Surprise]  # which raises now if the model lacks it
        self._model, self._sink = model, sink
        self.latest: np.ndarray | None = None

    def submit(self, transitions: Transitions) -> object:
        self.latest = self._model.surprise_of(as_state(self._model, transitions.trails)).cpu().numpy()
        return self._sink.submit(replace(transitions, surprise=self.latest))
