"""Files from the Hugging Face hub."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plannable.runtime.errors import PlannableError, optional_import
from plannable.runtime.files import StrPath


class NotOnHub(PlannableError):
    """The hub has no such repository or file, or cannot be reached."""


class NoRevision(NotOnHub):
    """The repository is there, but not that revision of it."""


def is_hub_name(source: StrPath) -> bool:
    """Read `owner/name` or `owner/name@revision`, where no such folder as `owner` is here."""
    match = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+(@[\w./-]+)?", Path(source).as_posix())
    return match is not None and not Path(match[1]).exists()


@dataclass(frozen=True)
class Repository:
    name: str
    kind: str = "model"
    revision: str | None = None

    @classmethod
    def named(cls, source: StrPath, kind: str = "model") -> "Repository":
        name, _, revision = Path(source).as_posix().partition("@")
        return cls(name, kind, revision or None)

    def file(self, name: str) -> Path:
        with self._hub() as hub:
            return Path(hub.hf_hub_download(self.name, name, repo_type=self.kind, revision=self.revision))

    def folder(self, patterns: Sequence[str]) -> Path:
        """Download the files that match, unless they are cached."""
        with self._hub() as hub:
            options = {"repo_type": self.kind, "revision": self.revision, "allow_patterns": list(patterns)}
            return Path(hub.snapshot_download(self.name, **options))

    @contextmanager
    def _hub(self) -> Iterator[Any]:
        hub, errors = (optional_import(name, "pretrained") for name in ("huggingface_hub", "huggingface_hub.errors"))
        try:
            yield hub
        except errors.GatedRepoError:
            raise PlannableError(
                f"{self.name} is gated. Accept its terms on its page at huggingface.co, then run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise NoRevision(f"{self.name} has no revision '{self.revision}'. Name a branch, tag or commit.") from None
        except Exception as error:  # the hub's client raises errors of several HTTP libraries
            raise NotOnHub(
                f"{self.name} is no local path, and the Hugging Face hub did not provide it ({type(error).__name__}). "
                "Check the name and the connection, and for a private one run `hf auth login`."
            ) from None
