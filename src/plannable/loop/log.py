"""Transitions as they are read back from a ledger, in columns."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int, Shaped


@dataclass(frozen=True)
class Log:
    """Stored transitions, with those of an episode together and in order."""

    ids: Int[np.ndarray, "n"]  # which grow with time
    contributors: Shaped[np.ndarray, "n"]
    episodes: Shaped[np.ndarray, "n"]
    steps: Int[np.ndarray, "n"]
    before: Float[np.ndarray, "n latent"]
    actions: Float[np.ndarray, "n block action"]
    after: Float[np.ndarray, "n latent"]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, chosen: np.ndarray) -> "Log":
        return Log(*(column[chosen] for column in vars(self).values()))

    def predecessors(self) -> Int[np.ndarray, "n"]:
        """How many transitions lead up to each without a break."""
        linked = (np.diff(self.steps) == 1) & (self.after[:-1] == self.before[1:]).all(1)
        linked &= (self.episodes[:-1] == self.episodes[1:]) & (self.contributors[:-1] == self.contributors[1:])
        places = np.arange(len(self))
        return places - np.maximum.accumulate(np.where(np.concatenate([[False], linked])[: len(self)], 0, places))
