"""The audit and the guard on TwoRoom's demo, and the TRM paper's mechanism: `python -m benchmarks.audit --help`."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import tyro

import plannable
from benchmarks.timing import SCRATCH, hardware, header, row
from plannable.audit.case import Case
from plannable.audit.gauge import flipped, random_twist, rivals
from plannable.audit.rowspace import split_by_probe
from plannable.audit.worlds import Simulated
from plannable.data.importing import logged_motion
from plannable.demo.running import goal_episodes
from plannable.evaluation.runner import rate
from plannable.evaluation.suites import make_suite
from plannable.heads.memory import Memory
from plannable.planning.guard import Charted, checked_chart
from plannable.tasks.observation import Terminal
from plannable.training.objectives import random_directions, sigreg


def as_function(model, encode=lambda z: z, decode=lambda z: z, act=lambda a: a):
    """The model's own networks through the protocol for users' models, with a fault on the way."""
    return (
        lambda frames: encode(model.encode(frames).latent),
        lambda z, a: encode(model.predictor.rollout(decode(z), model.codec.to_chunks(act(a[:, 0])))[:, 0]),
    )


def planted_faults(model, data, folder, seed):
    """By the cause that should lead: a model, its data, and the options of its audit."""
    rng = np.random.default_rng(seed)
    episodes = [data[i] for i in range(len(data))][:400]
    collapsed, deaf = copy.deepcopy(model), copy.deepcopy(model)
    collapsed.encoder.projector[-1].weight.mul_(1e-3)
    deaf.predictor.condition[0].weight.zero_()
    shifted = (replace(e, actions=np.roll(e.actions, model.action_block, 0)) for e in episodes)
    direction = np.array([np.cos(angle := rng.uniform(0.3, 1.2)), np.sin(angle)])

    def one_way(count, rng):
        return lambda states: rng.choice([-1.0, 1.0], (count, 1)) * rng.random((count, 1)) * direction

    axis = torch.nn.functional.normalize(torch.tensor(rng.normal(size=model.config.latent), dtype=torch.float32), dim=0)
    stretch = torch.eye(len(axis)) + 300 * torch.outer(axis, axis)
    stretched = plannable.wrap(*as_function(model, lambda z: z @ stretch, lambda z: z @ stretch.inverse()), data)
    twist = random_twist(model.heads[Memory].latents.float(), rng).within(1e-3 * model.config.latent)
    return {
        "collapsed encoder": (collapsed, data, {}),
        "ignored actions": (deaf, data, {}),
        "shifted actions": (model, plannable.write_dataset(shifted, folder / f"shifted-{seed}"), {}),
        "unexcited actions": (model, plannable.collect("tworoom", folder / f"one-way-{seed}", 200, script=one_way), {}),
        "misranking cost": (model, data, {"cost": "latent"}),
        "ill-conditioned rollout": (stretched, data, {}),
        "twisted hand-off": (model, data, {"chart": twist}),
    }


def faults(demo: Path, seeds: tuple[int, ...] = (0, 1, 2)):
    """Each seed has a model of its own, trained on the demo's data, and its own faults."""
    data, leads = plannable.open_dataset(demo / "data"), {}
    for seed in seeds:
        config = plannable.TrainConfig(steps=1000, seed=seed)
        model = plannable.train(data, SCRATCH / f"model-{seed}", config) if seed else plannable.load(demo / "model")
        for cause, (faulty, logs, options) in {
            "none": (model, data, {}),
            **planted_faults(model, data, SCRATCH, seed),
        }.items():
            env = "tworoom" if cause in ("none", "misranking cost") else None
            lead = plannable.run_audit(faulty, logs, env=env, seed=seed, **options).leading
            leads.setdefault(cause, []).append(f"{lead.verdict}: {lead.cause}" if lead else "none")
    header("Planted", *(f"Seed {seed}" for seed in seeds))
    for cause, found in leads.items():
        row(cause, *found)


def is_refused(model, chart):
    try:
        checked_chart(model, chart)
    except plannable.DistortedHandOff:
        return True
    return False


@torch.no_grad()
def flipping_twists(case, count, rng):
    """Random ones that flip a choice, and leave the SIGReg statistic of held-out latents within 5%."""
    pool, sample = rivals(case.pool), case.held.latents[case.held.windows(1, 512)]
    directions = random_directions(sample.shape[-1], 256, sample.device)
    clean, found = sigreg(sample, directions), []
    while len(found) < count:
        twist = random_twist(case.held.latents, rng).within(10 ** rng.uniform(-5, -1.5) * sample.shape[-1])
        if flipped(pool, case.costs[case.cost], twist).any() and sigreg(twist(sample), directions) < 1.05 * clean:
            found.append(twist)
    return found


def guard(demo: Path, seed: int = 1):
    """What it catches, and what repair wins back for plain CEM, which a twist harms more than the default."""
    model, rng = plannable.load(demo / "model"), np.random.default_rng(seed)
    with torch.no_grad():
        case = Case.gather(model, demo / "data", env="tworoom", seed=seed)
        twists = flipping_twists(case, 200, rng)
        turns = [
            torch.linalg.qr(torch.randn(model.config.latent, model.config.latent)).Q.to(model.device) for _ in range(50)
        ]
        harmless = [lambda z, q=q, t=t: z.to(t) @ q.to(t) for q in turns for t in (torch.float32, torch.bfloat16)]
        print(f"Caught: {rate(np.array([is_refused(model, twist) for twist in twists]))} of {len(twists)} twists.")
        print(f"False alarms: {sum(is_refused(model, chart) for chart in harmless)} of {len(harmless)} rotations.")
        strong = [random_twist(case.held.latents, rng).within(0.1 * model.config.latent) for _ in range(24)]
        worst = sorted(strong, key=lambda t: case.pool.judge(Charted(case.costs["reach"], t))["gain"])[:2]
    header("Chart", "Unguarded", "Realigned", "Refitted")

    def success(agent):
        return plannable.evaluate(agent, "tworoom", "detour", seed=seed, goals=200).success

    row("None", success(plannable.Agent(model, planner="cem")), "", "")
    row(
        "A rotation",
        success(plannable.Agent(model, planner="cem", chart=harmless[0], guard=False)),
        success(plannable.Agent(model, planner="cem", chart=harmless[0])),
        "",
    )
    for twist in worst:
        repaired = (success(plannable.repair(model, twist, method, planner="cem")) for method in ("realign", "refit"))
        row("A twist", success(plannable.Agent(model, planner="cem", chart=twist, guard=False)), *repaired)


@torch.no_grad()
def mechanism(demo: Path, pusht: Path | None = None, demos: Path | None = None, seed: int = 1):
    """`pusht` is a model of `plannable demo pusht --demos DEMOS`."""
    model = plannable.load(demo / "model")
    case = Case.gather(model, demo / "data", env="tworoom", seed=seed)
    costs = {"latent": "latent", **{name: Terminal(part) for name, part in split_by_probe(case.probe).items()}}
    header("Distance", "hard", "detour")
    for name, cost in costs.items():
        row(
            name,
            *(
                plannable.evaluate(plannable.Agent(model, cost, "cem"), "tworoom", s, seed=seed).success
                for s in ("hard", "detour")
            ),
        )
    pools = {"TwoRoom `detour`": (model, case.pool)}
    for suite in ("go50", "go75") if pusht else ():
        logged, model = logged_motion(demos), plannable.load(pusht)
        tasks = make_suite("pusht", suite, seed, 64, [logged[i] for i in goal_episodes(demos)])
        pools[f"PushT `{suite}`"] = model, Simulated(model, "pusht", suite, seed, tasks).pool()
    header("Pool", "Cost", "Spearman", "Percentile of the best", "Chosen, px", "Best and mean, px")
    for name, (model, pool) in pools.items():
        for cost in ("latent", "trm", "hybrid", "task", "reach"):
            x = pool.judge(plannable.Agent(model, cost).cost)
            extremes = f"{pool.truth.min(1).mean():.0f}, {pool.truth.mean():.0f}"
            row(
                name,
                cost,
                f"{x['spearman']:.2f}",
                f"{x['best_percentile']:.0f}",
                f"{x['chosen_distance']:.0f}",
                extremes,
            )


if __name__ == "__main__":
    print(hardware())
    tyro.extras.subcommand_cli_from_dict({"faults": faults, "guard": guard, "mechanism": mechanism})
