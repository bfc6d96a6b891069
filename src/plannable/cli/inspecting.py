from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Output
from plannable.runtime.progress import Progress


@dataclass(frozen=True)
class Inspect(Command):
    """Describe a source, a dataset or a model."""

    path: Positional[Path]

    def run(self, progress: Progress) -> Output:
        from plannable.data import store

        if (self.path / store.MANIFEST).exists():
            return store.open_dataset(self.path).describe()

        from plannable.data.importing import describe_source
        from plannable.model import checkpoint, lewm

        if (self.path / checkpoint.MANIFEST).exists():
            return checkpoint.load(self.path, "cpu").describe()
        if self.path.exists() and lewm.recognises(self.path):
            return {**lewm.read_lewm(self.path).describe(), "kind": "LeWM checkpoint"}
        return describe_source(self.path)
