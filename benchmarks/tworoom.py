"""Success on TwoRoom by cost or by planner, over training seeds: `python -m benchmarks.tworoom --help`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro

import plannable
from benchmarks.decision import decision_times
from benchmarks.timing import hardware, header, row, show
from plannable.demo.running import TWOROOM_EPISODES, TWOROOM_STEPS
from plannable.evaluation.runner import rate

SUITES = ("hard", "detour")


def main(
    training: plannable.TrainConfig = plannable.TrainConfig(steps=TWOROOM_STEPS),  # noqa: B008
    seeds: int = 3,
    costs: tuple[str, ...] = ("reach", "hybrid", "trm", "latent", "trm_short", "trm_shuffled", "oracle"),
    planners: tuple[str, ...] = (),
    episodes: int = TWOROOM_EPISODES,
    frame_size: int = 32,
    folder: Path = Path("runs/tworoom"),
):
    """Each seed has its own data, model and 100 goals a suite. Models that are already in `folder` are reused."""
    print(hardware())
    models = []
    for seed in range(seeds):
        data = folder / f"data-{episodes}-{frame_size}-{seed}"
        if not data.exists():
            plannable.collect("tworoom", data, episodes, image_size=frame_size, seed=seed)
        config = replace(training, seed=seed)
        models.append(plannable.train(data, folder / f"{training.preset}-{seed}", config, resume=True))

    def success(suite, **options):
        results = [plannable.evaluate(model, "tworoom", suite, seed=i, **options) for i, model in enumerate(models)]
        by_seed = ", ".join(f"{100 * result.success.value:.0f}" for result in results)
        return f"{rate(np.concatenate([result.outcome.success for result in results]))}; {by_seed}"

    header("Cost or planner", *SUITES, "Median decision")
    row("default", *(success(suite) for suite in SUITES), "")
    for cost in costs:
        row(cost, *(success(suite, cost=cost, planner="cem") for suite in SUITES), "")
    for planner in planners:
        times, _ = decision_times(plannable.Agent(models[0], planner=planner), goals=6)
        row(planner, *(success(suite, planner=planner) for suite in SUITES), show(np.median(times)))


if __name__ == "__main__":
    tyro.cli(main, config=(tyro.conf.OmitArgPrefixes,))
