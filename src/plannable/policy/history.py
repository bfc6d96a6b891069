"""An episode as the model has seen it, and the report of each of its chunks. It needs no torch."""

import uuid

import numpy as np
from jaxtyping import Bool, Float

from plannable.data.observations import Seen
from plannable.data.transitions import Sink, Trail, Transitions
from plannable.policy.interface import Policy


class History:
    def __init__(self, policy: Policy, count: int, sink: Sink | None, keep_observations: bool) -> None:
        self._policy, self._sink, self._keeps = policy, sink, keep_observations
        self._names = np.array([uuid.uuid4().hex for _ in range(count if sink else 0)])
        self._trail: Trail | None = None
        self._step, self._sound_chunks = -2, np.zeros(count, int)

    def advance(
        self,
        step: int,
        frames: list[Seen],
        done: Float[np.ndarray, "n block action"] | None,
        is_sound: Bool[np.ndarray, "n"],
    ) -> Trail:
        """The state at the start of chunk number `step`, to which the chunk `done` and its `frames` have led.

        Where a step was skipped, or the sensors were not `is_sound`, the past is forgotten and nothing is reported.
        """
        profile = self._policy.profile
        before, self._trail = self._trail, None  # until this step is through, so that a second try reports nothing
        here = self._policy.encode(frames[-1])
        if before is None or done is None or step != self._step + 1 or not is_sound.any():
            self._sound_chunks[:] = 0
        else:
            path = before.after(np.nan_to_num(done), here.latent)
            self._sound_chunks = is_sound * (self._sound_chunks + 1)
            self._report(path, frames, self._sound_chunks >= path.actions.shape[1])
            path.latents[~is_sound] = here.latents[~is_sound]
            here = path.last(profile.history)
        self._trail, self._step = here, step
        return here

    def narrow(self, keep: Bool[np.ndarray, "n"]) -> None:
        self._names, self._sound_chunks = self._names[keep[: len(self._names)]], self._sound_chunks[keep]
        self._trail = self._trail and self._trail[keep]

    def _report(self, path: Trail, frames: list[Seen], rows: Bool[np.ndarray, "n"]) -> None:
        if self._sink is None or not rows.any():
            return
        observations = None
        if self._keeps:
            names = [name for name in frames[0] if all(name in frame for frame in frames)]
            observations = [
                {name: np.stack([x[name][row] for x in frames]) for name in names} for row in np.flatnonzero(rows)
            ]
        steps = np.full(rows.sum(), self._step)
        self._sink.submit(
            Transitions(self._policy.profile.encoder, self._names[rows].tolist(), steps, path[rows], observations)
        )
