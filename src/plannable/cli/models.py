"""The commands that make and measure a model: train, fit and eval."""

from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Device, Output, Overwrite, held_out_summary
from plannable.runtime.progress import Progress
from plannable.training.config import FitConfig, TrainConfig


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

        given = self.given("resume overwrite device")
        model = train(self.data, self.out, self.training, progress=progress, **given)
        return {"path": str(self.out), **model.describe(), "curve": model.record["curve"]}

    def summarise(self, output: Output) -> str:
        saved = f"Trained {output['parameters']:,} parameters for {output['steps']:,} steps into {self.out}."
        return f"{saved}\n{held_out_summary(output['held_out'])}"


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


@dataclass(frozen=True)
class Evaluate(Command):
    """Measure how often the agent reaches a suite's goals."""

    model: Positional[Path]
    env: str
    """tworoom, maze, pusht, cube, dose, cliff, or a Gymnasium id."""
    suite: str
    """detour or hard for tworoom, far for maze, edge for cliff, or goN (such as go50) for any."""
    cost: str | None = None
    """reach, latent, closest, trm, hybrid, task, trm_shuffled, trm_short, hybrid_shuffled or oracle."""
    planner: str | None = None
    """cem, lookahead, guided, hierarchical, guided_hierarchical, prior, icem, mppi, mcts, gradient or gauss_newton."""
    risk: float | None = None
    """Score plans by this worst share of their sampled futures, such as 0.25."""
    goals: int | None = None
    """By default 200 for goN on a built-in environment, and otherwise 100."""
    data: Path | None = None
    """For goN: the dataset or source whose states give the goals. By default, fresh scripted episodes."""
    episodes: tuple[int, int] | None = None
    """The first episode of --data to use, and the one after the last."""
    seed: int = 0
    """Picks the goals."""
    out: Path | None = None
    """Save the result and its suite to this JSON file."""
    overwrite: Overwrite = False
    device: Device = "auto"

    def run(self, progress: Progress) -> Output:
        from plannable.evaluation.evaluate import evaluate
        from plannable.runtime.files import check_no_file, write_json

        if self.out:
            check_no_file(self.out, self.overwrite, [self.model, self.data])
        given = self.given("cost planner risk data goals seed device")
        episodes = range(*self.episodes) if self.episodes else None
        output = evaluate(self.model, self.env, self.suite, episodes=episodes, progress=progress, **given).to_json()
        if self.out:
            write_json(self.out, output)
        return output

    def summarise(self, output: Output) -> str:
        from plannable.evaluation.runner import Estimate

        lines = [f"Success on {output['goals']} goals of {self.suite} (seed {self.seed}), with 95% intervals:"]
        for name, row in {output["cost"]: output, **output["baselines"]}.items():
            gain = f", paired gain {Estimate(**row['paired_gain'])}" if "paired_gain" in row else ""
            lines.append(f"  {name:12} {Estimate(row['success_rate'], *row['interval'])}{gain}")
        return "\n".join(lines)
