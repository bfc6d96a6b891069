"""Judge an agent with no simulator, against what was logged in episodes that its model never saw.

The agent takes over at a logged moment, with a later frame as its goal. Its first chunk answers a real observation.
After that it sees what its model predicts, but only logged commands ever judge it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int

from plannable.data.corpus import Corpus, Data
from plannable.data.episode import rows_to_text
from plannable.data.observations import Observation, Seen
from plannable.data.store import OBSERVED
from plannable.data.transitions import Trail
from plannable.evaluation.verdict import AGENT, HOLD, LINE, LOG, PICTURE, WRONG
from plannable.planning.strategies import Planning
from plannable.policy.local import LocalPolicy
from plannable.policy.safety import CommandLimits
from plannable.policy.stepping import SteppedAgent
from plannable.runtime.errors import require, require_positive
from plannable.runtime.files import StrPath
from plannable.runtime.progress import Progress, silent
from plannable.world.checkpoint import load
from plannable.world.matching import matched
from plannable.world.world_model import WorldModel

SECONDS_AHEAD, STEPS_AHEAD = 1.5, 45  # The steps are for data with no clock.
MOST_STEPS, MOST_STARTS, STARTS_AT_ONCE, STARTS_PER_RESTING = 1000, 10_000, 128, 12
FEWEST_STARTS = 8  # that can support a verdict
Paths = Float[np.ndarray, "starts steps+1 action"]
"""Targets, or the running sums of other commands, which begin with those in force before the start."""


def frechet(first: Paths, second: Paths) -> Float[np.ndarray, "starts"]:
    """The discrete Fréchet distance (Eiter and Mannila, 1994) compares two paths whatever their pace."""
    before = np.full((second.shape[1] + 1, len(first)), np.inf)
    before[0] = 0
    for point in first.swapaxes(0, 1):
        row = np.full_like(before, np.inf)
        for index, gaps in enumerate(np.linalg.norm(second - point[:, None], axis=2).T):
            row[index + 1] = np.maximum(gaps, np.minimum(row[index], before[index : index + 2].min(0)))
        before = row
    return before[-1]


def reversals(paths: Paths) -> float:
    """Give the share of steps at which a value moves against its step before."""
    changes = np.diff(paths, axis=1)
    return float((changes[:, 1:] * changes[:, :-1] < 0).mean())


@dataclass(frozen=True)
class Comparison:
    paths: Mapping[str, Paths]  # of the log, the agents and the baselines
    statuses: Mapping[str, np.ndarray]  # of each agent, at its first decision
    resting: Paths  # of the agent, with its start as its goal
    resting_statuses: np.ndarray
    names: Sequence[str]  # of the action's values
    scale: Float[np.ndarray, "action"]  # in which unlike values are compared
    limits: CommandLimits
    block: int
    episodes: Int[np.ndarray, "starts"]
    steps: Int[np.ndarray, "starts"]

    def figures(self, name: str, chosen: Any = slice(None)) -> dict[str, Any]:
        """Measure one row, over the `chosen` values of the action. Intervals hold 95%, by a bootstrap over starts."""
        own, logged, held = (self.paths[x][..., chosen] for x in (name, LOG, HOLD))
        scale, first = self.scale[chosen], slice(1, self.block + 1)
        misses = [np.square((x - logged)[:, first]).mean(1) for x in (own, held)]
        errors = [(x / scale**2).mean(1) for x in misses]
        distances = [frechet(x / scale, logged / scale) for x in (own, held)]
        draws = np.vstack([np.arange(len(own)), np.random.default_rng(0).integers(len(own), size=(500, len(own)))])
        error, distance = (a[draws].mean(1) / (b[draws].mean(1) + 1e-30) for a, b in (errors, distances))
        commands = np.where(self.limits.is_absolute[chosen], own[:, 1:], np.diff(own, axis=1))
        commands = np.concatenate([np.where(self.limits.is_absolute[chosen], own[:, :1], commands[:, :1]), commands], 1)
        jumps = np.abs(np.diff(commands, axis=1)) / np.maximum(self.limits.max_change[chosen], 1e-30)
        return {
            "relative_error": float(error[0] ** 0.5),
            "relative_error_interval": np.quantile(error**0.5, [0.025, 0.975]).tolist(),
            "fidelity": float(1 - distance[0]),
            "fidelity_interval": np.quantile(1 - distance, [0.025, 0.975]).tolist(),
            "error": float(misses[0].mean() ** 0.5),
            "error_by_value": (misses[0].mean(0) ** 0.5).tolist(),
            "largest_jump": float(jumps.max()),
            "at_limit": float((jumps > 0.999).mean()),
            "reversals": reversals(own),
            "statuses": _shares(self.statuses[name]) if name in self.statuses else {},
        }

    def to_json(self, chosen: Any = slice(None)) -> dict[str, Any]:
        rows = {name: self.figures(name, chosen) for name in self.paths}
        own = rows[AGENT]
        is_ahead = own["relative_error_interval"][1] < 1 and own["fidelity_interval"][0] > 0
        is_behind = own["relative_error"] >= 1 and own["fidelity"] <= 0
        verdict = (
            "mixed" if len(self.steps) < FEWEST_STARTS else "better" if is_ahead else "worse" if is_behind else "mixed"
        )
        # Other actions need not add up to where a robot is, and a log of them seldom takes the direct way.
        verdict = verdict if verdict == "better" or self.limits.is_absolute[chosen].any() else "undecidable"
        drift = np.abs(self.resting - self.resting[:, :1])[..., chosen].max()
        return {
            "verdict": verdict,
            "score": own["fidelity"],
            "starts": len(self.steps),
            "episodes": np.unique(self.episodes).tolist(),
            "ahead": self.resting.shape[1] - 1,
            "names": np.array(self.names)[chosen].tolist(),
            "rows": rows,
            "at_goal": {"drift": float(drift), "statuses": _shares(self.resting_statuses)},
        }

    @cached_property
    def summary(self) -> dict[str, Any]:
        return self.to_json()


def _shares(statuses: np.ndarray) -> dict[str, float]:
    return {status: count / statuses.size for status, count in Counter(statuses.ravel().tolist()).most_common()}


def evaluate_offline(
    model: WorldModel | StrPath,
    data: Data,
    *,
    cost: str | None = None,
    planner: Planning = None,
    goals: int = 200,
    ahead: int | None = None,
    episodes: range | None = None,
    controls: bool = True,
    seed: int = 0,
    device: str = "auto",
    progress: Progress = silent,
) -> Comparison:
    """Compare at up to `goals` moments of the episodes that the model did not train on, with goals `ahead` steps on."""
    require_positive(goals=goals, ahead=ahead)
    require(
        goals <= MOST_STARTS and (ahead or 0) <= MOST_STEPS,
        f"--goals and --ahead end at {MOST_STARTS:,} and {MOST_STEPS:,}.",
    )
    require(seed >= 0, f"--seed must not be negative, but is {seed}.")
    model = model if isinstance(model, WorldModel) else load(model, device)
    unseen = matched(model, data).seen_in(model.record)[1]
    unseen = unseen if episodes is None else unseen.where(np.isin(unseen.numbers, episodes))
    require(len(unseen), "The model was trained on every one of these episodes. Give some that it has not seen.")
    require(not (cause := obstacle(model, unseen, ahead)), f"{cause} With a simulator, pass --env.")
    return compare(model, unseen, goals, ahead, seed, cost, planner, controls, progress)


def _usable(model: WorldModel, corpus: Corpus, ahead: int | None) -> Corpus:
    names = [OBSERVED + name for name in model.config.modalities]
    is_whole = corpus.has(names, corpus.starts).all(1) & corpus.is_active
    return corpus.where(is_whole & (corpus.lengths > max(ahead or 0, 2, model.action_block) + 1))


def obstacle(model: WorldModel, corpus: Corpus, ahead: int | None = None) -> str | None:
    """Say why no comparison can be made on these episodes, if so."""
    if model.action_codec is None or model.codec.space.choices:
        return "Only continuous actions can be compared with a log."
    if not len(_usable(model, corpus, ahead)):
        return "No unseen episode is long enough, and has both actions and every modality."
    return None


@torch.no_grad()
def compare(
    model: WorldModel,
    corpus: Corpus,
    starts: int,
    ahead: int | None = None,
    seed: int = 0,
    cost: str | None = None,
    planner: Planning = None,
    controls: bool = True,
    progress: Progress = silent,
) -> Comparison:
    """`controls` adds the agent with a picture alone as its goal, where it observes more, and with a wrong goal."""
    corpus, block, rng = _usable(model, corpus, ahead), model.action_block, np.random.default_rng(seed)
    usual = round(SECONDS_AHEAD * model.schema.rate) if model.schema.rate else STEPS_AHEAD
    ahead = max(ahead or min(usual, STEPS_AHEAD * 4, int(corpus.lengths.max()) // 2), 2, block)
    rooms = np.maximum(corpus.lengths - ahead - 1, 0)
    picks = np.sort(rng.choice(rooms.sum(), min(starts, rooms.sum()), replace=False))
    owners = np.searchsorted(rooms.cumsum(), picks, side="right")
    rows = corpus.starts[owners] + 1 + picks - (rooms.cumsum() - rooms)[owners]
    logged = corpus.actions.take(rows[:, None] + np.arange(-1, ahead)).astype(np.float64)
    policy = _Imagining(model, cost, planner, seed=seed, compile=False, settings=_NEVER_FROZEN)
    limits, last = policy.limits, logged[:, 0]

    def seen(at: np.ndarray, names: Sequence[str] = tuple(model.config.modalities)) -> Seen:
        columns = {name: corpus.observations[name].take(at) for name in names}
        return {name: rows_to_text(x) if name in model.config.text else x for name, x in columns.items()}

    def as_paths(commands: np.ndarray) -> Paths:
        moves = np.concatenate([0 * commands[:, :1], commands[:, 1:] - limits.rest], 1)
        return np.where(limits.is_absolute, commands, moves.cumsum(1))

    everything = list(model.config.modalities)
    cameras = [name for name in everything if model.config.kind(name) == "image"]
    goals = {AGENT: (rows + ahead, everything)}
    if controls and model.config.fills and 0 < len(cameras) < len(everything):
        goals[PICTURE] = rows + ahead, cameras
    if controls:
        goals[WRONG] = rng.permutation(rows) + ahead, goals.get(PICTURE, goals[AGENT])[1]
    paths, statuses = {LOG: as_paths(logged)}, {}
    for done, (name, (ends, names)) in enumerate(goals.items()):
        progress("compare with the log", done / len(goals), name)
        parts = [
            _drive(policy, seen(rows[some]), seen(ends[some], names), last[some], ahead, imagines=True)
            for some in np.array_split(np.arange(len(rows)), -(-len(rows) // STARTS_AT_ONCE))
        ]
        commands, said = map(np.concatenate, zip(*parts, strict=True))
        paths[name], statuses[name] = as_paths(commands), said[:, 0]
    few = rng.permutation(len(rows))[: len(rows) // STARTS_PER_RESTING + 1]
    resting, said = _drive(policy, seen(rows[few]), seen(rows[few]), last[few], ahead, imagines=False)
    progress("compare with the log", 1.0, "")
    sensed = limits.at_rest(seen(rows + ahead, list(model.config.sensors)), len(rows))
    first, end = paths[LOG][:, :1], np.where(limits.is_absolute & np.isfinite(sensed), sensed, paths[LOG][:, -1])
    paths[HOLD] = first.repeat(ahead + 1, 1)
    paths[LINE] = first + np.linspace(0, 1, ahead + 1)[:, None] * (end[:, None] - first)
    spreads = model.codec.std.cpu().numpy().astype(np.float64)
    moves = np.less(limits.space.low, limits.space.high)
    return Comparison(
        paths,
        statuses,
        as_paths(resting),
        said,
        model.schema.action_names or [f"a{index}" for index in range(len(spreads))],
        np.maximum(spreads, np.median(spreads[moves]) if moves.any() else 1),  # so that idle joints count for little
        limits,
        block,
        corpus.numbers[owners],
        rows - corpus.edges[corpus.numbers[owners]],
    )


_NEVER_FROZEN = [
    f"safety.freeze=[{MOST_STEPS + 1},{MOST_STEPS + 1}]"
]  # The agent is handed its first frame throughout.


class _Imagining(LocalPolicy):
    imagined: np.ndarray | None = None  # the latents that take the place of any observation's

    def encode(self, observation: Observation) -> Trail:
        return super().encode(observation) if self.imagined is None else self.profile.at(self.imagined)


def _drive(
    policy: _Imagining, start: Seen, goal: Seen, last: np.ndarray, steps: int, imagines: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Give the commands, which begin with `last`, and the statuses."""
    model, agent, policy.imagined = policy.model, SteppedAgent(policy, None, False), None
    agent.reset(goal)
    state, commands, statuses = model.begin(model.without_novelty(model.encode(start).latent)), [last], []
    for step in range(1, steps + 1):
        commands.append(agent.act(start, last if step == 1 else None))
        statuses.append(agent.status)
        if imagines and not step % model.action_block:
            state = model.advance(state, model.chunks(np.stack(commands[-model.action_block :], 1))[:, 0])
            policy.imagined = state.latent.cpu().numpy()
    return np.stack(commands, 1), np.stack(statuses, 1)
