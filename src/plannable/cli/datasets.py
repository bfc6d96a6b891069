"""The commands that read and write data: collect, import, export and inspect."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from plannable.cli.command import Command, Output, Overwrite, described, imported, outline
from plannable.data.choice import ColumnChoice
from plannable.data.schema import Declared, Schema
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.progress import Progress


@dataclass(frozen=True)
class Collect(Command):
    """Log episodes from an environment."""

    env: Positional[str]
    """tworoom, maze, pusht, cube, dose, cliff, or a Gymnasium id."""
    episodes: int
    out: Path
    """The dataset's folder."""
    steps: int | None = None
    """Steps per episode, by default the environment's own."""
    image_size: int | None = None
    """Pixels a side, up to 224. By default the size that the environment needs for training."""
    observe: Literal["pixels", "vector", "both"] | None = None
    """For a Gymnasium id. By default pixels, if it renders."""
    options: str = "{}"
    """For a Gymnasium id: the arguments of gymnasium.make, as JSON."""
    policy: str | None = None
    """MODULE:FUNCTION, from an observation to an action. The module may lie in the current folder."""
    demos: Path | None = None
    """For pusht: demonstrations, all of which are replayed under noise beside the scripted play."""
    explore: Path | None = None
    """For a built-in environment: a model. Actions then seek what it does not know, instead of following a script."""
    seed: int = 0
    overwrite: Overwrite = False

    def run(self, progress: Progress) -> Output:
        from plannable.envs.collection import collect, make_simulator
        from plannable.runtime.files import DATASET, check_free

        require(
            sum(map(bool, (self.policy, self.demos, self.explore))) < 2, "Give one of --policy, --demos and --explore."
        )
        check_free(self.out, DATASET, self.overwrite, [self.demos, self.explore])
        env: Any = self.env
        script = None
        if self.demos:
            from plannable.data.importing import logged_motion
            from plannable.envs.pusht.env import Demonstrations, PushT

            require(isinstance(make_simulator(env), PushT), "--demos is for pusht.")
            env = PushT(Demonstrations.of(logged_motion(self.demos)))
        if self.explore:
            from plannable.policy.agent import exploring
            from plannable.world.checkpoint import load

            script = exploring(load(self.explore), make_simulator(env))
        given = self.given("steps image_size observe seed overwrite")
        given.update(options=_parsed(self.options), policy=self.policy and imported("--policy", self.policy))
        return collect(env, self.out, self.episodes, script=script, progress=progress, **given).describe()


def _parsed(options: str) -> dict[str, Any]:
    try:
        return dict(json.loads(options))
    except ValueError, TypeError:
        raise PlannableError(f"""--options must be a JSON object, such as '{{"g": 9.8}}', not {options}.""") from None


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
        from plannable.fleet.ledger import Ledger, is_ledger

        if is_ledger(self.source):
            require(
                self.columns == ColumnChoice() and not self.episodes,
                "A ledger is imported whole, with no choice of columns.",
            )
            with Ledger(self.source) as ledger:
                return ledger.to_dataset(self.out, declared=self.declared, overwrite=self.overwrite).describe()
        if is_checkpoint(self.source):
            from plannable.world.lewm import import_lewm

            model = import_lewm(self.source, self.out, self.action_block, overwrite=self.overwrite)
            return {**model.describe(), "next": f"plannable fit {self.out} DATA"}
        given = self.given("skip_damaged overwrite")
        return import_dataset(
            self.source,
            self.out,
            self.columns,
            self.declared,
            episodes=range(*self.episodes) if self.episodes else None,
            progress=progress,
            **given,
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
            *(
                f"Left out '{name}' in {count:,} episode(s), where it has gaps or faults."
                for name, count in origin["unreadable"].items()
                if count
            ),
            origin["alignment"]["message"],
            *(f"Skipped: {fault}" for fault in origin["skipped"]),
        ]
        return "\n".join(lines)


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


@dataclass(frozen=True)
class Inspect(Command):
    """Describe a source, a dataset, a model or a ledger."""

    path: Positional[Path]
    """A file, a folder or a Hugging Face name."""
    episode_column: str | None = None
    """For CSV and Parquet: the column that names each row's episode."""

    def run(self, progress: Progress) -> Output:
        from plannable.data import store
        from plannable.fleet.ledger import Ledger, is_ledger

        if (self.path / store.MANIFEST).exists():
            return store.open_dataset(self.path).describe()
        if is_ledger(self.path):
            with Ledger(self.path) as ledger:
                return ledger.describe()
        if (self.path / "model.json").exists():  # by name, since its module imports torch
            from plannable.world.checkpoint import load

            return load(self.path, "cpu").describe()

        from plannable.data.importing import describe_source
        from plannable.data.readers.opening import is_checkpoint

        if is_checkpoint(self.path):
            from plannable.world.lewm import read_lewm

            return {**read_lewm(self.path).describe(), "kind": "LeWM checkpoint"}
        return describe_source(self.path, self.episode_column)
