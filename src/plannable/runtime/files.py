"""Writes that a kill cannot leave half done: build beside the target, then rename."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from plannable.runtime.errors import PlannableError, require

StrPath = str | os.PathLike[str]


def sibling(target: Path, suffix: str) -> Path:
    target = target.resolve()
    return target.with_name(f".{target.name}.{suffix}")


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


def check_free(target: Path, marker: str, overwrite: bool) -> None:
    """Refuse to replace a folder unless told to, and any folder without our `marker` file at all."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    require(
        (target / marker).is_file(),
        f"{target} already exists and holds no {marker}, so it is never replaced. Choose another --out.",
    )
    require(overwrite, f"{target} already exists. Pass --overwrite to replace it, or choose another --out.")


def check_no_file(target: Path, overwrite: bool) -> None:
    require(not target.is_dir(), f"{target} is a folder. Name a file with --out.")
    require(
        overwrite or not target.exists(),
        f"{target} already exists. Pass --overwrite to replace it, or choose another --out.",
    )


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `target` on success. The caller holds `exclusive(target)`."""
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
            shutil.rmtree(old, ignore_errors=True)
            target.rename(old)
        staging.rename(target)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def new_folder(target: Path, marker: str, overwrite: bool) -> Iterator[Path]:
    """Lock, check and stage a folder in one go."""
    with exclusive(target):
        check_free(target, marker, overwrite)
        with staged_folder(target) as staging:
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
