"""Whether actions look shifted against the observations.

For each offset, a linear fit explains the change of the state from the state and the action that many
rows away. A shift shows as one offset that fits far better than none. Absolute targets run ahead
of a servo's state by nature, so for them only actions that come too late are a fault.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float

from plannable.data.episode import Episode, is_image, is_text

REACH = 12  # offsets that are tried, either way
SAMPLED_STEPS, STEPS_PER_EPISODE, WIDEST = 4000, 500, 64
EXPLAINED = 0.2  # the share of a dimension's change that some offset must explain for it to count
DECISIVE = 0.75  # the best offset's error over that of no offset
TRACKING = 0.7  # the share of the actions' variance that the state explains when they are its targets


@dataclass(frozen=True)
class Alignment:
    verdict: Literal["aligned", "shifted", "unclear"]
    shift: int  # the value of --shift-actions that would mend it
    message: str


def check_alignment(episodes: Iterable[Episode]) -> Alignment:
    logs: list[tuple[np.ndarray, np.ndarray]] = []
    steps = 0
    for episode in episodes:
        if episode.actions is not None and (signal := _signal(episode)) is not None:
            if not logs or signal.shape[1] == logs[0][0].shape[1]:
                logs.append((signal, np.asarray(episode.actions[: len(signal) - 1, :WIDEST], np.float64)))
                steps += len(signal)
            if steps >= SAMPLED_STEPS:
                break
    if not logs:
        return Alignment("unclear", 0, "There are no actions to check.")
    reach = min(REACH, max(1, (int(np.median([len(actions) for _, actions in logs])) - 1) // 4))
    rows = [(signal, actions, np.arange(reach, len(actions) - reach)) for signal, actions in logs]
    before, after = (np.concatenate([signal[t + later] for signal, _, t in rows]) for later in (0, 1))
    offsets = np.arange(-reach, reach + 1)
    taken = [np.concatenate([actions[t + offset] for _, actions, t in rows]) for offset in offsets]
    if len(before) < 3 * (before.shape[1] + taken[0].shape[1] + 1):
        return Alignment("unclear", 0, "There are too few steps to tell whether the actions are shifted.")
    changes = _residuals(before, after - before)
    moving = changes.var(0) > 1e-10 * before.var(0) + 1e-30
    changes = changes[:, moving] / changes[:, moving].std(0)
    errors = np.array([_residuals(_residuals(before, actions), changes).var(0) for actions in taken])
    chance = (2 * taken[0].shape[1] + 8) / len(before)  # what the best of many offsets explains of noise
    errors = errors[:, errors.min(0, initial=1) < 1 - EXPLAINED - chance]
    if not errors.size:
        return Alignment(
            "unclear", 0, "The actions explain too little of the changes to tell whether they are shifted."
        )
    errors = errors.mean(1) + 1e-9
    best = int(offsets[errors.argmin()])
    if errors.min() > DECISIVE * errors[reach]:
        return Alignment("aligned", 0, "The actions line up with the changes that follow them.")
    varying = taken[reach][:, taken[reach].std(0) > 1e-9]
    if best < 0 and np.mean(_residuals(before, varying).var(0) / varying.var(0)) < 1 - TRACKING:
        return Alignment("aligned", 0, "The actions are targets that the state follows with a lag, as a servo's does.")
    return Alignment(
        "shifted",
        best,
        f"The actions look shifted: each change is best explained by the action {abs(best)} row(s) "
        f"{'later' if best > 0 else 'earlier'}. Unless the robot really responds so, import again with "
        f"--shift-actions {best}.",
    )


def _residuals(inputs: Float[np.ndarray, "n inputs"], targets: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
    inputs, targets = inputs - inputs.mean(0), targets - targets.mean(0)
    inputs = inputs / (inputs.std(0) + 1e-9)
    gram = inputs.T @ inputs + 1e-8 * len(inputs) * np.eye(inputs.shape[1])
    return targets - inputs @ np.linalg.solve(gram, inputs.T @ targets)


def _signal(episode: Episode) -> Float[np.ndarray, "frames d"] | None:
    """Give the logged state, or else the sensors, or else where each colour of the first camera is."""
    seen = [values[:STEPS_PER_EPISODE] for values in episode.observations.values() if not is_text(values)]
    vectors = [values for values in seen if values.ndim == 2 and values.shape[1] <= WIDEST]
    if episode.state is not None or vectors:
        signal = np.concatenate(vectors, 1) if episode.state is None else episode.state[:STEPS_PER_EPISODE]
        return np.asarray(signal[:, :WIDEST], np.float64)
    frames = next((values for values in seen if is_image(values.shape[1:])), None)
    if frames is None:
        return None
    stride = max(1, max(frames.shape[1:3]) // 32)
    places = np.arange(frames[0].size).reshape(frames.shape[1:])[::stride, ::stride]
    small = frames.reshape(len(frames), -1).take(places.ravel(), 1)  # far faster than copying a strided view
    down, across = np.meshgrid(*(np.linspace(-1, 1, side) for side in places.shape[:2]), indexing="ij")
    weights = np.kron(np.stack([across, down, np.ones_like(down)], -1).reshape(-1, 3) / down.size, np.eye(3))
    return (small @ weights.astype(np.float32)).astype(np.float64)
