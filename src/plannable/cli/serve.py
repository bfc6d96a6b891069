"""The commands of a server: serve and token."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Device, Output, Overwrite
from plannable.runtime.errors import optional_import
from plannable.runtime.progress import Progress
from plannable.service.access import Limits


@dataclass(frozen=True)
class Serve(Command):
    """Serve a model to many robots, and learn from what they report."""

    model: Positional[Path]
    port: int = 8000
    """0 takes a free one."""
    host: str = "127.0.0.1"
    """Any address but loopback needs --tokens."""
    folder: Path | None = None
    """For the ledger and the updates. By default MODEL.fleet."""
    tokens: Path | None = None
    """The file that `plannable token` writes."""
    trust: tuple[str, ...] = ()
    """Contributors whose word alone shows that the world has changed. Otherwise it takes two."""
    update_after: int | None = None
    """Update by itself after this many new transitions, if divergence persists somewhere."""
    limits: Limits = field(default_factory=Limits)
    device: Device = "auto"

    def run(self, progress: Progress) -> Output:
        server = optional_import("plannable.service.server", "serve")
        server.check_address(self.host, self.port, self.tokens)

        from plannable.fleet.fleet import Fleet

        with Fleet(self.model, self.folder, trusted=self.trust, device=self.device) as fleet:
            try:
                options = {"tokens": self.tokens, "update_after": self.update_after, "limits": self.limits}
                server.serve(fleet, self.host, self.port, ready=_announce, **options)
            except KeyboardInterrupt:  # the way to stop it
                pass
            return {
                "folder": str(fleet.folder),
                "version": fleet.versions.current.number,
                "transitions": len(fleet.ledger),
            }


def _announce(url: str) -> None:
    print(f"Serving on {url}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Token(Command):
    """Make a contributor's token for `serve`."""

    name: Positional[str]
    tokens: Path
    """The file to add it to. A server reads it when it starts."""
    may_update: bool = False
    """Also allow updating, rolling back and excluding."""
    overwrite: Overwrite = False

    def run(self, progress: Progress) -> Output:
        from plannable.service.access import issue_token

        return {"name": self.name, "token": issue_token(self.tokens, self.name, self.may_update, self.overwrite)}

    def summarise(self, output: Output) -> str:
        return output["token"]
