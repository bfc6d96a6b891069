"""A video, or a folder of them. Each is one passive episode, with its sound if it has any."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from plannable.data.episode import PIXELS
from plannable.data.readers import decoding
from plannable.data.readers.source import Feature, Request, Source, files_within
from plannable.runtime.errors import PlannableError, require

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv", ".gif")
AUDIO, TIME = "audio", "time"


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
        file = files[episode]
        if name == TIME:
            return iter([decoding.frame_times(file)])
        if name == AUDIO:
            return decoding.sound(file) if file in audible else None
        own = decoding.frame_size(file, stored)
        require(
            own == stored, f"its frames have the shape {own}, and would be squashed into the first video's {stored}."
        )
        return decoding.all_frames(file, stored)

    features = {PIXELS: Feature("camera", (*stored, 3)), TIME: Feature("numbers")}
    features |= {AUDIO: Feature("numbers", (decoding.HEARD,))} if audible else {}
    return Source("Video", features, [None] * len(files), read, files.__getitem__, [AUDIO], clocks=[TIME])
