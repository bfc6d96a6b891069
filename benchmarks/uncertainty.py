"""Refusal, bands, risk and exploration with default settings: `python -m benchmarks.uncertainty --help`."""

from pathlib import Path

import numpy as np
import torch
import tyro
from scipy.stats import mannwhitneyu

import plannable
from benchmarks.timing import hardware, header, row
from plannable.data.corpus import Corpus
from plannable.demo.running import DOSE_EPISODES, DOSE_STEPS, TWOROOM_EPISODES, TWOROOM_STEPS
from plannable.envs.cliff import Cliff
from plannable.envs.dose import HIGH_DOSE, Dose
from plannable.envs.tworoom import HIGH, LOW, TwoRoom
from plannable.evaluation.runner import rate
from plannable.training.batches import Windows

COUNT, CHUNKS = 1000, 5
ROOM = TwoRoom()


class Fenced(TwoRoom):
    """TwoRoom, with episodes that start outside a region and whose logging policy never steps into it."""

    def __init__(self, closed):
        super().__init__()
        self.closed = closed

    def sample_states(self, count, rng):
        states = super().sample_states(8 * count + 64, rng)
        return states[~self.closed(states)][:count]

    def behaviour(self, count, rng):
        free = super().behaviour(count, rng)

        def act(states):
            actions = free(states)
            while (trespass := self.closed(self.step(states, actions, rng))).any():
                actions[trespass] = rng.uniform(-1, 1, (trespass.sum(), 2))
            return actions

        return act


class OneWay(TwoRoom):
    """TwoRoom, logged with no sideways moves in the left room."""

    def behaviour(self, count, rng):
        free = super().behaviour(count, rng)
        return lambda states: np.where((states[:, :1] < 100) & [True, False], np.float32(0), free(states))


def corner(states, margin=0):
    return (states[:, 0] > 150 + margin) & (states[:, 1] > 150 + margin)


def trained(folder, name, env, episodes, steps, seed):
    """A model, and fresh episodes that neither its training nor its calibration saw."""
    train, test = folder / f"{name}-{seed}", folder / f"{name}-{seed}-test"
    if not test.exists():
        plannable.collect(env, train, episodes, seed=seed, overwrite=True)
        plannable.collect(env, test, 300, seed=seed + 1000)
    config = plannable.TrainConfig(steps=steps, seed=seed)
    return plannable.train(train, folder / f"{name}-{seed}-model", config, resume=True), Corpus.open(test)


def windows(corpus):
    frames, steps = Windows(corpus, CHUNKS + 1, 5).sample(COUNT, np.random.default_rng(0))
    return next(iter(corpus.observations.values())).take(frames), corpus.actions.take(steps), corpus.state.take(frames)


def compare(name, model, familiar, unfamiliar):
    usual, odd = (model.rollout(model.encode(first), actions) for first, actions in (familiar, unfamiliar))
    scores = [rollout.epistemic[:, -1].cpu() for rollout in (odd, usual)]
    auroc = mannwhitneyu(*scores).statistic / (len(scores[0]) * len(scores[1]))
    row(name, f"{auroc:.3f}", *(rate(rollout.stop == "uncertain") for rollout in (odd, usual)))


def refusal(folder, seed):
    header("Unfamiliar input", "AUROC", "Refused", "Held-out rollouts refused")
    rng = np.random.default_rng(seed)

    def full_size(states):
        return ROOM.observe(states, 224, rng)

    model, test = trained(folder, "fenced", Fenced(corner), TWOROOM_EPISODES, TWOROOM_STEPS, seed)
    _, actions, states = windows(test)
    frames = full_size(states[:, 0])
    familiar = frames, actions
    compare("An unvisited corner", model, familiar, (full_size(rng.uniform(160, HIGH, (COUNT, 2))), actions))
    compare("A blue agent", model, familiar, (frames[..., ::-1], actions))
    compare("A green agent", model, familiar, (frames[..., [1, 0, 2]], actions))
    compare("Actions three times too large", model, familiar, (frames, 3 * actions))
    model, test = trained(folder, "oneway", OneWay(), TWOROOM_EPISODES, TWOROOM_STEPS, seed)
    frames, actions, states = windows(test)
    left, right = states[:, 0, 0] < 90, states[:, :, 0].min(1) > 124
    borrowed = actions[right][rng.integers(right.sum(), size=left.sum())]
    compare("Familiar actions in the wrong room", model, (frames[:, 0], actions), (frames[left, 0], borrowed))
    model, test = trained(folder, "dose", "dose", DOSE_EPISODES, DOSE_STEPS, seed)
    readings, actions, _ = windows(test)
    compare("The high dose", model, (readings[:, 0], actions), (readings[:, 0], np.full_like(actions, HIGH_DOSE)))


def bands(folder, seed):
    header("Episodes", "Coverage at 1 chunk, by sensor", "At 5 chunks", "Epistemic", "Aleatoric")
    for name, episodes in (("little-dose", DOSE_EPISODES // 6), ("dose", DOSE_EPISODES)):
        model, test = trained(folder, name, Dose(), episodes, DOSE_STEPS, seed)
        readings, actions, _ = windows(test)
        forecast = model.forecast(model.encode(readings[:, 0]), actions)
        low, high = (edge["sensors"].cpu().numpy() for edge in (forecast.low, forecast.high))
        inside = np.where(np.isnan(low), np.nan, (low <= readings[:, 1:]) & (readings[:, 1:] <= high))
        coverage = [", ".join(f"{x:.0%}" for x in np.nanmean(inside[:, chunk], 0)) for chunk in (0, -1)]
        rollout = forecast.rollout
        row(episodes, *coverage, f"{rollout.epistemic.mean():.4f}", f"{rollout.aleatoric.nanmean():.4f}")


def risk(folder, seed):
    model, _ = trained(folder, "cliff", "cliff", 2000, 800, seed)
    header("Agent", "Failed", "Fell", "Median steps to the goal")
    for name, options in (("default", {}), ("flat CEM", {"planner": "cem"}), ("risk=0.25", {"risk": 0.25})):
        outcome = plannable.evaluate(model, "cliff", "edge", seed=seed, **options).outcome
        fell = Cliff().fallen(outcome.paths[:, -1])
        row(name, rate(~outcome.success), rate(fell), np.median(outcome.steps[outcome.success]))


def exploration(folder, seed, runs=20, limit=20_000):
    """Steps until a run has visited half of the other room's 16 px cells."""
    left = Fenced(lambda states: states[:, 0] > 100)
    rng = np.random.default_rng(seed)
    model, _ = trained(folder, "left", left, TWOROOM_EPISODES, TWOROOM_STEPS, seed)
    explorer = plannable.Explorer(model, seed=seed)
    starts = left.sample_states(runs, rng)
    held = {}

    def held_random(states, step):
        held[0] = held[0] if step % 5 else rng.uniform(-1, 1, states.shape)
        return held[0]

    header("Policy", "Median steps", "Quartiles")
    for name, act in {
        "Explorer": lambda states, step: explorer.act(ROOM.observe(states, 32, rng)),
        "Random actions": lambda states, step: rng.uniform(-1, 1, states.shape),
        "Random actions, each held for 5 steps": held_random,
    }.items():
        states, seen, steps = starts, np.zeros((runs, 5, 12), bool), np.zeros(runs, int)
        for step in range(limit):
            states = ROOM.step(states, act(states, step), rng)
            there = np.flatnonzero(states[:, 0] >= 124)
            seen[there, *((states[there] - (124, LOW)) // 16).astype(int).T] = True
            steps += (busy := seen.mean((1, 2)) < 0.5)
            if busy.mean() < 0.2:  # the quartiles are known
                break
        row(name, f"{np.median(steps):.0f}", "{:.0f} to {:.0f}".format(*np.quantile(steps, [0.25, 0.75])))


def main(
    studies: tuple[str, ...] = ("refusal", "bands", "risk", "exploration"),
    seed: int = 0,
    folder: Path = Path("runs/uncertainty"),
):
    """Models that are already in `folder` are reused."""
    print(hardware())
    with torch.no_grad():
        for study in studies:
            print()
            globals()[study](folder, seed)


if __name__ == "__main__":
    tyro.cli(main)
