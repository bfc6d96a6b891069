"""Decode videos, and read a folder of them as passive episodes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from plannable.data.episode import AUDIO_RATE, PIXELS
from plannable.data.images import MAX_STORED_SIZE, fitted_size
from plannable.data.readers.source import FRAMES_PER_BLOCK, Feature, Request, Source, files_within, reading
from plannable.runtime.errors import PlannableError, require

HEARD = AUDIO_RATE // 5  # samples before each frame that go with it, whatever the frame rate
SAME_SHAPE = 0.03  # the share by which two aspect ratios may differ, since sizes are rounded
SLACK_SECONDS = 0.5  # by which a stream may end before its container says


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Open it as an open file, and with no protocol allowed, so that a playlist cannot name other files or hosts."""
    import av

    with reading(path), path.open("rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as container:
        require(container.streams.video, f"{path} is truncated, or holds no video.")
        codec = container.streams.video[0].codec_context
        codec.thread_type = "AUTO" if codec.height > MAX_STORED_SIZE else "NONE"
        yield container


def frame_size(path: Path, like: tuple[int, int] | None = None) -> tuple[int, int]:
    """Give the stored size of its frames: upright and at most 224 px, or `like` if that has their shape."""
    with opened(path) as container:
        frame = next(container.decode(video=0))
        height, width = (frame.height, frame.width)[:: -1 if _turns(frame) % 2 else 1]
    return like if like and abs(height * like[1] / (width * like[0]) - 1) < SAME_SHAPE else fitted_size(height, width)


def frame_times(path: Path) -> Float[np.ndarray, "frames"]:
    """When each frame is shown, in seconds. Nothing is decoded."""
    with opened(path) as container:
        unit, packets = float(container.streams.video[0].time_base), container.demux(video=0)
        stamps = [p.dts if p.pts is None else p.pts for p in packets if p.size and not p.is_discard]
    return np.sort([stamp for stamp in stamps if stamp is not None]) * unit


def nearest(shown: Float[np.ndarray, "frames"], times: Float[np.ndarray, "rows"]) -> Int[np.ndarray, "rows"]:
    return np.rint(np.interp(times, shown, np.arange(len(shown)))).astype(int)


def all_frames(path: Path, size: tuple[int, int]) -> Iterator[np.ndarray]:
    with opened(path) as container:
        yield from _blocks(_whole(container, path), size)


def frames_at(path: Path, times: Float[np.ndarray, "frames"], size: tuple[int, int]) -> Iterator[np.ndarray]:
    """Give the frames that are shown at these of its `frame_times`, which must not go back."""
    with opened(path) as container:
        stream = container.streams.video[0]
        if times[0] > SLACK_SECONDS:
            container.seek(int((times[0] - SLACK_SECONDS / 10) / stream.time_base), stream=stream)
        yield from _blocks(_shown_at(container.decode(stream), times, path), size)


def sound(path: Path) -> Iterator[Float[np.ndarray, "frames heard"]]:
    """Give for each frame the mono samples that led up to it."""
    import av

    times = frame_times(path)
    with opened(path) as container:
        stream, resampler = container.streams.audio[0], av.AudioResampler("flt", "mono", AUDIO_RATE)
        began = float((stream.start_time or 0) * stream.time_base)
        ends = np.rint((times - began) * AUDIO_RATE).astype(int)
        frames = chain(container.decode(stream), [None])  # which flushes the resampler
        pieces = (piece.to_ndarray()[0] for frame in frames for piece in resampler.resample(frame))
        first = min(int(ends[0]), 0) - HEARD  # the sample at which `held` starts
        held = np.zeros(-first, np.float32)
        for block in np.split(ends, range(FRAMES_PER_BLOCK, len(ends), FRAMES_PER_BLOCK)):
            while first + len(held) < block[-1]:
                held = np.concatenate([held, next(pieces, np.zeros(HEARD, np.float32))])
            yield np.lib.stride_tricks.sliding_window_view(held, HEARD)[block - HEARD - first]
            held, first = held[block[-1] - HEARD - first :], block[-1] - HEARD


def _whole(container: Any, path: Path) -> Iterator[Any]:
    """Give every frame. A decoder stops silently where a file was cut, so compare with what its header promises."""
    stream, packets, end = container.streams.video[0], 0, 0.0
    for packet in container.demux():
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            packets += packet.size > 0
            require(not packet.is_corrupt, f"{path} is truncated or damaged at frame {packets}.")
            yield from packet.decode()
    promised = (container.duration or 0) / 1e6
    require(
        packets >= stream.frames or end >= promised - 1e-3 if stream.frames else end >= promised - SLACK_SECONDS,
        f"{path} is truncated: it ends after {packets} frames and {end:.2f} of its {promised:.2f} s.",
    )


def _shown_at(frames: Iterator[Any], times: np.ndarray, path: Path) -> Iterator[Any]:
    frame: Any = next(frames, None)
    for step, time in enumerate(times.tolist()):
        while frame is not None and frame.time < time - 1e-4:
            frame = next(frames, None)
        require(
            frame is not None and frame.time < time + 1e-4,
            f"{path} is truncated or damaged: it has no frame at {time:.3f} s, for step {step} of {len(times)}.",
        )
        yield frame


def _turns(frame: Any) -> int:
    return round(frame.rotation / 90)


def _blocks(frames: Iterator[Any], size: tuple[int, int]) -> Iterator[np.ndarray]:
    from av.video.reformatter import VideoReformatter

    scaler, converter = VideoReformatter(), VideoReformatter()
    block, count, turns = np.empty((FRAMES_PER_BLOCK, *size, 3), np.uint8), 0, None
    for frame in frames:
        turns = _turns(frame) if turns is None else turns
        height, width = size[:: -1 if turns % 2 else 1]
        # In two steps, each of which has a fast kernel. At the same size, the first does nothing.
        scaled = scaler.reformat(frame, width, height, threads=1)
        pixels = converter.reformat(scaled, format="rgb24", threads=1).to_ndarray()
        block[count] = np.rot90(pixels, turns) if turns else pixels
        count += 1
        if count == FRAMES_PER_BLOCK:
            yield block
            block, count = np.empty_like(block), 0
    if count:
        yield block[:count]


SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".wmv", ".gif")
AUDIO, TIME = "audio", "time"


def recognises(path: Path) -> bool:
    return bool(files_within(path, SUFFIXES))


def open_source(request: Request) -> Source:
    """All frames take the size of the first video that opens."""
    files, size, audible = files_within(request.path, SUFFIXES), None, set()
    for file in files:
        with suppress(PlannableError), opened(file) as container:  # reading the episode reports it
            size = size or frame_size(file)
            audible |= {file} if container.streams.audio else set()
    stored = size or frame_size(files[0])

    def read(episode: int, name: str) -> Iterator[np.ndarray] | None:
        file = files[episode]
        if name == TIME:
            return iter([frame_times(file)])
        if name == AUDIO:
            return sound(file) if file in audible else None
        own = frame_size(file, stored)
        require(
            own == stored, f"its frames have the shape {own}, and would be squashed into the first video's {stored}."
        )
        return all_frames(file, stored)

    features = {PIXELS: Feature("camera", (*stored, 3)), TIME: Feature("numbers")}
    features |= {AUDIO: Feature("numbers", (HEARD,))} if audible else {}
    return Source("Video", features, [None] * len(files), read, files.__getitem__, [AUDIO], clocks=[TIME])
