"""What one request, and all of them together, may ask of the server."""

from dataclasses import dataclass

from plannable.runtime.errors import PlannableError


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 32 << 20
    """Of one request."""
    image_pixels: int = 32_000_000
    """Of all the images of one request, once decoded."""
    batch: int = 1024
    """Observations, rollouts or transitions in one request."""
    plans: int = 64
    """Problems in one request to plan."""
    tree_nodes: int = 20_000
    queue: int = 256
    """Requests in progress. Further ones are refused at once."""
    queued_bytes: int = 256 << 20
    """Of their bodies together."""
    wait_seconds: float = 5.0
    """Work is refused if the queue before it would take longer."""


class Refusal(PlannableError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise Refusal(413, f"The request has {count:,} {what}, but the limit is {limit:,}.")


def overloaded() -> Refusal:
    return Refusal(503, "The server is overloaded. Try again shortly.")
