"""Files from the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plannable.runtime.errors import PlannableError, optional_import
from plannable.runtime.files import StrPath


def is_hub_name(source: StrPath) -> bool:
    """`owner/name`, where no such folder as `owner` is here."""
    return not Path(source).parent.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source)) is not None


def hub_folder(repository: str, files: list[str]) -> Path:
    with _hub(repository) as hub:
        return [Path(hub.hf_hub_download(repository, name)) for name in files][-1].parent


def hub_dataset(repository: str, patterns: list[str] | None = None) -> Path:
    with _hub(repository) as hub:
        return Path(hub.snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))


def has_dataset_file(repository: str, name: str) -> bool:
    try:
        with _hub(repository) as hub:
            hub.hf_hub_download(repository, name, repo_type="dataset")
    except PlannableError:
        return False
    return True


@contextmanager
def _hub(repository: str) -> Iterator[Any]:
    hub = optional_import("huggingface_hub", "pretrained")
    try:
        yield hub
    except Exception as error:  # the hub's client raises errors of several HTTP libraries
        raise PlannableError(
            f"{repository} is no local path, and the Hugging Face hub did not provide it ({type(error).__name__}). "
            "Check the name and the connection."
        ) from None
