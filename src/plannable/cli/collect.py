from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Output, Overwrite
from plannable.runtime.errors import require
from plannable.runtime.progress import Progress


@dataclass(frozen=True)
class Collect(Command):
    """Log episodes from an environment."""

    env: Positional[str]
    """tworoom, maze, pusht, dose or cliff."""
    episodes: int
    out: Path
    """The dataset's folder."""
    steps: int | None = None
    """Steps per episode, by default the environment's own."""
    image_size: int | None = None
    """Pixels a side, up to 224. By default the size that the environment needs for training."""
    demos: Path | None = None
    """For pusht: demonstrations, all of which are replayed under noise beside the scripted play."""
    explore: Path | None = None
    """A model. Actions then seek what it does not know, instead of following the environment's script."""
    seed: int = 0
    overwrite: Overwrite = False

    def run(self, progress: Progress) -> Output:
        from plannable.envs.collection import collect
        from plannable.envs.registry import make_simulator

        simulator, policy = make_simulator(self.env), None
        if self.demos:
            from plannable.data.importing import logged_motion
            from plannable.envs.pusht.env import PushT
            from plannable.envs.pusht.play import Demonstrations

            require(isinstance(simulator, PushT) and not self.explore, "--demos is for pusht, without --explore.")
            simulator = PushT(Demonstrations.of(logged_motion(self.demos)))
        if self.explore:
            from plannable.model.checkpoint import load
            from plannable.planning.exploring import exploring

            policy = exploring(load(self.explore), simulator)
        return collect(
            simulator,
            self.out,
            self.episodes,
            steps=self.steps,
            image_size=self.image_size,
            policy=policy,
            seed=self.seed,
            overwrite=self.overwrite,
            progress=progress,
        ).describe()
