"""Surprise, and practice in imagination, on TwoRoom: `python -m benchmarks.learning --help`."""

from pathlib import Path

import numpy as np
import tyro
from scipy.stats import mannwhitneyu

import plannable
from benchmarks.timing import SCRATCH, hardware, header, row
from plannable.data.transitions import ANOMALOUS
from plannable.envs.collection import play
from plannable.envs.tworoom import TwoRoom
from plannable.evaluation.runner import rate


def scores(model, count, seed):
    """Of fresh logged chunks, and of the same chunks ending anywhere at all."""
    room = TwoRoom()
    rng = np.random.default_rng(seed)
    size = model.config.modalities["pixels"][0]
    paths, actions = play(room, None, 30, 10_000 + seed, (0, count))
    state = model.encode(room.observe(paths[:, -6], size, rng))
    ends = paths[:, -1], room.sample_states(count, rng)
    return [model.surprise(state, actions[:, -5:], room.observe(end, size, rng)).cpu().numpy() for end in ends]


def surprise(model: Path, seed: int = 1):
    loaded = plannable.load(model)
    ledger = plannable.Ledger(SCRATCH / "ledger.sqlite")
    normal, teleported = scores(loaded, 5000, seed)
    plannable.evaluate(plannable.Agent(loaded, ledger=ledger), "tworoom", "hard", seed=seed, goals=300)
    own = ledger.contributors()[0]
    print(f"AUROC {mannwhitneyu(teleported, normal).statistic / len(normal) ** 2:.4f}")
    flagged, false = ((each > ANOMALOUS).mean() for each in (teleported, normal))
    print(f"Flagged: {flagged:.1%} of teleports, {false:.2%} of logged steps,")
    print(f"and {own['anomalies'] / own['transitions']:.2%} of the agent's own {own['transitions']}")


def imagination(episodes: int = 50, seeds: tuple[int, ...] = (0, 1, 2)):
    """The prior alone, after practice and cloned with several settings, beside two searches."""
    outcomes = {}
    for seed in seeds:
        data = plannable.collect("tworoom", SCRATCH / f"data-{seed}", episodes, seed=100 + seed)
        folder = SCRATCH / f"model-{seed}"
        model = plannable.train(data, folder, plannable.TrainConfig(steps=750, seed=seed))
        policies = {"after practice": (plannable.practise(model, seed=seed), "prior")}
        policies |= {"the default planner": (model, None), "hierarchical": (model, "hierarchical")}
        for steps, cloned in ((3000, model), (1000, plannable.fit(folder, data, plannable.FitConfig(1000, seed=seed)))):
            for patience in (0.6, 1.0, 1.5, 2.5):
                policies[f"cloned, {steps} steps, patience {patience}"] = (
                    cloned,
                    plannable.Strategy(None, 1, patience=patience),
                )
        for name, (policy, planner) in policies.items():
            result = plannable.evaluate(policy, "tworoom", "detour", planner=planner, seed=seed)
            outcomes.setdefault(name, []).append(result.outcome.success)
    header(f"From {episodes} episodes", "Failures on `detour`", "By seed")
    for name, reached in outcomes.items():
        row(name, rate(~np.concatenate(reached)), ", ".join(f"{100 * (~each).mean():.0f}" for each in reached))


if __name__ == "__main__":
    print(hardware())
    tyro.extras.subcommand_cli_from_dict({"surprise": surprise, "imagination": imagination})
