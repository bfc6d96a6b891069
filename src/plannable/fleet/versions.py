"""A model and its promoted updates. One note in the ledger says which is in use, so a kill cannot leave it unclear."""

import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plannable.fleet.ledger import Ledger
from plannable.policy.local import LocalPolicy
from plannable.runtime.errors import require
from plannable.runtime.files import MODEL, read_json, staged_folder
from plannable.world import checkpoint
from plannable.world.world_model import WorldModel

KEPT = 5  # updates on disk that can be rolled back to


@dataclass(frozen=True)
class Version:
    """A request takes one of these and keeps it, so a swap never reaches it halfway."""

    number: int  # 0 is the original
    model: WorldModel
    policy: LocalPolicy


class Versions:
    def __init__(self, base: WorldModel, source: Path, ledger: Ledger, folder: Path, options: dict[str, Any]) -> None:
        """`source` is the folder of `base`, and `options` are those of each version's policy."""
        self.base, self._source, self._ledger, self._folder, self._options = base, source, ledger, folder, options
        self._use(self.history)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The updates that are on disk, with the one in use last."""
        return self._ledger.note("versions") or []

    def promote(self, model: WorldModel, contributors: list[str]) -> None:
        number = (self._ledger.note("last_version") or 0) + 1
        while self._path(number).exists():  # which this ledger did not make
            number += 1
        self._ledger.set_note("last_version", number)
        model.record["update"] = stamp = uuid.uuid4().hex
        with staged_folder(self._path(number), MODEL) as folder:
            checkpoint.save(model, folder)
        entry = {"number": number, "stamp": stamp, "time": time.time(), "contributors": contributors}
        self._use([*self.history, entry][-KEPT:])

    def roll_back(self) -> None:
        self._use(self.history[:-1])

    def forget(self, contributor: str) -> None:
        self._use([entry for entry in self.history if contributor not in entry["contributors"]])

    def _use(self, history: list[dict[str, Any]]) -> None:
        """Switch to the last of `history`, and delete the updates that the ledger thereby retires."""
        number = history[-1]["number"] if history else 0
        require(
            not history or self._is_made_here(history[-1]),
            f"{self._ledger.path} says that {self._path(number)} is in use, but that folder is missing or holds "
            "another model. Keep a ledger together with its versions, or choose another --folder.",
        )
        model = checkpoint.load(self._path(number), self.base.device) if number else self.base
        model.schema = self.base.schema
        version = Version(number, model, LocalPolicy(model, version=number, **self._options))
        retired = [entry for entry in self.history if entry not in history]
        self._ledger.set_note("versions", history)
        self.current = version
        for entry in filter(self._is_made_here, retired):
            if not self._path(entry["number"]).samefile(self._source):
                MODEL.remove(self._path(entry["number"]))

    def _is_made_here(self, entry: dict[str, Any]) -> bool:
        """An update and its entry in the ledger share a stamp, which before format version 3 both lack."""
        path = self._path(entry["number"])
        return MODEL.describes(path) and read_json(path / MODEL.manifest)["record"].get("update") == entry.get("stamp")

    def _path(self, number: int) -> Path:
        return self._folder / f"version-{number}"
