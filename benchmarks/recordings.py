"""What people really have: `python -m benchmarks.recordings --help`."""

import json

import numpy as np
import torch
import tyro

import plannable
from benchmarks.timing import SCRATCH, hardware, header, row
from plannable.data.episode import AUDIO_RATE
from plannable.evaluation.runner import rate

WINDS = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]], np.float32)
SIDES = ("east", "west", "south", "north")
WORDINGS = ("The wind blows to the {}.", "a breeze heading {}", "Air is moving {}wards", "drifting {}", "Gusts go {}")
NEW_WORDING = "There is a current that pushes things {}."


def windy_episodes(modality, count, seed, wordings=WORDINGS, steps=30):
    """A point in a wind that lasts the episode. Only `modality` says which way it blows."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        wind = rng.integers(4)
        actions = rng.uniform(-1, 1, (steps // 5, 2)).repeat(5, 0)
        position = rng.uniform(-30, 30, 2) + np.cumsum([[0, 0], *(actions + WINDS[wind])], 0)
        time = np.arange(1600) / AUDIO_RATE + rng.random((steps + 1, 1))
        facts = {
            "audio": 0.2 * np.sin(2 * np.pi * 300 * 1.5**wind * time) + 0.1 * rng.normal(size=time.shape),
            "sensors": WINDS[wind] + 0.1 * rng.normal(size=(steps + 1, 2)),
            "text": np.full(steps + 1, rng.choice(wordings).format(SIDES[wind])),
        }
        observed = {"position": position} | ({modality: facts[modality]} if modality else {})
        yield plannable.Episode(observed, actions, position)


def position_error(model, episodes, without=None):
    """After 5 chunks, over that of predicting no change."""
    first = {n: np.stack([e.observations[n][0] for e in episodes]) for n in model.config.modalities if n != without}
    rollout = model.rollout(model.encode(first), np.stack([e.actions[:25] for e in episodes]), illustrative=True)
    states = torch.tensor(np.stack([e.state for e in episodes]), dtype=torch.float32)
    guess = model.decode(rollout.illustrative[:, -1])["position"].cpu()
    return float((guess - states[:, 25]).square().mean() / (states[:, 0] - states[:, 25]).square().mean())


def modalities(steps: int = 600):
    """One fact that only one modality carries."""
    header("The wind is told by", "Error", "With that modality withheld")
    for modality in (None, "sensors", "audio", "text"):
        data = plannable.write_dataset(windy_episodes(modality, 600, 0), SCRATCH / f"{modality}-data")
        model = plannable.train(data, SCRATCH / f"{modality}-model", plannable.TrainConfig(steps=steps))
        fresh = list(windy_episodes(modality, 500, 1))
        withheld = f"{position_error(model, fresh, modality):.3f}" if modality else ""
        row(modality or "nothing", f"{position_error(model, fresh):.3f}", withheld)
        if modality == "text":
            row(
                "text in a new wording",
                f"{position_error(model, list(windy_episodes('text', 500, 1, [NEW_WORDING]))):.3f}",
                "",
            )


def passive(
    labelled: int = 6, seeds: tuple[int, ...] = (0, 1, 2), steps: int = 1000, alone: tuple[int, ...] = (500, 1500)
):
    """A few TwoRoom episodes with actions, with and without 500 that have none."""
    outcomes = {}
    for seed in seeds:
        active = plannable.collect("tworoom", SCRATCH / f"active-{seed}", labelled, seed=100 + seed)
        logged = plannable.collect("tworoom", SCRATCH / f"logged-{seed}", 500, seed=200 + seed)
        videos = plannable.write_dataset(
            (plannable.Episode(e.observations) for e in logged), SCRATCH / f"videos-{seed}"
        )
        runs = {f"alone, {n} steps": ([active], n) for n in alone} | {
            "with passive episodes": ([active, videos], steps)
        }
        for name, (data, count) in runs.items():
            model = plannable.train(data, SCRATCH / f"{name}-{seed}", plannable.TrainConfig(steps=count, seed=seed))
            outcomes.setdefault(name, []).append(
                plannable.evaluate(model, "tworoom", "detour", seed=seed).outcome.success
            )
    header(f"{labelled} episodes with actions", "Failures on `detour`", "By seed")
    for name, reached in outcomes.items():
        row(name, rate(~np.concatenate(reached)), ", ".join(f"{100 * (~each).mean():.0f}" for each in reached))


def gymnasium(env: str, options: str = "{}", episodes: int = 300, minutes: float = 2, seed: int = 1, goals: int = 100):
    """Collect, train and evaluate `go25` from pixels."""
    data = plannable.collect(env, SCRATCH / "data", episodes, options=json.loads(options))
    model = plannable.train(data, SCRATCH / "model", plannable.TrainConfig(minutes=minutes))
    result = plannable.evaluate(model, env, "go25", seed=seed, goals=goals)
    header("Environment", "Agent", "Random")
    row(env, result.success, rate(result.baselines["random"].success))


if __name__ == "__main__":
    print(hardware())
    tyro.extras.subcommand_cli_from_dict({"modalities": modalities, "passive": passive, "gymnasium": gymnasium})
