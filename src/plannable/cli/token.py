from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Output, Overwrite
from plannable.runtime.progress import Progress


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
        from plannable.service.tokens import issue_token

        return {"name": self.name, "token": issue_token(self.tokens, self.name, self.may_update, self.overwrite)}

    def summarise(self, output: Output) -> str:
        return output["token"]
