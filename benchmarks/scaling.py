"""Every command, call and route on a small input and a large one: `python -m benchmarks.scaling MODEL`."""

import itertools
import time
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import tyro

import plannable
from benchmarks.importing import private_peak
from benchmarks.serving import ACTIONS, RNG, made_up, resident_megabytes, served
from benchmarks.timing import SCRATCH, hardware, header, median_seconds, row, show
from plannable.envs.tworoom import TwoRoom


def commands(model, episodes, goals):
    folder = SCRATCH / str(episodes)
    data, log, own = folder / "data", folder / "log.h5", folder / "model"
    for arguments in (
        ("collect", "tworoom", "--episodes", episodes, "--out", data),
        ("export", data, "--out", log),
        ("import", log, "--out", folder / "imported"),
        ("inspect", data),
        ("train", data, "--out", own, "--steps", 50),
        ("fit", own, data, "--steps", 200),
        ("eval", model, "--env", "tworoom", "--suite", "detour", "--goals", goals),
        ("audit", model, data, "--out", folder / "report.html"),
    ):
        began, peak = time.perf_counter(), private_peak(*arguments)
        yield arguments[0], f"{show(time.perf_counter() - began)}, {peak:.0f} MB"


def calls(side, count):
    """`side` is a fleet or a client."""
    is_local = isinstance(side, plannable.Fleet)
    model = side.model if is_local else side
    frames = TwoRoom().observe(TwoRoom().sample_states(count, RNG), 32, RNG)
    states = model.encode(frames)
    options = ACTIONS.reshape(5, 5, 2)
    batch = made_up(side, count)
    one, few = model.encode(frames[0]), side.encode(frames[:64])
    report = side.submit if is_local else side.report
    work = {
        "encode": lambda: model.encode(frames),
        "rollout": lambda: model.rollout(states, ACTIONS),
        "branch": lambda: model.branch(one, (lambda _: options) if is_local else options, 3, 2 if count == 1 else 6),
        "similar": lambda: model.similar(one, min(count, 100)),
        "plan": lambda: side.plan(few, few.latent[::-1].copy()),
        "report": lambda: report(batch()),
        "priorities": lambda: (report(made_up(side, 1)()), side.priorities()),
    }
    if is_local:
        env = plannable.ImaginedEnv(model, count)
        env.reset(seed=0)
        work |= {
            "surprise": lambda: model.surprise(states, ACTIONS[:5], frames),
            "draw": lambda: model.draw(states.latent),
            "ImaginedEnv.step": lambda: env.step(np.zeros((count, 5, 2))),
            "Agent": lambda: plannable.Agent(model),
        }
    return {name: show(median_seconds(call, 0.5)) for name, call in work.items()}


def main(model: tyro.conf.Positional[Path]):
    """`model` is that of TwoRoom's demo, which has 1,000 episodes."""
    header("Command", "100 episodes, 10 goals", "10,000 episodes, 1,000 goals")
    small, large = (dict(commands(model, *size)) for size in ((100, 10), (10_000, 1000)))
    for name in small:
        row(f"`{name}`", small[name], large[name])
    with plannable.Fleet(model, SCRATCH / "local") as fleet, served(model, SCRATCH / "served") as url:
        columns = [calls(side, count) for side, count in itertools.product((fleet, plannable.Client(url)), (1, 1000))]
        pages = {
            path: show(median_seconds(lambda p=path: urlopen(url + p).read(), 0.3))
            for path in ("/health", "/model", "/metrics", "/")
        }
        print(f"\n{pages}, and the server ends at {resident_megabytes(url):.0f} MB resident.\n")
    header("Call", "Python, 1", "Python, 1,000", "HTTP, 1", "HTTP, 1,000")
    for name in columns[0]:
        row(f"`{name}`", *(column.get(name, "") for column in columns))


if __name__ == "__main__":
    print(hardware())
    tyro.cli(main)
