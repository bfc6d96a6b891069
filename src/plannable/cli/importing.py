from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Output, Overwrite, described, outline
from plannable.data.choice import ColumnChoice
from plannable.data.schema import Declared, Schema
from plannable.runtime.errors import require
from plannable.runtime.progress import Progress

TIMING = {
    "sorted": "Sorted the rows of {:,} episode(s) by their clock.",
    "gaps": "Split episodes at {:,} gap(s) or restart(s) of their clock. To keep them whole, pass --clock none.",
    "resampled": "Left out frames of {:,} episode(s), to bring them to the common rate.",
    "single_frames": "Left out {:,} episode(s) of one frame, which hold no transition.",
}


@dataclass(frozen=True)
class Import(Command):
    """Import a dataset or a LeWM checkpoint."""

    source: Positional[str]
    """A file, a folder or a Hugging Face name, which may end in @REVISION. Its format is recognised."""
    out: Path
    columns: ColumnChoice = field(default_factory=ColumnChoice)
    declared: Declared = field(default_factory=Declared)
    episodes: tuple[int, int] | None = None
    """The first episode to import, and the one after the last."""
    skip_damaged: bool = False
    """Import the intact episodes, and list the others."""
    action_block: int = 5
    """For a checkpoint: the raw actions per step that it was trained with."""
    overwrite: Overwrite = False

    def run(self, progress: Progress) -> Output:
        from plannable.data.importing import import_dataset
        from plannable.data.readers.opening import is_checkpoint
        from plannable.loop.ledger import Ledger, is_ledger

        if is_ledger(self.source):
            require(
                self.columns == ColumnChoice() and not self.episodes,
                "A ledger is imported whole, with no choice of columns.",
            )
            with Ledger(self.source) as ledger:
                return ledger.to_dataset(self.out, declared=self.declared, overwrite=self.overwrite).describe()
        if is_checkpoint(self.source):
            from plannable.model.lewm import import_lewm

            model = import_lewm(self.source, self.out, self.action_block, overwrite=self.overwrite)
            return {**model.describe(), "next": f"plannable fit {self.out} DATA"}
        return import_dataset(
            self.source,
            self.out,
            self.columns,
            self.declared,
            episodes=range(*self.episodes) if self.episodes else None,
            skip_damaged=self.skip_damaged,
            overwrite=self.overwrite,
            progress=progress,
        ).describe()

    def summarise(self, output: Output) -> str:
        if "columns" not in output.get("origin", {}):
            return described(output)
        origin = output["origin"]
        seen = (
            f"{name} ({output['kinds'][name]}, {' × '.join(map(str, row))})"
            for name, row in output["observations"].items()
        )
        choices = {"observed": list(seen), **origin["columns"], "unused columns": origin["unused_columns"]}
        lines = [
            f"Imported {output['episodes']:,} episodes and {output['frames']:,} frames of {origin['format']}.",
            outline({"columns" if name == "observe" else name: value for name, value in choices.items()}, "  "),
            Schema.from_json(output["schema"]).summary(),
            "If any of that is wrong, import again with --rate, --action-kind, --target-of or --max-change.",
            *(sentence.format(origin["timing"][name]) for name, sentence in TIMING.items() if origin["timing"][name]),
            origin["alignment"]["message"],
            *(f"Skipped: {fault}" for fault in origin["skipped"]),
        ]
        return "\n".join(lines)
