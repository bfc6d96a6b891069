from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Output, Overwrite
from plannable.runtime.progress import Progress


@dataclass(frozen=True)
class Export(Command):
    """Write a dataset as stable-worldmodel's HDF5."""

    data: Positional[Path]
    out: Path
    """The .h5 file."""
    overwrite: Overwrite = False

    def run(self, progress: Progress) -> Output:
        from plannable.data.exporting import export_dataset

        return export_dataset(self.data, self.out, overwrite=self.overwrite, progress=progress)
