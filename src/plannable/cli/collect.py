import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from plannable.cli.command import Command, Output, Overwrite, imported
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.progress import Progress


@dataclass(frozen=True)
class Collect(Command):
    """Log episodes from an environment."""

    env: Positional[str]
    """tworoom, maze, pusht, dose, cliff, or a Gymnasium id."""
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
        from plannable.envs.collection import collect
        from plannable.envs.registry import make_simulator
        from plannable.runtime.files import DATASET, check_free

        require(
            sum(map(bool, (self.policy, self.demos, self.explore))) < 2, "Give one of --policy, --demos and --explore."
        )
        check_free(self.out, DATASET, self.overwrite, [self.demos, self.explore])
        env: Any = self.env
        script = None
        if self.demos:
            from plannable.data.importing import logged_motion
            from plannable.envs.pusht.env import PushT
            from plannable.envs.pusht.play import Demonstrations

            require(isinstance(make_simulator(env), PushT), "--demos is for pusht.")
            env = PushT(Demonstrations.of(logged_motion(self.demos)))
        if self.explore:
            from plannable.policy.exploring import exploring
            from plannable.world.checkpoint import load

            script = exploring(load(self.explore), make_simulator(env))
        return collect(
            env,
            self.out,
            self.episodes,
            steps=self.steps,
            image_size=self.image_size,
            policy=imported("--policy", self.policy) if self.policy else None,
            script=script,
            observe=self.observe,
            options=_parsed(self.options),
            seed=self.seed,
            overwrite=self.overwrite,
            progress=progress,
        ).describe()


def _parsed(options: str) -> dict[str, Any]:
    try:
        return dict(json.loads(options))
    except (ValueError, TypeError):
        raise PlannableError(f"""--options must be a JSON object, such as '{{"g": 9.8}}', not {options}.""") from None
