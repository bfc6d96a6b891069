"""Writes that a kill cannot leave half done, and that remove nothing but what plannable wrote.

Output is built beside its target and then renamed. A folder counts as ours by the content of its manifest, never by
a name alone.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from plannable.runtime.errors import PlannableError, require

StrPath = str | os.PathLike[str]

LITTER = re.compile(r"(.*/)?(\.DS_Store|Thumbs\.db|\..+\.plannable-(staging|lock))")  # of file browsers, and of kills


@dataclass(frozen=True)
class Layout:
    """The files that one kind of folder consists of."""

    manifest: str
    keys: tuple[str, ...]  # that the manifest has in every format version
    others: str  # a pattern for the relative paths of the other files and folders

    def describes(self, folder: Path) -> bool:
        try:
            return set(self.keys) <= read_json(folder / self.manifest).keys()
        except OSError, PlannableError:
            return False

    def owns(self, relative: str) -> bool:
        return relative == self.manifest or bool(re.fullmatch(self.others, relative) or LITTER.fullmatch(relative))

    def strangers(self, folder: Path) -> list[str]:
        """Give what the folder holds beside our files."""
        found = (path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")))
        return [relative for relative in found if not self.owns(relative)]

    def remove(self, folder: Path) -> None:
        """Delete our files, and each folder that this leaves empty. The manifest goes last."""
        paths = [path for path in folder.rglob("*") if self.owns(path.relative_to(folder).as_posix())]
        for path in [*sorted(paths, key=lambda path: (path.name != self.manifest, path), reverse=True), folder]:
            with suppress(OSError):
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()


DATASET = Layout("dataset.json", ("version", "columns", "shards"), r"shard-\d{5,}(/column-\d+\.bin)?")
MODEL = Layout("model.json", ("version", "config", "record"), r"(weights|fitted)\.safetensors")


def sibling(target: Path, purpose: str) -> Path:
    target = target.resolve()
    return target.with_name(f".{target.name}.plannable-{purpose}")


@contextmanager
def exclusive(target: Path) -> Iterator[None]:
    """Be the only writer of `target`. The system drops the lock if the process dies."""
    path = sibling(target, "lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise PlannableError(f"Another process is writing {target}. Wait, or choose another --out.") from None
    with held:
        try:
            yield
        finally:
            if os.name == "posix":  # Windows cannot unlink an open file, and filelock removes it there
                path.unlink(missing_ok=True)


def check_free(target: Path, layout: Layout, overwrite: bool, inputs: Iterable[StrPath | None] = ()) -> None:
    """Refuse to replace a folder unless told to, and always if it holds an input or anything that is not ours."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    never = "so it is never replaced. Choose another --out."
    for given in filter(None, inputs):
        require(
            not Path(given).resolve().is_relative_to(target.resolve()), f"{target} holds the input {given}, {never}"
        )
    require(layout.describes(target), f"{target} already exists and holds no {layout.manifest} of plannable's, {never}")
    strangers = layout.strangers(target)
    require(not strangers, f"{target} holds files that plannable did not write there, such as {strangers[:3]}, {never}")
    require(overwrite, f"{target} already exists. Pass --overwrite to replace it, or choose another --out.")


def check_no_file(target: Path, overwrite: bool, inputs: Iterable[StrPath | None] = ()) -> None:
    """Refuse to replace a file unless told to, and always if it is an input or part of a dataset or a model."""
    require(not target.is_dir(), f"{target} is a folder. Name a file with --out.")
    if not target.exists():
        return
    path = target.resolve()
    is_stored = any(
        layout.owns(path.relative_to(folder).as_posix()) and layout.describes(folder)
        for layout in (DATASET, MODEL)
        for folder in path.parents[:2]
    )
    sources = [Path(given).resolve() for given in filter(None, inputs)]
    is_input = any(path.is_relative_to(x) and not (DATASET.describes(x) or MODEL.describes(x)) for x in sources)
    require(
        not (is_stored or is_input),
        f"{target} belongs to an input, a dataset or a model, so it is never replaced. Choose another --out.",
    )
    require(overwrite, f"{target} already exists. Pass --overwrite to replace it, or choose another --out.")


@contextmanager
def staged_folder(target: Path, layout: Layout) -> Iterator[Path]:
    """Yield an empty folder that becomes `target` on success. The caller holds `exclusive(target)`.

    Whatever someone else has put into `target` meanwhile is carried over.
    """
    target = target.resolve()
    staging, old = sibling(target, "staging"), sibling(target, "old")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in staging.rglob("*"):
            if path.is_file():
                _flush(path)
        if target.exists():
            _retire(old, target, layout)  # which a kill may have left
            target.rename(old)
        staging.rename(target)
        _retire(old, target, layout)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _retire(old: Path, successor: Path, layout: Layout) -> None:
    for relative in layout.strangers(old):
        if os.path.lexists(old / relative) and not os.path.lexists(successor / relative):
            os.renames(old / relative, successor / relative)
    layout.remove(old)


@contextmanager
def new_folder(target: Path, layout: Layout, overwrite: bool, inputs: Iterable[StrPath | None] = ()) -> Iterator[Path]:
    """Lock, check and stage a folder in one go."""
    with exclusive(target):
        check_free(target, layout, overwrite, inputs)
        with staged_folder(target, layout) as staging:
            yield staging


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Yield a path whose file replaces `target` on success."""
    staging = sibling(target, "staging")
    staging.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield staging
        _flush(staging)
        staging.replace(target)
    finally:
        staging.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with staged_file(path) as staging:
        staging.write_text(json.dumps(content, indent=1), encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise PlannableError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from None
    require(isinstance(content, dict), f"{path} does not hold a JSON object. Restore it from a copy.")
    return content


def read_manifest(path: Path, version: int) -> dict[str, Any]:
    """Read the JSON file that describes a dataset or a model, and check its format version."""
    require(path.parent.exists(), f"{path.parent} does not exist. Check the path.")
    require(path.is_file(), f"{path.parent} is not a plannable {path.stem}: it holds no {path.name}.")
    content = read_json(path)
    require(
        content.get("version") in range(1, version + 1),
        f"{path} has format version {content.get('version')}, but this plannable reads up to version {version}. "
        "Upgrade plannable.",
    )
    return content


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
