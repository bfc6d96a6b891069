from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Output, Overwrite
from plannable.data.readers.source import ColumnChoice
from plannable.runtime.progress import Progress


@dataclass(frozen=True)
class Import(Command):
    """Import a dataset or a LeWM checkpoint."""

    source: Positional[str]
    """A Diffusion Policy Zarr folder or zip, or a LeWM checkpoint's folder or Hugging Face name."""
    out: Path
    columns: ColumnChoice = field(default_factory=ColumnChoice)
    episodes: tuple[int, int] | None = None
    """The first episode to import, and the one after the last."""
    action_block: int = 5
    """For a checkpoint: the raw actions per step that it was trained with."""
    overwrite: Overwrite = False

    def run(self, progress: Progress) -> Output:
        from plannable.data.importing import import_dataset
        from plannable.model import lewm

        if lewm.recognises(self.source):
            model = lewm.import_lewm(self.source, self.out, self.action_block, overwrite=self.overwrite)
            return {**model.describe(), "next": f"plannable fit {self.out} DATA"}
        episodes = range(*self.episodes) if self.episodes else None
        return import_dataset(
            self.source, self.out, self.columns, episodes=episodes, overwrite=self.overwrite, progress=progress
        ).describe()
