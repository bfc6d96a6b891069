"""A wind gets up in TwoRoom's right room. Four robots report to a server, which notices and mends its model.

python examples/fleet.py runs/demo/model
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro

import plannable
from plannable.envs.tworoom import SPEED, WALL, TwoRoom

WIND = np.array([3.0, 3.0])  # pixels a step, where the agent makes 5


class Windy(TwoRoom):
    def step(self, states, actions, rng):
        return super().step(super().step(states, actions, rng), WIND / SPEED * (states[:, :1] > WALL), rng)


def robot(url, number, episodes):
    """It needs no torch. The agent verifies and reports each chunk by itself."""
    client = plannable.Client(url, contributor=f"robot {number}")
    world = Windy()
    rng = np.random.default_rng(number)
    agent = client.agent()
    for _ in range(episodes):
        state, goal = world.sample_states(2, rng)[:, None]
        agent.reset(world.observe(goal, 224, rng)[0])
        for _ in range(26):
            state = world.step(state, agent.act(world.observe(state, 224, rng)[0])[None], rng)
    client.flush()


def success(client, world, starts, goals, budget=200):
    """Of the served model. These runs are not reported, so it never learns from them."""
    rng, reached = np.random.default_rng(0), []
    for some in np.array_split(np.arange(len(goals)), -(-len(goals) // 64)):
        states = starts[some]
        targets = client.encode(world.observe(goals[some], 224, rng)).latent
        live = np.ones(len(some), bool)
        for _ in range(budget // client.action_block):
            plans = client.plan(client.encode(world.observe(states[live], 224, rng)), targets[live]).actions
            driven = np.flatnonzero(live)
            for actions in plans[:, : client.action_block].transpose(1, 0, 2):
                states[driven] = world.step(states[driven], actions, rng)
                live &= ~world.reached(states, goals[some])
            if not live.any():
                break
        reached += list(~live)
    return 100 * np.mean(reached)


def main(model: tyro.conf.Positional[Path], episodes: int = 150, goals: int = 200, seed: int = 1):
    """`episodes` are each robot's, and `goals` are each row's."""
    pairs = TwoRoom().sample_states(40 * goals, np.random.default_rng([seed, 99])).reshape(-1, 2, 2)
    pairs = pairs[~TwoRoom().reached(pairs[:, 0], pairs[:, 1])]
    calm = (pairs[:, :, 0] < WALL).all(1)
    suites = {"through the windy room": pairs[~calm][:goals], "within the other room": pairs[calm][:goals]}

    def measure(when, world):
        rates = (f"{success(client, world, *tasks.transpose(1, 0, 2)):.1f}% {name}" for name, tasks in suites.items())
        print(f"{when}: {', '.join(rates)}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        options = ["--port", "0", "--folder", folder, "--update-after", str(4 * 5 * episodes)]
        server = subprocess.Popen(
            [sys.executable, "-m", "plannable", "serve", model, *options], stderr=subprocess.PIPE, text=True
        )
        try:
            url = server.stderr.readline().removeprefix("Serving on ").strip()
            client = plannable.Client(url, timeout=120)
            measure("Before the wind", TwoRoom())
            measure("In the wind", Windy())
            with multiprocessing.get_context("spawn").Pool(4) as robots:
                robots.starmap(robot, [(url, number, episodes) for number in range(4)])
            worst = client.priorities(1)[0]
            frames = TwoRoom().observe(pairs[:200, 0], 224, None)
            latents = np.concatenate(
                [client.encode(some).latent for some in np.split(frames, range(64, len(frames), 64))]
            )
            x, y = pairs[np.square(latents - worst.latent).sum(1).argmin(), 0]
            print(f"The top priority is near x = {x:.0f}, y = {y:.0f}, where {worst.divergent:.0%} of reports diverge.")
            while worst.persistent and not (outcome := client.describe()["last_update"]):
                time.sleep(0.5)
            print(outcome["reason"] if worst.persistent else "Nothing persists, so there is no update.", flush=True)
            measure(f"With version {client.describe()['version']}", Windy())
        finally:
            server.terminate()
            print(server.communicate()[1], end="", file=sys.stderr)


if __name__ == "__main__":
    tyro.cli(main)
