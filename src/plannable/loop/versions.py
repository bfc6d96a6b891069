"""A model and its promoted updates. One note in the ledger says which is in use, so a kill cannot leave it unclear."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plannable.loop.ledger import Ledger
from plannable.model import checkpoint
from plannable.model.world_model import WorldModel
from plannable.planning.agent import Agent
from plannable.runtime.files import staged_folder

KEPT = 5  # updates on disk that can be rolled back to


@dataclass(frozen=True)
class Version:
    """A request takes one of these and keeps it, so a swap never reaches it halfway."""

    number: int  # 0 is the original
    model: WorldModel
    agent: Agent


class Versions:
    def __init__(self, base: WorldModel, ledger: Ledger, folder: Path, options: dict[str, Any]) -> None:
        """`options` are those of each version's agent."""
        self.base, self._ledger, self._folder, self._options = base, ledger, folder, options
        self._use(self.history)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The updates that are on disk, with the one in use last."""
        return self._ledger.note("versions") or []

    def promote(self, model: WorldModel, contributors: list[str]) -> None:
        number = (self._ledger.note("last_version") or 0) + 1
        self._ledger.set_note("last_version", number)
        with staged_folder(self._path(number)) as folder:
            checkpoint.save(model, folder)
        self._use([*self.history, {"number": number, "time": time.time(), "contributors": contributors}][-KEPT:])

    def roll_back(self) -> None:
        self._use(self.history[:-1])

    def forget(self, contributor: str) -> None:
        self._use([entry for entry in self.history if contributor not in entry["contributors"]])

    def _use(self, history: list[dict[str, Any]]) -> None:
        number = history[-1]["number"] if history else 0
        model = checkpoint.load(self._path(number), self.base.device) if number else self.base
        version = Version(number, model, Agent(model, **self._options))
        self._ledger.set_note("versions", history)
        self.current = version
        for stale in set(self._folder.glob("version-*")) - {self._path(entry["number"]) for entry in history}:
            shutil.rmtree(stale)

    def _path(self, number: int) -> Path:
        return self._folder / f"version-{number}"
