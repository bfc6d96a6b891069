"""A sample of logged moments with what was observed at them, so that a goal can be stated in the user's own terms."""

import zlib
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from plannable.data.episode import kind_of, rows_to_text
from plannable.data.store import STATE, Column
from plannable.heads.base import Fitting, Head
from plannable.model.dynamics import State
from plannable.model.latent_model import LatentModel
from plannable.model.recipe import Options
from plannable.model.table import LatentTable

Layout = dict[str, tuple[list[int], str, int]]
"""Each column's shape, its type, and its bytes once compressed."""


class Logbook(Head):
    """Moments come in a random order. Pictures and sounds are large, so only the first moments have theirs."""

    name = "logbook"
    latents: Tensor  # a chunk before each moment, and at it
    chunks: Tensor  # between those two

    class Settings(Options):
        moments: int = 32_768
        large_rows: int = 4096  # the most pictures or sounds of one modality
        size: int = 8 << 20  # compressed bytes, of all observations together

    def __init__(
        self, settings: Settings, moments: int, latent: int, chunk: int, layout: Layout, state: Layout
    ) -> None:
        super().__init__(settings, moments=moments, latent=latent, chunk=chunk, layout=layout, state=state)
        self.register_buffer("latents", torch.empty(moments, 2, latent, dtype=torch.float16))
        self.register_buffer("chunks", torch.empty(moments, 1, chunk, dtype=torch.float16))
        for index, (_, _, size) in enumerate([*layout.values(), *state.values()]):
            self.register_buffer(f"column_{index}", torch.empty(size, dtype=torch.uint8))

    @classmethod
    def fit(cls, model: LatentModel, table: LatentTable, settings: Any, fitting: Fitting) -> Self | None:
        if not table.corpus.stored:
            return None
        whole = table.acted.having(model.config.modalities)
        table = whole if whole and whole.corpus.lengths.max() > table.block else table.acted
        corpus, windows = table.corpus, table.windows(2, settings.moments)
        rows, share = table.stored_rows(windows[:, 1]), settings.size // len(model.config.modalities)
        columns = {name: corpus.stored[name] for name in model.config.modalities if table is whole}
        packed = {
            name: _packed(column, rows if name in model.config.sensors else rows[: settings.large_rows], share)
            for name, column in columns.items()
            if all(part.shape[1:] == column.row_shape for part in column.parts)
        }
        states = (
            {STATE: _packed(corpus.state, rows, settings.size)} if corpus.state and table.states is not None else {}
        )
        layouts = [{name: layout for name, (layout, _) in each.items()} for each in (packed, states)]
        head = cls(settings, len(rows), model.config.latent, model.config.chunk, *layouts)
        content = {f"column_{index}": x for index, (_, x) in enumerate([*packed.values(), *states.values()])}
        head.load_state_dict(content | dict(zip(("latents", "chunks"), table.state(windows).tensors, strict=True)))
        return head

    @property
    def moments(self) -> State:
        return State(self.latents.float(), self.chunks.float())

    def observed(self, name: str) -> np.ndarray | None:
        """Give a modality as the dataset had it."""
        layout = self.shape["layout"]
        if name not in layout:
            return None
        rows = self._unpacked(list(layout).index(name), *layout[name][:2])
        return rows_to_text(rows) if kind_of(name, rows.shape[1:], rows.dtype) == "text" else rows

    def states(self) -> np.ndarray | None:
        """Give the logged states. They only ever label moments, and no agent sees one while it acts."""
        layout = self.shape["state"].get(STATE)
        return self._unpacked(len(self.shape["layout"]), *layout[:2]) if layout else None

    def _unpacked(self, index: int, shape: list[int], dtype: str) -> np.ndarray:
        content = zlib.decompress(self.get_buffer(f"column_{index}").cpu().numpy().data)
        return np.frombuffer(bytearray(content), dtype).reshape(shape)


def _packed(column: Column, rows: np.ndarray, size: int) -> tuple[tuple[list[int], str, int], Tensor]:
    """Compress rows until they or the bytes run out."""
    packer, content, count = zlib.compressobj(3), bytearray(), 0
    step = max(1, (1 << 18) // column.parts[0][0].nbytes)
    while count < len(rows) and len(content) < size:
        content += packer.compress(column.take(rows[count : (count := min(count + step, len(rows)))]).tobytes())
    content += packer.flush()
    return ([count, *column.row_shape], column.dtype.str, len(content)), torch.frombuffer(content, dtype=torch.uint8)
