"""The commands that make and measure a model: train, fit and eval."""

from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from plannable.cli.command import Command, Device, Output, Overwrite, fitted_summary, imported, parsed_goal
from plannable.runtime.errors import require, required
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
        return f"{saved}\n{fitted_summary(output)}"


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
        return f"Fitted {', '.join(output['fitted'])}.\n{fitted_summary(output)}"


@dataclass(frozen=True)
class Evaluate(Command):
    """Measure how often the agent reaches a suite's goals, or with no --env compare it with the log in --data."""

    model: Positional[Path]
    env: str | None = None
    """tworoom, maze, pusht, cube, dose, cliff, or a Gymnasium id."""
    suite: str | None = None
    """detour or hard for tworoom, far for maze, edge for cliff, or goN (such as go50) for any."""
    task: tuple[str, ...] = ()
    """In place of a suite: a sentence, pictures or their folder, NAME=VALUE ..., reward, or reward MODULE:FUNCTION."""
    success: str | None = None
    """With --task: MODULE:FUNCTION, which says whether a true state is a success. By default the environment does."""
    steps: int | None = None
    """With --task: the length of an episode, by default the environment's own."""
    cost: str | None = None
    """reach, latent, closest, trm, hybrid, task, trm_shuffled, trm_short, hybrid_shuffled or oracle."""
    planner: str | None = None
    """auto, cem, lookahead, guided, hierarchical, guided_hierarchical, prior, icem, mppi, mcts, gradient,
    gauss_newton."""
    risk: float | None = None
    """Score plans by this worst share of their sampled futures, such as 0.25."""
    goals: int | None = None
    """By default 200 with no --env and for goN on a built-in one, and otherwise 100."""
    data: Path | None = None
    """A dataset with unseen episodes. For goN, it or a source gives the goals in place of scripted episodes."""
    ahead: int | None = None
    """With no --env: the steps from each start to its goal. By default 1.5 s, or 45 steps."""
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
        from plannable.evaluation.offline import evaluate_offline
        from plannable.runtime.files import check_no_file, write_json

        if self.out:
            check_no_file(self.out, self.overwrite, [self.model, self.data])
        episodes = range(*self.episodes) if self.episodes else None
        given: Output = self.given("cost planner seed device")
        given |= {"episodes": episodes, "progress": progress}
        if self.env:
            require(self.ahead is None, "--ahead is for a comparison with a log. With --env, use --suite goN.")
            require(self.suite or self.task, "--env needs --suite, such as go50, or --task.")
            given |= {"task": parsed_goal(self.task), "success": self.success and imported("--success", self.success)}
            output = evaluate(
                self.model, self.env, self.suite, **given, **self.given("risk data goals steps")
            ).to_json()
        else:
            data = required(self.data, "Give --data to compare the agent with a log, or --env and --suite to run it.")
            require(self.suite is self.risk is None, "--suite and --risk need --env.")
            require(not self.task and self.success is self.steps is None, "--task, --success and --steps need --env.")
            given |= {} if self.goals is None else {"goals": self.goals}
            output = evaluate_offline(self.model, data, ahead=self.ahead, **given).summary
        if self.out:
            write_json(self.out, output)
        return output

    def summarise(self, output: Output) -> str:
        from plannable.evaluation.runner import Estimate
        from plannable.evaluation.verdict import sentences, table

        if not self.env:
            rows = table(output)
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            return "\n".join(
                [*sentences(output), "", *("  ".join(map(str.ljust, row, widths, strict=True)) for row in rows)]
            )
        if self.task:
            lines = [f"{output['episodes']} episodes of up to {output['steps']} steps, with 95% intervals:"]
            for name, row in {"agent": output, **output["baselines"]}.items():
                figures = [f"{key} {Estimate(**row[key])}" for key in ("success", "terminated") if row.get(key)]
                mean = (
                    ["return {value:.4g} ({low:.4g} to {high:.4g})".format(**row["return"])] if "return" in row else []
                )
                lines.append(f"  {name:12} {', '.join(mean + figures)}")
            return "\n".join(lines)
        lines = [f"Success on {output['goals']} goals of {self.suite} (seed {self.seed}), with 95% intervals:"]
        for name, row in {output["cost"]: output, **output["baselines"]}.items():
            gain = f", paired gain {Estimate(**row['paired_gain'])}" if "paired_gain" in row else ""
            lines.append(f"  {name:12} {Estimate(row['success_rate'], *row['interval'])}{gain}")
        return "\n".join(lines)
