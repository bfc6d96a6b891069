from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Output
from plannable.runtime.progress import Progress


@dataclass(frozen=True)
class Inspect(Command):
    """Describe a source, a dataset, a model or a ledger."""

    path: Positional[Path]
    """A file, a folder or a Hugging Face name."""
    episode_column: str | None = None
    """For CSV and Parquet: the column that names each row's episode."""

    def run(self, progress: Progress) -> Output:
        from plannable.data import store
        from plannable.loop.ledger import Ledger, is_ledger

        if (self.path / store.MANIFEST).exists():
            return store.open_dataset(self.path).describe()
        if is_ledger(self.path):
            with Ledger(self.path) as ledger:
                return ledger.describe()
        if (self.path / "model.json").exists():  # by name, since its module imports torch
            from plannable.model.checkpoint import load

            return load(self.path, "cpu").describe()

        from plannable.data.importing import describe_source
        from plannable.data.readers.opening import is_checkpoint

        if is_checkpoint(self.path):
            from plannable.model.lewm import read_lewm

            return {**read_lewm(self.path).describe(), "kind": "LeWM checkpoint"}
        return describe_source(self.path, self.episode_column)
