"""stable-worldmodel's Lance: one table with `episode_idx` and `step_idx`, and frames as JPEG."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from plannable.data.readers.encoded import arrow_blocks, arrow_shapes
from plannable.data.readers.source import Request, Source, reading
from plannable.runtime.errors import optional_import, require

EPISODE, STEP = "episode_idx", "step_idx"
ROWS_PER_READ = 512


def recognises(path: Path) -> bool:
    return (path / "_versions").is_dir()


def open_source(request: Request) -> Source:
    lance = optional_import("lance", "lance")
    with reading(path := request.path):
        table = lance.dataset(path)
        require({EPISODE, STEP} <= set(table.schema.names), f"{path} has no columns {EPISODE} and {STEP}.")
        owners, steps = (column.to_numpy() for column in table.to_table([EPISODE, STEP]).columns)
        shapes = arrow_shapes(table.take([0]).drop_columns([EPISODE, STEP]))
    order = np.lexsort((steps, owners))
    episodes = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)

    def read(episode: int, name: str) -> Iterator[np.ndarray]:
        rows = episodes[episode]
        require((np.diff(steps[rows]) == 1).all(), f"its {STEP} skips or repeats a step.")
        with reading(path):
            for first in range(0, len(rows), ROWS_PER_READ):
                yield from arrow_blocks(table.take(rows[first : first + ROWS_PER_READ], [name])[name], name)

    lengths = list(map(len, episodes))
    return Source("stable-worldmodel Lance", shapes, lengths, read, lambda episode: path, states=("state", "proprio"))
