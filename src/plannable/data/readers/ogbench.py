"""OGBench: an `.npz` of flat arrays, where `terminals` marks each episode's last row.

Members are deflated, so each is read as a stream, which is quick as long as episodes come in order.
"""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from plannable.data.readers.source import Feature, Request, Source, reading
from plannable.data.store import BLOCK_BYTES
from plannable.runtime.errors import require

ENDS = "terminals"


def recognises(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and path.is_file()


class _Member:
    def __init__(self, archive: zipfile.ZipFile, name: str, resources: ExitStack) -> None:
        self._file = resources.enter_context(archive.open(name))
        old = np.lib.format.read_magic(self._file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        self.shape, by_column, self.dtype = read_header(self._file)
        self._start = self._file.tell()
        self._row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        self._whole = None
        if by_column and not self.dtype.hasobject:  # its rows are spread over the whole member
            self._whole = np.lib.format.read_array(archive.open(name))

    def blocks(self, start: int, stop: int) -> Iterator[np.ndarray]:
        if self._whole is not None:
            yield self._whole[start:stop]
            return
        rows = max(1, BLOCK_BYTES // self._row_bytes)
        self._file.seek(self._start + start * self._row_bytes)
        for first in range(start, stop, rows):
            content = self._file.read(min(rows, stop - first) * self._row_bytes)
            yield np.frombuffer(content, self.dtype).reshape(-1, *self.shape[1:])


def open_source(request: Request) -> Source:
    with reading(path := request.path):
        archive = request.resources.enter_context(zipfile.ZipFile(path))
        members = {name.removesuffix(".npy"): _Member(archive, name, request.resources) for name in archive.namelist()}
        members = {name: member for name, member in members.items() if member.shape and not member.dtype.hasobject}
        require(
            ENDS in members and "observations" in members,
            f"{path} holds {list(members)}, but OGBench's files hold observations, actions and {ENDS}. "
            "Other arrays come in through plannable.write_dataset.",
        )
        total = members[ENDS].shape[0]
        marks = [
            np.concatenate(list(members.pop(name).blocks(0, total))) for name in (ENDS, "timeouts") if name in members
        ]
        ends = np.flatnonzero(np.any(marks, 0)) + 1
    edges = np.unique([0, *ends, total]).tolist()
    for name, member in members.items():
        require(member.shape[0] == total, f"{path}: '{name}' has {member.shape[0]} rows, but '{ENDS}' has {total}.")

    def read(episode: int, name: str) -> Iterator[np.ndarray]:
        with reading(path):
            yield from members[name].blocks(edges[episode], edges[episode + 1])

    features = {name: Feature.of(name, member.shape[1:], member.dtype) for name, member in members.items()}
    lengths = np.diff(edges).tolist()
    return Source("OGBench", features, lengths, read, lambda episode: path, ("observations",), ("qpos",))
