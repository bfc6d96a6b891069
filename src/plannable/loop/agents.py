"""Agents that drive one robot through a fleet or a server, and report every chunk to it. They need no torch."""

import uuid
from typing import Any

import numpy as np
from jaxtyping import Float

from plannable.data.transitions import Trail, Transitions, by_name, stacked
from plannable.loop.interface import Decision, Service
from plannable.runtime.errors import required

Chunk = Float[np.ndarray, "block action"]
Seen = dict[str, np.ndarray]


class Pursuit:
    """The way to one goal, which the ledger stores as an episode."""

    def __init__(self, service: Service, goal: Any, keep_observations: bool) -> None:
        self._service, self._keeps, self._name = service, keep_observations, uuid.uuid4().hex
        self._goal, self._step = service.encode(goal).latent, -2
        self._is_whole = len(by_name(goal, service.profile.modalities)) >= len(service.profile.modalities)
        self._trail: Trail | None = None
        self._previous: np.ndarray | None = None

    def decide(self, step: int, frames: list[Seen], done: Chunk | None, committed: Chunk | None) -> Decision:
        """`frames` end with the present. Where a step was skipped, the history begins anew."""
        service, profile = self._service, self._service.profile
        before, self._trail = self._trail, None  # until this step is through, so that a second try reports nothing
        here = service.encode(frames[-1])
        if before is not None and done is not None and step == self._step + 1:
            path = before.after(done, here.latent)
            trails = Trail(path.latents[None], path.actions[None])
            observations = [stacked(frames)] if self._keeps else None
            service.submit(Transitions(profile.encoder, [self._name], np.array([self._step]), trails, observations))
            here = path.last(profile.history)
        self._trail, self._step = here, step
        decision = service.plan(here, self._goal, committed, self._previous, self._is_whole)
        self._previous = decision.actions
        return decision


class ReportingAgent:
    def __init__(self, service: Service, keep_observations: bool) -> None:
        self.service, self.status, self._keeps = service, "idle", keep_observations
        self._pursuit: Pursuit | None = None

    def _begin(self, goal: Any) -> None:
        self._pursuit = Pursuit(self.service, goal, self._keeps)
        self.status = "idle"
        self._steps = 0
        self._frames: list[Seen] = []
        self._chunk: Chunk | None = None

    def act(self, observation: Any) -> np.ndarray:
        """The next raw action, within bounds. Call it at every step of the environment."""
        pursuit = required(self._pursuit, "The agent has no goal. Call agent.reset(goal_observation) first.")
        profile = self.service.profile
        step, within = divmod(self._steps, profile.action_block)
        frames = [*self._frames, by_name(observation, profile.modalities)] if self._keeps or not within else []
        if not within:
            self._chunk, frames = self._next_chunk(pursuit, step, frames), frames[-1:]
        assert self._chunk is not None
        self._frames = frames
        self._steps = self._steps + 1
        action = self._chunk[within].copy()
        return action[0].astype(np.int64) if profile.space.choices else action

    def _next_chunk(self, pursuit: Pursuit, step: int, frames: list[Seen]) -> Chunk:
        raise NotImplementedError


class ServedAgent(ReportingAgent):
    """It waits for each plan, as `Agent` does, which suits a simulator."""

    def __init__(self, service: Service, *, keep_observations: bool = False) -> None:
        super().__init__(service, keep_observations)

    def reset(self, goal: Any) -> None:
        self._begin(goal)

    def _next_chunk(self, pursuit: Pursuit, step: int, frames: list[Seen]) -> Chunk:
        decision = pursuit.decide(step, frames, self._chunk, None)
        self.status = decision.status
        return decision.actions[: self.service.profile.action_block]
