"""Tell a ledger or a server of every chunk that an agent completes."""

import uuid

import numpy as np
from jaxtyping import Bool, Float
from torch import Tensor

from plannable.data.modalities import rows_to_text
from plannable.data.transitions import Sink, Trail, Transitions, stacked
from plannable.model.state import State
from plannable.model.world_model import WorldModel


class Reporter:
    def __init__(self, model: WorldModel, sink: Sink, keep_observations: bool) -> None:
        self._model = model
        self._sink = sink
        self._keeps = keep_observations
        self._encoder = model.fingerprint()
        model.part("surprise")
        self.restart()

    def restart(self) -> None:
        self._episodes: list[str] = []
        self._frames: list[dict[str, np.ndarray]] = []
        self._step = 0

    def narrow(self, keep: Bool[np.ndarray, "problems"]) -> None:
        self._episodes = [name for name, kept in zip(self._episodes, keep, strict=False) if kept]
        self._frames = [{name: values[keep] for name, values in frame.items()} for frame in self._frames]

    def see(self, flat: dict[str, Tensor]) -> None:
        if self._keeps:
            frame = {name: values.cpu().numpy().copy() for name, values in flat.items()}
            self._frames.append(
                frame | {name: rows_to_text(frame[name]) for name in self._model.config.text if name in frame}
            )

    def report(self, path: State) -> Float[np.ndarray, "problems"]:
        """`path` ends with the chunk that has just been done. Returns its surprise."""
        model, count = self._model, len(path.latents)
        self._episodes = self._episodes or [uuid.uuid4().hex for _ in range(count)]
        surprise = model.surprise_of(path).cpu().numpy()
        raw = model.codec.to_raw(path.actions).unflatten(1, (-1, model.action_block))
        frames = stacked(self._frames) if self._keeps else {}
        observations = [{name: x[:, i] for name, x in frames.items()} for i in range(count)] if self._keeps else None
        trails = Trail(path.latents.cpu().numpy(), raw.cpu().numpy())
        steps = np.full(count, self._step)
        self._step, self._frames = self._step + 1, self._frames[-1:]
        self._sink.submit(Transitions(self._encoder, self._episodes, steps, trails, observations, surprise))
        return surprise
