"""Every GPU figure: `python -m benchmarks.gpu --demos pusht.zarr`. Each device path gets a smoke test first.

Every part has a process of its own, since a fault in CUDA spoils the rest of one. The timings need the peer.
"""

import importlib
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro

import plannable
from benchmarks.safety import servo_episodes
from benchmarks.timing import DEVICE, SCRATCH, hardware, header, row, show
from plannable.demo import running
from plannable.model.recipe import STRATEGIES

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"


def trained(data, name, **options):
    model = plannable.train(data, SCRATCH / name, plannable.TrainConfig(**{"steps": 40} | options))
    assert model.device.type == DEVICE.type
    return model


def drive(agent, episode, goal=None):
    """Four decisions get past the warm-up, to a graph's capture and its replay."""
    frames = [{name: x[step] for name, x in episode.observations.items()} for step in range(episode.frames)]
    agent.reset(frames[-1] if goal is None else goal)
    assert all(np.isfinite(agent.act(frame)).all() for frame in frames[:20])


def room():
    return plannable.collect("tworoom", SCRATCH / "room", 40, steps=60)


def planners():
    model = trained(data := room(), "model")
    for options in (
        *({"planner": name} for name in STRATEGIES),
        {"risk": 0.25},
        {"constraint": lambda z: z[..., 0] > 9},
    ):
        drive(plannable.Agent(model, **options), data[0])
    drive(plannable.Explorer(model), data[0])
    drive(plannable.Agent.load(SCRATCH / "model", device="cpu"), data[0])  # which the guard checks


def tasks():
    episodes = [replace(x, task=f"task {i % 2}", rewards=x.state[1:, 0]) for i, x in enumerate(room())]
    agent = plannable.Agent(trained(plannable.write_dataset(episodes, SCRATCH / "told", quiet=True), "model"))
    examples, rewards = plannable.Examples(episodes[1].observations["pixels"][-4:]), plannable.Reward(lambda s: s[1])
    for goal in (examples, {"state": [50, np.nan]}, "task 1", plannable.Reward(), rewards):
        drive(agent, episodes[0], goal)


def arm():
    """Absolute targets, with a camera and sensors."""
    logged = zip(servo_episodes(40, 60, np.random.default_rng(0)), room(), strict=False)
    episodes = [replace(x, observations=x.observations | film.observations) for x, film in logged]
    model = trained(data := plannable.write_dataset(episodes, SCRATCH / "arm", rate=30, quiet=True), "model")
    drive(plannable.Agent(model), data[0])
    model.forecast(model.encode({name: x[0] for name, x in data[0].observations.items()}), data[0].actions[:10])
    plannable.write_audit(plannable.run_audit(model, data), SCRATCH / "report.html")


def fleet():
    trained(data := room(), "model")
    with plannable.Fleet(SCRATCH / "model") as served:
        agent = plannable.ServedAgent(served)
        for episode in data:
            drive(agent, episode)
        served.update(steps=30)
        drive(agent, data[0])


def discrete():
    data = plannable.collect("CartPole-v1", SCRATCH / "pole", 200, observe="vector")
    assert plannable.evaluate(trained(data, "model"), "CartPole-v1", task=plannable.Reward(), goals=4).mean_return


def presets():
    data = room()
    for preset in ("pldm", "lewm"):
        drive(plannable.Agent(trained(data, preset, preset=preset, steps=8, batch=8), compile=False), data[0])


def released():
    """Models that a CPU trained."""
    for folder in sorted(FIXTURES.glob("v*")):
        agent, episode = plannable.Agent.load(folder / "model"), plannable.open_dataset(folder / "data")[0]
        drive(agent, episode)


def pusht(demos):
    began, setup = time.monotonic(), running.DEMOS["pusht"][0](DEVICE, 1.0, demos)
    data = plannable.collect(setup.simulator, SCRATCH / "data", setup.episodes)
    model, taken = plannable.train(data, SCRATCH / "model", setup.training), time.monotonic() - began
    header("Collection and training", *running.SUITES)
    goals = {"data": demos, "episodes": running.goal_episodes(demos)}
    row(show(taken), *(plannable.evaluate(model, "pusht", suite, **goals).success for suite in running.SUITES))


SMOKE = {x.__name__: x for x in (planners, tasks, arm, fleet, discrete, presets, released)}
TIMINGS = ("agreement", "planning", "training", "decision")


def started(part, *arguments):
    command = [sys.executable, "-m", "benchmarks.gpu", "--here", "--parts", part, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def main(parts: tuple[str, ...] = (*SMOKE, *TIMINGS, "pusht"), demos: Path | None = None, here: bool = False):
    """Run the smoke tests side by side, and then one figure after another.

    Args:
        parts: pusht is left out unless there are demos.
        demos: The PushT demonstrations of Diffusion Policy.
        here: Whether to run the parts in this process.
    """
    if here:
        for part in parts:
            pusht(demos) if part == "pusht" else (
                SMOKE.get(part) or importlib.import_module(f"benchmarks.{part}").main
            )()
        return
    print(hardware(), flush=True)
    began, failures = time.monotonic(), 0
    jobs = {part: started(part) for part in parts if part in SMOKE}
    for part in (x for x in parts if demos or x != "pusht"):
        job = jobs.get(part) or started(part, *["--demos", demos] * bool(demos))
        output, failures = job.communicate()[0], failures + bool(job.returncode)
        print(f"\n## {part}: {'FAILED' if job.returncode else 'passed'} at {time.monotonic() - began:.0f} s")
        print(output[-2500:] if job.returncode or part not in SMOKE else "", end="", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    tyro.cli(main)
