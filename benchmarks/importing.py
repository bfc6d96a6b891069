"""Import against the bare decoders, and memory against the data's size: `python -m benchmarks.importing --help`."""

import io
import os
import shutil
from functools import partial
from pathlib import Path

import av
import h5py
import lance
import numpy as np
import pyarrow as pa
import pyarrow.csv
import tyro
from PIL import Image

import plannable
from benchmarks.peaks import private_peak
from benchmarks.timing import SCRATCH, hardware, header, row, seconds, show

RNG = np.random.default_rng(0)


def moving(frames, height, width):
    """A smooth texture that pans, as a camera's view does."""
    texture = np.array(
        Image.fromarray(RNG.integers(256, size=(40, 120, 3), dtype=np.uint8)).resize((3 * width, height))
    )
    return (np.ascontiguousarray(texture[:, (t * 3) % (2 * width) :][:, :width]) for t in range(frames))


def write_video(path, frames, height=480, width=640):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, height=height, width=width, options={"preset": "veryfast"})
        for frame in moving(frames, height, width):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    return path


def decode_videos(path):
    for file in [path] if path.is_file() else path.rglob("*.mp4"):
        with av.open(file) as container:
            container.streams.video[0].codec_context.thread_type = "AUTO"
            for frame in container.decode(video=0):
                frame.to_ndarray(format="rgb24")


def write_lance(path, episodes=30, frames=100):
    files = [
        (Image.fromarray(x).save(file := io.BytesIO(), "JPEG"), file.getvalue())[1] for x in moving(frames, 224, 224)
    ]
    steps = np.arange(episodes * frames)
    columns = {
        "episode_idx": steps // frames,
        "step_idx": steps % frames,
        "pixels": files * episodes,
        "action": RNG.random(len(steps)),
    }
    lance.write_dataset(pa.table(columns), path)
    return path


def decode_lance(path):
    for batch in lance.dataset(path).to_batches(["pixels"]):
        for file in batch["pixels"].to_pylist():
            np.asarray(Image.open(io.BytesIO(file)))


def write_hdf5(path, episodes=30, frames=100):
    import hdf5plugin

    with h5py.File(path, "w") as file:
        pixels = np.stack(list(moving(frames, 224, 224)) * episodes)
        file.create_dataset("pixels", data=pixels, chunks=(100, 224, 224, 3), **hdf5plugin.Blosc())
        file["action"] = RNG.random((len(pixels), 2))
        file["ep_len"] = [frames] * episodes
        file["ep_offset"] = frames * np.arange(episodes)
    return path


def decode_hdf5(path):
    with h5py.File(path) as file:
        for start in range(0, len(file["pixels"]), 100):
            file["pixels"][start : start + 100]


def write_csv(path, rows=500_000):
    columns = {
        "episode": np.arange(rows) // 500,
        **{f"{n}_{i}": RNG.random(rows).round(5) for n in ("q", "action") for i in range(6)},
    }
    pyarrow.csv.write_csv(pa.table(columns), path)
    return path


def import_times(path, decode):
    """Of decoding alone, of writing as many bytes as import does and waiting for the disk, and of import."""
    out, block = SCRATCH / "out", bytes(RNG.integers(256, size=1 << 20, dtype=np.uint8))

    def write():
        with (out / "rows").open("wb") as file:
            file.writelines([block] * (size >> 20))
            os.fsync(file.fileno())

    os.sync()
    bare, ours = seconds(partial(decode, path)), seconds(partial(plannable.import_dataset, path, out))
    size = sum(file.stat().st_size for file in out.rglob("*.bin"))
    shutil.rmtree(out)
    out.mkdir()
    writing = seconds(write)
    shutil.rmtree(out)
    return bare, writing, ours


def speed(lerobot: Path | None = None):
    """The bare decoder keeps nothing. Import also writes every frame to disk, and waits until it is there."""
    sources = {
        "LeRobot": (lerobot, decode_videos),
        "A 640 × 480 video": (write_video(SCRATCH / "video.mp4", 1500), decode_videos),
        "Lance, 224 px JPEG": (write_lance(SCRATCH / "log.lance"), decode_lance),
        "HDF5, 224 px Blosc": (write_hdf5(SCRATCH / "log.h5"), decode_hdf5),
        "CSV, 500,000 rows": (write_csv(SCRATCH / "log.csv"), pyarrow.csv.read_csv),
    }
    header("Source", "Bare decoder", "Writing the rows alone", "Import", "Share of the decoder's speed", "Of both")
    for name, (path, decode) in sources.items():
        if path:
            bare, writing, ours = np.median([import_times(path, decode) for _ in range(5)], 0)
            row(name, show(bare), show(writing), show(ours), f"{bare / ours:.0%}", f"{(bare + writing) / ours:.0%}")


def memory(episodes: int = 1000):
    """TwoRoom through HDF5, and one long video."""
    peaks = {}
    for times in (1, 10):
        folder = SCRATCH / str(times)
        plannable.export_dataset(plannable.collect("tworoom", folder / "logged", times * episodes), folder / "log.h5")
        for name, command in {
            "import, HDF5": ("import", folder / "log.h5", "--out", folder / "data"),
            "import, a video": (
                "import",
                write_video(folder / "a.mp4", 300 * times, 168, 224),
                "--out",
                folder / "video",
            ),
            "train": ("train", folder / "data", "--out", folder / "model", "--steps", 100),
        }.items():
            peaks.setdefault(name, []).append(private_peak(*command))
    header("Command", "Private memory", "With ten times the data", "Ratio")
    for name, (small, large) in peaks.items():
        row(name, f"{small:.0f} MB", f"{large:.0f} MB", f"{large / small:.2f}")


if __name__ == "__main__":
    print(hardware())
    tyro.extras.subcommand_cli_from_dict({"speed": speed, "memory": memory})
