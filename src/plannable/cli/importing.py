from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Output, Overwrite
from plannable.data.readers.source import ColumnChoice
from plannable.runtime.progress import Progress


@dataclass(frozen=True)
class Import(Command):
    """Import a dataset."""

    source: Positional[str]
    """A Diffusion Policy Zarr folder or zip."""
    out: Path
    columns: ColumnChoice = field(default_factory=ColumnChoice)
    episodes: tuple[int, int] | None = None
    """The first episode to import, and the one after the last."""
    overwrite: Overwrite = False

    def run(self, progress: Progress) -> Output:
        from plannable.data.importing import import_dataset

        episodes = range(*self.episodes) if self.episodes else None
        return import_dataset(
            self.source, self.out, self.columns, episodes=episodes, overwrite=self.overwrite, progress=progress
        ).describe()
