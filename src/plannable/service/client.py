"""A served model, with the methods of a local one. Arrays are NumPy's, and torch is never imported."""

import time
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from plannable.data.images import fitted_size
from plannable.data.modalities import is_image
from plannable.data.transitions import Trail, Transitions
from plannable.fleet.ledger import LOCAL
from plannable.policy.interface import Decision, Profile, Receipt
from plannable.policy.stepping import ServedAgent
from plannable.runtime.errors import require
from plannable.service.connection import Connection
from plannable.service.outbox import Outbox
from plannable.tasks.base import Task

POLL_SECONDS = 0.25


class Client:
    """Results have the fields of their local counterparts."""

    def __init__(self, url: str, token: str | None = None, *, contributor: str = LOCAL, timeout: float = 30.0) -> None:
        """On a server with tokens, reports count for the token's owner rather than for `contributor`."""
        self.contributor = contributor
        self._call = Connection(url, token, timeout)
        self._outbox = Outbox(self.report)

    @cached_property
    def profile(self) -> Profile:
        return Profile.from_json(self.describe()["profile"])

    @property
    def action_block(self) -> int:
        return self.profile.action_block

    def describe(self) -> dict[str, Any]:
        return self._call("GET", "/model")

    def encode(self, observation: Any) -> Trail:
        given = self.profile.inputs.named(observation)
        return Trail(**self._ask("/encode", observation=given))

    def observe(self, state: Trail, actions: Any, observation: Any) -> Trail:
        latent, profile = self.encode(observation).latent, self.profile
        chunk = np.asarray(actions, np.float32)
        chunk = chunk[..., None] if profile.space.choices and chunk.shape[-1:] != (1,) else chunk
        shape = (*latent.shape[:-1], profile.action_block, len(profile.space.low))
        require(
            chunk.shape in (shape, shape[-2:]) and latent.shape == state.latent.shape,
            f"observe takes one chunk of actions, {shape}, and an observation for each state.",
        )
        return state.after(np.broadcast_to(chunk, shape), latent).last(profile.history)

    def rollout(self, state: Trail, actions: Any, goal: Any = None) -> SimpleNamespace:
        """`goal` is a state or an observation. A function cannot travel to the server."""
        return SimpleNamespace(
            **self._ask("/rollout", state=vars(state), actions=np.asarray(actions), goal=self._latent(goal))
        )

    def branch(self, state: Trail, options: Any, k: int = 3, depth: int = 4, goal: Any = None) -> SimpleNamespace:
        """`options` are the raw chunks to try at every node: (options, block, A)."""
        query = {"options": np.asarray(options), "k": k, "depth": depth, "goal": self._latent(goal)}
        return SimpleNamespace(**self._ask("/branch", state=vars(state), **query))

    def similar(self, state: Trail, count: int = 5, chunks: int = 5) -> list[SimpleNamespace]:
        return [
            SimpleNamespace(**each) for each in self._ask("/similar", state=vars(state), count=count, chunks=chunks)
        ]

    def plan(
        self,
        state: Trail,
        goal: np.ndarray,
        committed: np.ndarray | None = None,
        previous: np.ndarray | None = None,
        goal_is_whole: bool = True,
        last_action: np.ndarray | None = None,
        max_change: np.ndarray | None = None,
        task: Task | None = None,
    ) -> Decision:
        require(
            task is None, "A task's code cannot travel to the server. Give an observation as the goal, or use a Fleet."
        )
        query = {"goal": goal, "committed": committed, "previous": previous, "goal_is_whole": goal_is_whole}
        query |= {"last_action": last_action, "max_change": max_change}
        return Decision(**self._ask("/plan", state=vars(state), **query))

    def agent(self, **options: Any) -> ServedAgent:
        return ServedAgent(self, **options)

    def report(self, transitions: Transitions) -> Receipt:
        """Wait until they are stored."""
        frames = [{name: _stored(x) for name, x in each.items()} for each in transitions.observations or ()]
        query = {
            "encoder": transitions.encoder,
            "episodes": list(transitions.episodes),
            "steps": transitions.steps.tolist(),
            "observations": frames or None,
            "contributor": self.contributor,
        }
        return Receipt(**self._ask("/transitions", **query, **vars(transitions.trails)))

    def submit(self, transitions: Transitions) -> None:
        """Report in the background, and again until the server has them. `flush` waits for that."""
        self._outbox.put(transitions)

    def flush(self, timeout: float = 30.0) -> None:
        self._outbox.flush(timeout)

    def priorities(self, count: int = 10) -> list[SimpleNamespace]:
        return [SimpleNamespace(**region) for region in self._call("GET", f"/priorities?count={int(count)}")]

    def update(self) -> dict[str, Any]:
        """Wait for the outcome."""
        self._call("POST", "/update")
        return self._outcome()

    def exclude(self, contributor: str) -> dict[str, Any]:
        """Wait for the outcome of rebuilding without them."""
        self._call("POST", "/exclude", {"contributor": contributor})
        return self._outcome()

    def roll_back(self) -> int:
        return self._call("POST", "/rollback")["version"]

    def _ask(self, path: str, **query: Any) -> Any:
        return self._call("POST", path, {**query, "packed": True})

    def _latent(self, goal: Any) -> np.ndarray | None:
        require(not callable(goal), "A served model takes a goal as a state or an observation, not as a function.")
        return None if goal is None else (goal if hasattr(goal, "latent") else self.encode(goal)).latent

    def _outcome(self) -> dict[str, Any]:
        while (model := self.describe())["updating"]:
            time.sleep(POLL_SECONDS)
        return {**model["last_update"], "version": model["version"]}


def _stored(frames: np.ndarray) -> np.ndarray:
    """At the size that the ledger keeps, since a chunk of full frames may not fit in a request."""
    if not is_image(frames.shape[1:]) or (size := fitted_size(*frames.shape[1:3])) == frames.shape[1:3]:
        return frames
    return np.array([Image.fromarray(frame).resize(size[::-1], Image.Resampling.BILINEAR) for frame in frames])
