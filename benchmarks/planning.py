"""CEM with the `latent` cost on the 18M model: the same weights and search budget, encoding included."""

import contextlib
import copy
import io
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import plannable
from benchmarks import peer
from benchmarks.timing import DEVICE, header, median_seconds, peak_flops, row, seconds, show
from plannable.runtime.devices import autocast, fast_dtype

PAPER, SECOND = plannable.CEM(300, 30, 30, 5), plannable.CEM(100, 10, 10, 3)
CASES = [(PAPER, 1), (PAPER, 8), (PAPER, 50), (SECOND, 1), (SECOND, 8), (SECOND, 50)]
WARM_UP_CALLS = 3 if DEVICE.type == "cuda" else 1


def frames(problems):
    images = peer.dataset()[0].observations["pixels"]
    return np.array(images[:problems]), np.array(images[-problems:])


def our_plan(cem, problems, **options):
    agent = plannable.Agent(peer.both_models()[1], "latent", cem, **options)
    starts, goals = frames(problems)

    def plan():
        agent.reset(goals)
        agent.act(starts)

    return plan


def peer_plan(cem, problems, batch=1, dtype=torch.float32):
    """As shipped it solves one problem at a time in float32."""
    model = peer.both_models()[0]
    if dtype != torch.float32:  # weights that are cast once, rather than by autocast at each call
        model = copy.deepcopy(model).to(dtype)
    solver = peer.module("solver.cem").CEMSolver(model, batch, cem.samples, 1, cem.iterations, cem.elites, DEVICE)
    config = SimpleNamespace(horizon=cem.horizon, action_block=5)
    solver.configure(action_space=gym.spaces.Box(-1, 1, (problems, 2)), n_envs=problems, config=config)
    starts, goals = (peer.pixels(images)[:, None] for images in frames(problems))

    @torch.inference_mode()
    def plan():
        info = {"pixels": starts, "goal": goals, "action": torch.zeros(problems, 1, 10)}
        with autocast(DEVICE, dtype), contextlib.redirect_stdout(io.StringIO()):
            if batch > 1:  # without this, its batched search fails
                info["goal_emb"] = model.encode({"pixels": goals})["emb"]
            solver.solve(info)

    return plan


def time_peer(cem, problems, **options):
    peer_plan(plannable.CEM(cem.samples, 1, cem.elites, cem.horizon), problems, **options)()
    return median_seconds(peer_plan(cem, problems, **options))


def floor(cem, problems):
    """Our rollouts' matrix products, at the rate of one large product on this device."""
    model = peer.both_models()[1]
    with FlopCounterMode(display=False) as counter:
        model.predictor.rollout(torch.zeros(1, 1, 192, device=DEVICE), torch.zeros(1, cem.horizon, 10, device=DEVICE))
    return counter.get_total_flops() * cem.samples * cem.iterations * problems / peak_flops(fast_dtype(DEVICE))


def main(cases=CASES):
    header(
        "Samples × iterations × horizon",
        "Problems",
        "Peer as shipped",
        "Peer at its best",
        "Ours",
        "Ours, no compiler",
        "Ratios",
        "Floor",
        "Our warm-up",
    )
    for cem, problems in cases:
        if DEVICE.type == "cpu" and cem is PAPER and problems > 1:
            continue  # the peer would take half an hour
        ours = []
        for compile in (True, False):
            plan = our_plan(cem, problems, compile=compile)
            first = sum(seconds(plan) for _ in range(WARM_UP_CALLS))
            ours.append((steady := median_seconds(plan), max(first - WARM_UP_CALLS * steady, 0)))
            del plan
        shipped = time_peer(cem, problems)
        batches = {problems} if DEVICE.type == "cuda" else {1, problems}
        best = min(shipped, *(time_peer(cem, problems, batch=batch, dtype=fast_dtype(DEVICE)) for batch in batches))
        (fast, warm_up), (plain, _) = ours
        shape = f"{cem.samples} × {cem.iterations} × {cem.horizon}"
        ratios = f"{shipped / fast:.1f}x, {best / fast:.1f}x"
        row(
            shape, problems, *map(show, (shipped, best, fast, plain)), ratios, show(floor(cem, problems)), show(warm_up)
        )
