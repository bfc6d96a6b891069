from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from plannable.cli.command import Command, Device, Output, Overwrite, held_out_summary
from plannable.runtime.progress import Progress


@dataclass(frozen=True)
class Demo(Command):
    """Collect, train, evaluate and write a report, all from scratch."""

    env: Positional[Literal["tworoom", "pusht", "dose"]] = "tworoom"
    out: Path = Path("plannable-demo")
    """Gets data/, model/, results.json and report.html."""
    demos: Path | None = None
    """For pusht: demonstrations to replay, as Zarr or a dataset. The last 18% supply the goals."""
    minutes: float | None = None
    """The time for training. For pusht it is 4 on a GPU and otherwise 18."""
    scale: float = 1.0
    """Multiplies the episodes, the training and the goals."""
    seed: int = 0
    overwrite: Overwrite = False
    device: Device = "auto"

    def run(self, progress: Progress) -> Output:
        from plannable.demo.running import run_demo

        return run_demo(
            self.env,
            self.out,
            self.scale,
            self.seed,
            demos=self.demos,
            minutes=self.minutes,
            overwrite=self.overwrite,
            device=self.device,
            progress=progress,
        )

    def summarise(self, output: Output) -> str:
        return "\n".join([held_out_summary(output["held_out"]), *output["summary"], f"Open {output['report']}"])
