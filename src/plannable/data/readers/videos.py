"""A video, or a folder of them. Each is one passive episode, with its sound if it has any."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from plannable.data.episode import PIXELS
from plannable.data.readers import decoding
from plannable.data.readers.source import Request, Source, files_within
from plannable.runtime.errors import PlannableError

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv", ".gif")
AUDIO = "audio"


def recognises(path: Path) -> bool:
    return bool(files_within(path, SUFFIXES))


def open_source(request: Request) -> Source:
    """All frames take the size of the first video that opens."""
    files, size, audible = files_within(request.path, SUFFIXES), None, set()
    for file in files:
        with suppress(PlannableError), decoding.opened(file) as container:  # reading the episode reports it
            size = size or decoding.frame_size(file)
            audible |= {file} if container.streams.audio else set()
    stored = size or decoding.frame_size(files[0])

    def read(episode: int, name: str) -> Iterator[np.ndarray] | None:
        if name == PIXELS:
            return decoding.all_frames(files[episode], stored)
        return decoding.sound(files[episode]) if files[episode] in audible else None

    shapes: dict[str, tuple[int, ...]] = {PIXELS: (*stored, 3), **({AUDIO: (decoding.HEARD,)} if audible else {})}
    return Source("Video", shapes, [None] * len(files), read, files.__getitem__, list(shapes))
