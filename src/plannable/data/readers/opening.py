"""Recognise a foreign dataset, after fetching or unpacking it if need be."""

import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from plannable.data.readers import decoding, diffusion_policy, hdf5, lance, lerobot, minari, ogbench, tables
from plannable.data.readers.source import Request, Source, reading
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.files import StrPath, read_json
from plannable.runtime.hub import NoRevision, NotOnHub, Repository, is_hub_name

DATASETS = (lerobot, minari, diffusion_policy, lance, hdf5, ogbench)
LOOSE_FILES = (decoding, tables)
CHECKPOINT_CONFIG, CHECKPOINT_WEIGHTS = "config.json", "weights.pt"


def is_checkpoint(source: StrPath) -> bool:
    """Recognise a LeWM checkpoint's folder or file of weights, or a name on the hub that is no LeRobot dataset."""
    if is_hub_name(source):
        try:
            return not Repository.named(source, "dataset").file(lerobot.INFO)
        except NoRevision:
            raise
        except NotOnHub:
            return True
    path = Path(source)
    is_dataset = any(reader.recognises(path) for reader in DATASETS)
    return not is_dataset and bool(checkpoint_weights(path) or (path / CHECKPOINT_CONFIG).exists())


def checkpoint_weights(path: Path) -> Path | None:
    """Give the file itself, or in a folder the final weights, or else those of the last epoch."""
    if path.is_file():
        return path if path.suffix == ".pt" else None
    epochs = {int(n[1]): file for file in path.glob("*.pt") if (n := re.fullmatch(r"weights_epoch_(\d+)", file.stem))}
    return path / CHECKPOINT_WEIGHTS if (path / CHECKPOINT_WEIGHTS).is_file() else epochs.get(max(epochs, default=0))


@contextmanager
def open_source(
    source: StrPath, episode_column: str | None = None, scratch: Path | None = None, fill_missing_chunks: bool = False
) -> Iterator[Source]:
    """Temporary files go under `scratch`, by default the system's folder for them.

    Of a dataset on the hub only the metadata is downloaded, until `Source.prepare` asks for more.
    """
    with ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(prefix=".plannable-", dir=scratch, ignore_cleanup_errors=True)
        request = Request(Path(source), Path(stack.enter_context(folder)), stack, episode_column, fill_missing_chunks)
        if is_hub_name(source):
            repository = Repository.named(source, "dataset")
            path = _metadata(repository)  # a folder that is named after its commit
            request = replace(request, path=path, fetch=replace(repository, revision=path.name).folder)
        require(request.path.exists(), f"{request.path} does not exist. Check the path.")
        if request.path.suffix == ".zst" and request.path.is_file():
            request = replace(request, path=_unpacked(request.path, request.scratch / "unpacked"))
        yield _recognised(request)


def _metadata(repository: Repository) -> Path:
    """Give the metadata at the tag of the dataset's version, which LeRobot itself reads, if there is such a tag."""
    if repository.revision is None:
        tagged = replace(repository, revision=str(read_json(repository.file(lerobot.INFO)).get("codebase_version")))
        with suppress(NotOnHub):
            return tagged.folder(["meta/*"])
    return repository.folder(["meta/*"])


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
