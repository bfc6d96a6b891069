"""What a model remembers and what a ledger holds, as one table that training can use. Neither needs the frames."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from plannable.data.corpus import Corpus
from plannable.loop.log import Log
from plannable.model.world_model import WorldModel
from plannable.training.calibration import UNTRIED
from plannable.training.table import LatentTable


@dataclass(frozen=True)
class Experience:
    """Unbroken runs of frames."""

    latents: Float[Tensor, "rows latent"]
    actions: Float[Tensor, "rows action"]
    is_exact: Bool[Tensor, "rows"]  # a ledger has no latents within a chunk, so those are interpolated
    lengths: Int[np.ndarray, "runs"]
    is_active: Bool[np.ndarray, "runs"]
    numbers: Int[np.ndarray, "runs"]  # of the episodes that they come from, or -1 for a ledger's

    @classmethod
    def remembered(cls, model: WorldModel) -> "Experience":
        memory = model.part("memory")
        slots, lengths = memory.slots.long(), memory.starts.diff().cpu().numpy()
        is_active = (memory.tried[slots[memory.starts[:-1]], 0] != UNTRIED).cpu().numpy()
        is_exact = torch.ones_like(slots, dtype=torch.bool)
        return cls(
            memory.latents[slots].float(), memory.actions, is_exact, lengths, is_active, memory.episodes.cpu().numpy()
        )

    @classmethod
    def logged(cls, log: Log, device: torch.device) -> "Experience":
        block, begins = log.actions.shape[1], log.predecessors() == 0
        shares = np.arange(block + 1, dtype=np.float32)[:, None] / block
        latents = log.before[:, None] * (1 - shares) + log.after[:, None] * shares
        actions = np.concatenate([log.actions, log.actions[:, -1:]], 1)
        kept = np.ones(latents.shape[:2], bool)
        kept[:, -1] = np.roll(begins, -1)  # elsewhere, the next transition begins with that frame
        is_exact = np.broadcast_to(np.arange(block + 1) % block == 0, kept.shape)
        lengths = np.diff([*np.flatnonzero(begins), len(log)]).astype(int) * block + 1
        frames, taken, exact = (torch.from_numpy(x[kept]).to(device) for x in (latents, actions, is_exact))
        return cls(frames, taken, exact, lengths, np.ones(len(lengths), bool), np.full(len(lengths), -1))

    def __add__(self, other: "Experience") -> "Experience":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Experience(*(torch.cat(pair) if isinstance(pair[0], Tensor) else np.concatenate(pair) for pair in pairs))  # type: ignore[arg-type]

    def owners(self) -> Int[np.ndarray, "rows"]:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def only(self, rows: Bool[np.ndarray, "rows"], shortest: int) -> "Experience":
        """Runs break where rows are left out, and pieces of fewer than `shortest` frames go too."""
        owners = self.owners()
        pieces = np.cumsum(np.diff(owners, prepend=-1).astype(bool) | ~np.roll(rows, 1))
        rows = rows & (np.bincount(pieces, rows)[pieces] >= shortest)
        _, firsts, lengths = np.unique(pieces[rows], return_index=True, return_counts=True)
        runs, kept = owners[rows][firsts], torch.from_numpy(rows)
        return Experience(
            self.latents[kept],
            self.actions[kept],
            self.is_exact[kept],
            lengths,
            self.is_active[runs],
            self.numbers[runs],
        )

    def table(self, model: WorldModel) -> LatentTable:
        corpus = Corpus.of_actions(self.actions.cpu().numpy(), self.lengths, self.is_active, model.codec.space)
        return LatentTable(model, corpus, self.latents[None], self.is_exact, self.numbers)
