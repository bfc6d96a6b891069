from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Device, Output, Overwrite, held_out_summary
from plannable.runtime.progress import Progress
from plannable.training.config import TrainConfig


@dataclass(frozen=True)
class Train(Command):
    """Train a world model, and fit it so that it plans."""

    data: Positional[tuple[Path, ...]]
    """One or more datasets."""
    out: Path
    """The model's folder."""
    training: TrainConfig = field(default_factory=TrainConfig)
    resume: bool = False
    """Continue an interrupted run. Repeat its other options."""
    overwrite: Overwrite = False
    device: Device = "auto"

    def run(self, progress: Progress) -> Output:
        from plannable.training.train import train

        model = train(
            self.data,
            self.out,
            self.training,
            resume=self.resume,
            overwrite=self.overwrite,
            device=self.device,
            progress=progress,
        )
        return {"path": str(self.out), **model.describe(), "curve": model.record["curve"]}

    def summarise(self, output: Output) -> str:
        saved = f"Trained {output['parameters']:,} parameters for {output['steps']:,} steps into {self.out}."
        return f"{saved}\n{held_out_summary(output['held_out'])}"
