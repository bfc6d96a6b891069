"""The client of a server: its connection, its calls, and its outbox of reports. It needs no torch."""

import atexit
import http.client
import json
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from plannable.data.episode import is_image
from plannable.data.images import fitted_size, resized
from plannable.data.transitions import Trail, Transitions
from plannable.fleet.ledger import LOCAL
from plannable.policy.interface import Decision, Profile, Receipt
from plannable.policy.stepping import ServedAgent
from plannable.runtime.errors import PlannableError, require
from plannable.service.wire import packed, unpack_object
from plannable.tasks.base import Task
from plannable.tasks.goals import Examples, Grounded, Labelled, LabelledReward, Reward, Rewarded, Sentence, Values


class Unavailable(PlannableError):
    """The server is away or overloaded, so the same request may succeed later."""


class Connection:
    """Threads may share it: each has a socket of its own."""

    def __init__(self, url: str, token: str | None, timeout: float) -> None:
        self.url = url
        self._parts = urlsplit(url)
        self._timeout = timeout
        self._own = threading.local()
        require(
            self._parts.scheme in ("http", "https") and self._parts.hostname,
            f"'{url}' is no http:// or https:// address.",
        )
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {token.strip()}"} if token else {}
        )

    def __call__(self, method: str, path: str, content: dict[str, Any] | None = None) -> Any:
        body = None if content is None else json.dumps(content, default=_plain).encode()
        try:
            status, text = self._exchange(method, self._parts.path.rstrip("/") + path, body)
            answer = json.loads(text, object_hook=unpack_object)
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise Unavailable(f"{self.url} does not answer as a plannable server ({error!r}).") from None
        if status >= 400:
            kind = Unavailable if status >= 500 or status in (408, 429) else PlannableError
            raise kind(answer["error"] if isinstance(answer, dict) and "error" in answer else f"HTTP {status}")
        return answer

    def _exchange(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        if not hasattr(self._own, "link"):
            kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
            self._own.link = kind(self._parts.netloc, timeout=self._timeout)
        link = self._own.link
        was_open = link.sock is not None
        try:
            link.request(method, path, body, self._headers)
            response = link.getresponse()
            return response.status, response.read()
        except BaseException as error:
            link.close()
            if was_open and isinstance(error, ConnectionError) and path.split("/")[-1] != "rollback":
                return self._exchange(method, path, body)  # the server may have closed an idle connection
            raise


def _plain(value: Any) -> Any:
    array = np.asarray(value.cpu() if hasattr(value, "cpu") else value)
    return array.tolist() if array.dtype.kind in "UT" or not array.ndim else packed(array)


MOST_BYTES = 256 << 20
OVERHEAD = 1024  # bytes that a report takes beside its arrays
RETRY_SECONDS, EXIT_SECONDS = 0.2, 10.0


class Outbox:
    def __init__(self, send: Callable[[Transitions], object]) -> None:
        self._send, self._changed, self._bytes = send, threading.Condition(), 0
        self._waiting: deque[Transitions] = deque()
        self._refusal: Exception | None = None
        self._sender: threading.Thread | None = None

    def put(self, transitions: Transitions) -> None:
        """It raises if an earlier report was refused for good, or if too many are waiting."""
        with self._changed:
            require(
                self._bytes < MOST_BYTES, f"{len(self._waiting):,} reports are waiting for the server, and no more fit."
            )
            self._waiting.append(transitions)
            self._bytes += _size(transitions)
            if self._sender is None:
                self._sender = threading.Thread(target=self._drain, daemon=True)
                self._sender.start()
                atexit.register(self._leave)
            self._raise_refusal()

    def flush(self, timeout: float) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: not self._waiting, timeout):
                raise Unavailable(f"{len(self._waiting):,} reports have not reached the server.")
            self._raise_refusal()

    def _raise_refusal(self) -> None:
        refusal, self._refusal = self._refusal, None
        if refusal:
            raise PlannableError(f"The server refused a report: {refusal}")

    def _drain(self) -> None:
        while True:
            try:
                self._send(self._waiting[0])
            except Unavailable:
                time.sleep(RETRY_SECONDS)
                continue
            except Exception as refusal:  # whatever it is, the reports after this one have to go on
                self._refusal = refusal
            with self._changed:
                self._bytes -= _size(self._waiting.popleft())
                if not self._waiting:
                    self._sender = None
                    atexit.unregister(self._leave)
                    self._changed.notify_all()
                    return

    def _leave(self) -> None:
        try:
            self.flush(EXIT_SECONDS)
        except PlannableError as error:
            logging.getLogger(__name__).warning("%s", error)


def _size(transitions: Transitions) -> int:
    frames = sum(x.nbytes for each in transitions.observations or () for x in each.values())
    return OVERHEAD + transitions.trails.latents.nbytes + transitions.trails.actions.nbytes + frames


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
            task is None or isinstance(task, Grounded),
            "The code of your own task cannot travel to the server. Give a built-in kind of goal, or use a Fleet.",
        )
        goal = goal.reshape(-1, goal.shape[-1])[0] if isinstance(task, Rewarded) else goal
        query = {"goal": goal, "committed": committed, "previous": previous, "goal_is_whole": goal_is_whole}
        query |= {"last_action": last_action, "max_change": max_change}
        query |= {"kind": task.kind} if isinstance(task, Grounded) else {}
        return Decision(**self._ask("/plan", state=vars(state), **query))

    def ground(self, task: Grounded) -> np.ndarray:
        """A reward function stays here. It labels the server's logbook, which takes a token that may update."""
        inputs = self.profile.inputs
        if isinstance(task, Reward) and task.function:
            task = LabelledReward(task.labels(self.logbook(task.takes()), inputs))
        query: dict[str, Any]
        match task:
            case Examples():
                query = {"examples": task.shown(inputs)}
            case Values():
                query = dict(zip(("values", "observation"), (x or None for x in task.split(inputs)), strict=True))
            case Sentence():
                query = {"sentence": task.text}
            case _:
                query = {"reward": task.rewards if isinstance(task, LabelledReward) else "logged"}
        return self._ask("/goal", **query)["goal"]

    def logbook(self, of: Labelled | None = None) -> dict[str, np.ndarray]:
        return {name: np.asarray(rows) for name, rows in self._ask("/logbook", of=of).items()}

    def agent(self, **options: Any) -> ServedAgent:
        return ServedAgent(self, **options)

    def report(self, transitions: Transitions) -> Receipt:
        """Wait until they are stored."""
        frames = [{name: _stored(x) for name, x in each.items()} for each in transitions.observations or ()]
        query: dict[str, Any] = {"encoder": transitions.encoder, "contributor": self.contributor}
        query |= {"episodes": list(transitions.episodes), "steps": transitions.steps.tolist()}
        query["observations"] = frames or None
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
    """Shrink them to the size that the ledger keeps, since a chunk of full frames may not fit in a request."""
    if not is_image(frames.shape[1:]) or (size := fitted_size(*frames.shape[1:3])) == frames.shape[1:3]:
        return frames
    return np.array([resized(frame, size) for frame in frames])
