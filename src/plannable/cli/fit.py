from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Device, Output, held_out_summary
from plannable.runtime.progress import Progress
from plannable.training.config import FitConfig


@dataclass(frozen=True)
class Fit(Command):
    """Fit what planning needs to a frozen model."""

    model: Positional[Path]
    data: Positional[tuple[Path, ...]]
    """One or more datasets."""
    fitting: FitConfig = field(default_factory=FitConfig)
    device: Device = "auto"

    def run(self, progress: Progress) -> Output:
        from plannable.training.fit import fit

        return fit(self.model, self.data, self.fitting, device=self.device, progress=progress).describe()

    def summarise(self, output: Output) -> str:
        return f"Fitted {', '.join(output['fitted'])}.\n{held_out_summary(output['held_out'])}"
