from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Output, Overwrite
from plannable.runtime.progress import Progress


@dataclass(frozen=True)
class Collect(Command):
    """Log episodes from an environment."""

    env: Positional[str]
    """tworoom."""
    episodes: int
    out: Path
    """The dataset's folder."""
    steps: int | None = None
    """Steps per episode, by default 100."""
    image_size: int | None = None
    """Pixels a side, up to 224. By default the size that the environment needs for training."""
    seed: int = 0
    overwrite: Overwrite = False

    def run(self, progress: Progress) -> Output:
        from plannable.envs.collection import collect

        return collect(
            self.env,
            self.out,
            self.episodes,
            steps=self.steps,
            image_size=self.image_size,
            seed=self.seed,
            overwrite=self.overwrite,
            progress=progress,
        ).describe()
