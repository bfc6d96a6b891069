"""Reports on their way to a server. A robot never waits for them, and they outlast a server's restart."""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from plannable.data.transitions import Transitions
from plannable.runtime.errors import PlannableError, require
from plannable.service.connection import Unavailable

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
        """Raises if an earlier report was refused for good, or if too many are waiting."""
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
