"""The commands that end in a report: audit and demo."""

import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from plannable.cli.command import Command, Device, Output, Overwrite, held_out_summary, imported
from plannable.runtime.progress import Progress


@dataclass(frozen=True)
class Audit(Command):
    """Find out why a model plans badly."""

    model: Positional[Path]
    data: Positional[tuple[Path, ...]]
    """One or more datasets, with episodes that the model did not train on."""
    out: Path | None = None
    """The HTML report."""
    env: str | None = None
    """A simulator, to rank candidates by what they really do and to close the loop."""
    suite: str | None = None
    """Of --env. By default its first, or go50."""
    cost: str | None = None
    """The cost to judge. By default the model's own."""
    chart: str | None = None
    """MODULE:FUNCTION, for whatever your code does to latents between the model and the planner."""
    strict: bool = False
    """Exit with status 3 if a check fails."""
    seed: int = 0
    overwrite: Overwrite = False
    device: Device = "auto"

    def run(self, progress: Progress) -> Output:
        from plannable.audit.running import run_audit
        from plannable.runtime.files import check_no_file

        if self.out:
            check_no_file(self.out, self.overwrite, [self.model, *self.data])
        given = self.given("env suite cost seed device")
        chart = imported("--chart", self.chart) if self.chart else None
        audit = run_audit(self.model, self.data, chart=chart, progress=progress, **given)
        if self.out:
            from plannable.report.audit import write_audit

            write_audit(audit, self.out, overwrite=self.overwrite)
        return {"report": self.out and str(self.out), **audit.to_json()}

    def summarise(self, output: Output) -> str:
        lines = []
        for finding in output["findings"]:
            notes = (
                finding["summary"],
                finding["assumes"] and f"Assumes {finding['assumes']}.",
                finding["fix"] and f"Fix: {finding['fix']}",
            )
            lines.append(f"{finding['badge'].upper():8}{finding['check']} ({finding['evidence']})")
            lines += [
                textwrap.fill(note, 100, initial_indent=" " * 8, subsequent_indent=" " * 8) for note in notes if note
            ]
        return "\n".join(lines + [f"Open {self.out}"] * bool(self.out))

    def status(self, output: Output) -> int:
        return 3 if self.strict and output["failed"] else 0


@dataclass(frozen=True)
class Demo(Command):
    """Collect, train, evaluate and write a report, all from scratch."""

    env: Positional[Literal["tworoom", "pusht", "cube", "dose"]] = "tworoom"
    out: Path = Path("plannable-demo")
    """Gets data/, model/, results.json and report.html."""
    demos: Path | None = None
    """For pusht: demonstrations to replay, as Zarr or a dataset. The last 18% supply the goals."""
    minutes: float | None = None
    """The time for training. On a GPU it is 4 for pusht and cube, and otherwise 18 and 20."""
    scale: float = 1.0
    """Multiplies the episodes, the training and the goals."""
    seed: int = 0
    overwrite: Overwrite = False
    device: Device = "auto"

    def run(self, progress: Progress) -> Output:
        from plannable.demo.running import run_demo

        given = self.given("demos minutes overwrite device")
        return run_demo(self.env, self.out, self.scale, self.seed, progress=progress, **given)

    def summarise(self, output: Output) -> str:
        return "\n".join([held_out_summary(output["held_out"]), *output["summary"], f"Open {output['report']}"])
