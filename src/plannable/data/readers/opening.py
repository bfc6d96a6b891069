"""Recognise a foreign dataset, after fetching or unpacking it if need be."""

import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from plannable.data.readers import diffusion_policy, hdf5, lance, lerobot, minari, ogbench, tables, videos
from plannable.data.readers.source import Request, Source, reading
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.files import StrPath
from plannable.runtime.hub import has_dataset_file, hub_dataset, is_hub_name

DATASETS = (lerobot, minari, diffusion_policy, lance, hdf5, ogbench)
LOOSE_FILES = (videos, tables)
CHECKPOINT_FILES = "config.json", "weights.pt"


def is_checkpoint(source: StrPath) -> bool:
    """A LeWM checkpoint's folder, or a name on the hub that is no LeRobot dataset."""
    if is_hub_name(source):
        return not has_dataset_file(str(source), lerobot.INFO)
    is_dataset = any(reader.recognises(Path(source)) for reader in DATASETS)
    return not is_dataset and any((Path(source) / name).exists() for name in CHECKPOINT_FILES)


@contextmanager
def open_source(
    source: StrPath, episode_column: str | None = None, scratch: Path | None = None, metadata_only: bool = False
) -> Iterator[Source]:
    """Temporary files go under `scratch`, by default the system's folder for them."""
    path = hub_dataset(str(source), ["meta/*"] if metadata_only else None) if is_hub_name(source) else Path(source)
    require(path.exists(), f"{path} does not exist. Check the path.")
    with tempfile.TemporaryDirectory(prefix=".plannable-", dir=scratch, ignore_cleanup_errors=True) as folder:
        if path.suffix == ".zst" and path.is_file():
            path = _unpacked(path, Path(folder) / "unpacked")
        yield _recognised(Request(path, Path(folder), episode_column))


def _recognised(request: Request) -> Source:
    path = request.path
    for reader in DATASETS:
        if reader.recognises(path):
            return reader.open_source(request)
    if path.is_dir():
        within = [child for child in sorted(path.iterdir()) if any(reader.recognises(child) for reader in DATASETS)]
        require(len(within) < 2, f"{path} holds several datasets: {[child.name for child in within[:8]]}. Name one.")
        if within:
            return _recognised(replace(request, path=within[0]))
        is_partial = (path / "data/chunk-000").exists() or (path / "meta/episodes.jsonl").exists()
        require(not is_partial, f"{path / lerobot.INFO} is missing. Download the LeRobot dataset again.")
    loose = [reader for reader in LOOSE_FILES if reader.recognises(path)]
    require(len(loose) < 2, f"{path} holds both videos and tables, which cannot be paired. Put them in two folders.")
    if loose:
        return loose[0].open_source(request)
    with reading(path):
        raise PlannableError(
            f"{path} is in no format that plannable reads. It reads LeRobot, stable-worldmodel's HDF5 and Lance, "
            "Minari, OGBench, Diffusion Policy Zarr, videos, CSV and Parquet logs, and LeWM checkpoints."
        )


def _unpacked(archive: Path, folder: Path) -> Path:
    import pyarrow as pa

    folder.mkdir()
    with reading(archive), pa.input_stream(archive, "zstd") as stream:
        if archive.stem.endswith(".tar"):
            with tarfile.open(fileobj=stream, mode="r|") as tar:
                tar.extractall(folder, filter="data")
            return folder
        with (folder / archive.stem).open("wb") as file:
            shutil.copyfileobj(stream, file, 1 << 20)
    return folder / archive.stem
