"""Who may use a server, and how much they may ask. The file of tokens holds digests only, so a token is shown once."""

import hashlib
import secrets
from dataclasses import dataclass
from pathlib import Path

from plannable.fleet.ledger import check_names
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.files import exclusive, read_json, write_json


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


@dataclass(frozen=True)
class Member:
    name: str | None  # None on a server with no tokens, where reports name their own contributor
    may_update: bool


def digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def issue_token(path: Path, name: str, may_update: bool = False, overwrite: bool = False) -> str:
    check_names([name])
    token = secrets.token_urlsafe(32)
    with exclusive(path):
        members = read_members(path) if path.exists() else {}
        others = {key: member for key, member in members.items() if member.name != name}
        require(
            overwrite or others == members, f"'{name}' already has a token in {path}. Pass --overwrite to replace it."
        )
        others[digest(token)] = Member(name, may_update)
        write_json(path, {str(m.name): {"sha256": key, "may_update": m.may_update} for key, m in others.items()})
    return token


def read_members(path: Path) -> dict[str, Member]:
    """Give them by the digest of their tokens."""
    try:
        return {entry["sha256"]: Member(name, entry["may_update"] is True) for name, entry in read_json(path).items()}
    except KeyError, TypeError:
        raise PlannableError(f"{path} is not a file of tokens. Make one with `plannable token`.") from None
