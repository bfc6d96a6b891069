"""Every command, call and route on a small input and a large one: `python -m benchmarks.scaling MODEL`."""

import itertools
import time
from functools import partial
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import torch
import tyro

import plannable
from benchmarks.peaks import added_peak, private_peak, resident_peak
from benchmarks.serving import ACTIONS, RNG, made_up, server_process
from benchmarks.timing import SCRATCH, hardware, header, median_seconds, row, seconds, show
from plannable.envs.tworoom import TwoRoom

SMALL, LARGE = 1, 1000
FRAMES = TwoRoom().observe(TwoRoom().sample_states(LARGE, RNG), 32, RNG)
FOLDERS = (SCRATCH / f"out-{number}" for number in itertools.count())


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
        ("token", "arm", "--tokens", folder / "tokens.json"),
    ):
        began = time.perf_counter()
        peak = private_peak(*arguments)
        yield arguments[0], f"{show(time.perf_counter() - began)}, {peak:.0f} MB"


def served_calls(side, count):
    """`side` is a fleet or a client."""
    is_local = isinstance(side, plannable.Fleet)
    model, report = (side.model, side.submit) if is_local else (side, side.report)
    frames, options, batch = FRAMES[:count], ACTIONS.reshape(5, 5, 2), made_up(side, count)
    states, one, few = model.encode(frames), model.encode(frames[0]), side.encode(frames[:64])
    return {
        "encode": lambda: model.encode(frames),
        "observe": lambda: model.observe(states, ACTIONS[:5], frames),
        "rollout": lambda: model.rollout(states, ACTIONS),
        "branch": lambda: model.branch(one, (lambda _: options) if is_local else options, 3, 2 if count == 1 else 6),
        "similar": lambda: model.similar(one, min(count, 100)),
        "plan": lambda: side.plan(few, few.latent[::-1].copy()),
        "submit": lambda: report(batch()),
        "priorities": lambda: (report(made_up(side, 1)()), side.priorities()),
    }


def local_calls(model, sensing, count):
    """`sensing` is a model of sensors that has also seen passive episodes."""
    frames, states = FRAMES[:count], model.encode(FRAMES[:count])
    readings = sensing.encode(np.tile([1.2, 1.5, 6.0, 13.0], (count, 1)))
    agent, explorer, env = plannable.Agent(model), plannable.Explorer(model), plannable.ImaginedEnv(model, count)
    env.reset(seed=0)
    return {
        "Agent.act": lambda: (agent.reset(FRAMES[-count:]), agent.act(frames)),
        "Explorer.act": lambda: (explorer.reset(), explorer.act(frames)),
        "ImaginedEnv.step": lambda: env.step(np.zeros((count, 5, 2))),
        "surprise": lambda: model.surprise(states, ACTIONS[:5], frames),
        "draw": lambda: model.draw(states.latent),
        "forecast": lambda: sensing.forecast(readings, np.full((25, 1), 0.3)),
        "anticipate": lambda: sensing.anticipate(readings),
        "what_if": lambda: plannable.what_if(
            model, frames[0], {str(i): ACTIONS for i in range(min(count, 100))}
        ).image(),
    }


def jobs(folder, model, size):
    """Calls that are too long to repeat, on `size` episodes or ten times as many transitions."""
    data = SCRATCH / str(size) / "data"
    with plannable.Fleet(folder, next(FOLDERS)) as fleet:
        for episode in itertools.islice(plannable.open_dataset(data), size // 2):
            latents = fleet.encode(episode.observations["pixels"][::5]).latent
            trails = plannable.Trail(np.stack([latents[:-1], latents[1:]], 1), episode.actions.reshape(-1, 1, 5, 2))
            fleet.submit(plannable.Transitions(fleet.profile.encoder, [episode.key()] * 20, np.arange(20), trails))
        work = {
            "open_dataset": lambda: plannable.open_dataset(data)[0],
            "write_dataset": lambda: plannable.write_dataset(plannable.open_dataset(data), next(FOLDERS)),
            "wrap": lambda: plannable.wrap(lambda x: x.float().mean((1, 2)), lambda z, a: z[:, -1], data),
            "practise": lambda: plannable.practise(model, transitions=2 * size, steps=200),
            "Fleet.update": lambda: fleet.update(steps=200),
        }
        return {name: once(call) for name, call in work.items()}


def once(call):
    times = []
    peak = added_peak(lambda: times.append(seconds(call)))
    return f"{show(times[0])}, {peak:.0f} MB"


def repeated(calls, peak_of=added_peak):
    return {name: f"{show(median_seconds(call, 0.4))}, {peak_of(call):.0f} MB" for name, call in calls.items()}


def table(titles, columns):
    header(*titles)
    for name in columns[0]:
        row(f"`{name}`", *(column.get(name, "") for column in columns))
    print()


def sensing_model():
    data = plannable.collect("dose", next(FOLDERS), 100)
    passive = plannable.write_dataset((plannable.Episode(each.observations) for each in data), next(FOLDERS))
    return plannable.train([data, passive], next(FOLDERS), plannable.TrainConfig(steps=30))


def main(model: tyro.conf.Positional[Path]):
    """`model` is that of TwoRoom's demo, which has 1,000 episodes."""
    titles = ("Command", "100 episodes, 10 goals", "10,000 episodes, 1,000 goals")
    table(titles, [dict(commands(model, *size)) for size in ((100, 10), (10_000, 1000))])
    loaded, sensing = plannable.load(model), sensing_model()
    with plannable.Fleet(model, next(FOLDERS)) as fleet:
        columns = [repeated(served_calls(fleet, n) | local_calls(loaded, sensing, n)) for n in (SMALL, LARGE)]
    began = time.perf_counter()
    with server_process(model, next(FOLDERS)) as (server, url):
        print(f"`serve` starts in {show(time.perf_counter() - began)}.\n")
        peak_of = partial(resident_peak, pid=server.pid)
        columns += [repeated(served_calls(plannable.Client(url), n), peak_of) for n in (SMALL, LARGE)]
        table(("Call", "Python, 1", "Python, 1,000", "HTTP, 1", "HTTP, 1,000"), columns)
        pages = {path: lambda p=path: urlopen(url + p).read() for path in ("/health", "/model", "/metrics", "/")}
        table(("Page", "HTTP"), [repeated(pages, peak_of)])
    table(("Call", "100 episodes", "10,000 episodes"), [jobs(model, loaded, size) for size in (100, 10_000)])
    fixed = {
        "load": lambda: plannable.load(model),
        "save_as": lambda: plannable.save_as(loaded, next(FOLDERS)),
        "Agent": lambda: plannable.Agent(loaded),
        "repair": lambda: plannable.repair(loaded, torch.neg),
    }
    table(("Call", "Python"), [{name: once(call) for name, call in fixed.items()}])


if __name__ == "__main__":
    print(hardware())
    tyro.cli(main)
