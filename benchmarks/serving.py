"""The server over loopback: `python -m benchmarks.serving --help`. The model is TwoRoom's."""

import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import tyro

import plannable
from plannable.envs.tworoom import TwoRoom
from plannable.service.client import Unavailable

RNG = np.random.default_rng(0)
FRAMES = TwoRoom().observe(TwoRoom().sample_states(64, RNG), 224, RNG)
ACTIONS = RNG.uniform(-1, 1, (25, 2)).astype(np.float32)


@contextmanager
def server_process(model, folder, *options, port=0):
    command = [sys.executable, "-m", "plannable", "serve", model, "--port", port, "--folder", folder, *options]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as server:
        try:
            line = server.stderr.readline()
            assert line.startswith("Serving"), line + server.stderr.read()
            threading.Thread(target=lambda: sys.stderr.writelines(server.stderr), daemon=True).start()
            yield server, line.split()[-1]
        finally:
            server.kill()


@contextmanager
def served(*arguments, **options):
    with server_process(*arguments, **options) as (_, url):
        yield url


def made_up(client, count):
    """A batch of transitions between real latents."""
    latents = client.encode(FRAMES[:8]).latent[RNG.integers(8, size=(count, 2))]
    trails = plannable.Trail(latents, RNG.uniform(-1, 1, (count, 1, 5, 2)).astype(np.float32))
    return lambda: plannable.Transitions(client.profile.encoder, [uuid.uuid4().hex] * count, np.arange(count), trails)


def median_ms(work, repeats=300):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def throughput(work, clients, seconds=4.0):
    def run(_):
        return sum(1 for _ in itertools.takewhile(lambda _: time.monotonic() < end, iter(lambda: work() and 1, 0)))

    end = time.monotonic() + seconds
    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(run, range(clients))) / seconds


def resident_megabytes(url):
    return (
        float(re.search(r"^process_resident_memory_bytes (.+)", urlopen(f"{url}/metrics").read().decode(), re.M)[1])
        / 1e6
    )


def speed(model: Path):
    """Latency, throughput, ingestion and overload."""
    local = plannable.load(model)
    state = local.encode(FRAMES[0])
    here = {
        "rollout": median_ms(lambda: local.rollout(state, ACTIONS)),
        "encode": median_ms(lambda: local.encode(FRAMES[0])),
        "similar": median_ms(lambda: local.similar(state)),
        "branch": median_ms(lambda: local.branch(state, lambda s: ACTIONS.reshape(5, 5, 2)), 50),
    }
    with tempfile.TemporaryDirectory() as folder, served(model, folder) as url:
        client = plannable.Client(url)
        state, goal = client.encode(FRAMES[0]), client.encode(FRAMES[1]).latent
        calls = {
            "rollout": lambda: client.rollout(state, ACTIONS),
            "encode": lambda: client.encode(FRAMES[0]),
            "similar": lambda: client.similar(state),
            "branch": lambda: client.branch(state, ACTIONS.reshape(5, 5, 2)),
            "plan": lambda: client.plan(state, goal),
        }
        for name, call in calls.items():
            print(f"{name}: {median_ms(call, 200):.2f} ms over HTTP, {here.get(name, np.nan):.2f} ms in process")
        one, many = (throughput(calls["rollout"], clients) for clients in (1, 32))
        print(f"Rollouts a second: {one:.0f} for one client, {many:.0f} for 32, or {many / one:.1f}x")
        for count in (1, 100, 1000):
            batch = made_up(client, count)
            print(
                f"Transitions a second in batches of {count}: "
                f"{count * throughput(lambda b=batch: client.report(b()), 1, 2):,.0f}"
            )
        for name, call in {"priorities": client.priorities, "status page": lambda: urlopen(url).read()}.items():
            print(f"{name}: {median_ms(lambda c=call: (client.report(made_up(client, 1)()), c()), 5):.0f} ms")
        states, refusals = client.encode(FRAMES), []

        def flood(_):
            began = time.perf_counter()
            try:
                plannable.Client(url).plan(states, states.latent)
            except Unavailable:
                refusals.append(time.perf_counter() - began)

        client.plan(states, states.latent)
        with ThreadPoolExecutor(300) as pool:
            list(pool.map(flood, range(300)))
        print(
            f"Of 300 plans of 64 at once, {len(refusals)} are refused, after a median of "
            f"{1000 * np.median(refusals):.0f} ms"
        )


def soak(model: Path, minutes: float = 10):
    """The server's memory under a steady mix of requests."""
    with tempfile.TemporaryDirectory() as folder, served(model, folder) as url:
        client = plannable.Client(url)
        batch, goal, sizes = made_up(client, 20), client.encode(FRAMES[1]).latent, []

        def mixed():
            state = client.encode(FRAMES[: RNG.integers(1, 4)])
            return client.rollout(state, ACTIONS), client.plan(state, goal), client.report(batch()), time.sleep(0.1)

        for _ in range(10):
            throughput(mixed, 2, 6 * minutes)
            urlopen(url).read()
            sizes.append(round(resident_megabytes(url)))
        print(f"Resident MB at each tenth: {sizes}, with {client.describe()['transitions']:,} transitions")


def kills(model: Path, count: int = 20):
    """Kill the server under load. Senders repeat whatever was not acknowledged."""
    acknowledged, stop, port = [], threading.Event(), 0

    def send(client, batch):
        while not stop.is_set():
            transitions = batch()
            while True:
                with suppress(Unavailable):
                    client.report(transitions)
                    break
                time.sleep(0.05)
            acknowledged.append(transitions.episodes[0])

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(4) as pool:
        for life in range(count + 1):
            with served(model, folder, port=port) as url:
                if not port:
                    port = int(url.rsplit(":", 1)[1])
                    clients = [plannable.Client(url, contributor=f"c{i}") for i in range(4)]
                    senders = [pool.submit(send, client, made_up(client, 50)) for client in clients]
                time.sleep(RNG.uniform(0.3, 0.6))
                if life == count:
                    stop.set()
                    [sender.result() for sender in senders]
        stored = plannable.Ledger(Path(folder) / "ledger.sqlite").recent(10**9)
        names, counts = np.unique(stored.episodes, return_counts=True)
    result = {
        "acknowledged": 50 * len(acknowledged),
        "stored": len(stored),
        "lost": len(set(acknowledged) - set(names)),
    }
    print(json.dumps(result := result | {"uneven": int((counts != 50).sum())}))
    return result


def robot(model: Path, seconds: float = 10):
    """At 30 Hz, with each plan slowed to 100 ms, and then with the server gone."""

    class Slow(plannable.Client):
        def plan(self, *arguments):
            began, decision = time.monotonic(), super().plan(*arguments)
            time.sleep(max(0, began + 0.1 - time.monotonic()))
            return decision

    def drive(state):
        times, statuses, actions = [], [], []
        for step in range(int(30 * seconds)):
            if step % 100 == 99 and agent.status == "ok":
                state = room.sample_states(1, RNG)
            actions.append(agent.act(room.observe(state, 224, RNG)[0]))
            state = room.step(state, actions[-1][None], RNG)
            times.append(time.perf_counter())
            statuses.append(agent.status)
        gaps, change = 1000 * np.diff(times), np.abs(np.diff(actions, axis=0)).max()
        print(f"{agent.missed} missed, gaps {gaps.min():.1f} to {gaps.max():.1f} ms, {dict(Counter(statuses))},")
        print(f"  largest change {change:.2f}, last action {actions[-1]}")
        return state

    room, folder = TwoRoom(), tempfile.TemporaryDirectory()
    with served(model, folder.name) as url:
        agent = plannable.RobotAgent(Slow(url), rate=30, actions="relative", max_change=0.5)
        agent.reset(FRAMES[1])
        state = drive(room.sample_states(1, RNG))
    drive(state)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"speed": speed, "soak": soak, "kills": kills, "robot": robot})
