"""Training windows, drawn from a corpus."""

import numpy as np
from jaxtyping import Int

from plannable.data.corpus import Corpus
from plannable.runtime.errors import require


class Windows:
    """Uniform draws of `frames` frames, `stride` steps apart, that never cross an episode's end."""

    def __init__(self, corpus: Corpus, frames: int, stride: int) -> None:
        self._span, self._stride, self._starts = (frames - 1) * stride, stride, corpus.starts
        self._edges = np.concatenate([[0], np.maximum(corpus.lengths - self._span, 0).cumsum()])
        require(len(self), f"No episode lasts the {self._span} steps of a window. Bring longer episodes.")

    def __len__(self) -> int:
        return int(self._edges[-1])

    def sample(
        self, count: int, rng: np.random.Generator
    ) -> tuple[Int[np.ndarray, "count frames"], Int[np.ndarray, "count steps"]]:
        """The rows of the frames, and the rows of every action between them."""
        picks = rng.integers(len(self), size=count)
        episodes = np.searchsorted(self._edges, picks, side="right") - 1
        rows = (self._starts[episodes] + picks - self._edges[episodes])[:, None] + np.arange(self._span + 1)
        return rows[:, :: self._stride], rows[:, :-1]
