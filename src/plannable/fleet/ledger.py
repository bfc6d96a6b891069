"""Transitions in SQLite. A write that has returned survives a kill, and a repeated one is stored once."""

import io
import json
import math
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int, Shaped

from plannable.data.episode import ActionSpace, Episode, is_image
from plannable.data.images import shrink
from plannable.data.schema import Declared, Schema
from plannable.data.store import Dataset
from plannable.data.transitions import ANOMALOUS, Frames, Transitions
from plannable.data.writing import store_episodes
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.files import StrPath

VERSION = 1
APPLICATION = 0x504C414E  # "PLAN"
LOCAL = "local"
LONGEST_NAME = 200
CHARTED, CHART_POINTS = 20_000, 60  # the transitions of a timeline, and its batches
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS contributors (
    name TEXT PRIMARY KEY, transitions INTEGER NOT NULL DEFAULT 0, anomalies INTEGER NOT NULL DEFAULT 0,
    last_seen REAL, excluded INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE IF NOT EXISTS transitions (
    id INTEGER PRIMARY KEY, time REAL NOT NULL, contributor TEXT NOT NULL, episode TEXT NOT NULL,
    step INTEGER NOT NULL, encoder TEXT NOT NULL, surprise REAL,
    before BLOB NOT NULL, actions BLOB NOT NULL, after BLOB NOT NULL, observations BLOB,
    UNIQUE (contributor, episode, step)
);
CREATE INDEX IF NOT EXISTS by_contributor ON transitions (contributor, id);
PRAGMA application_id = {APPLICATION};
PRAGMA user_version = {VERSION};
COMMIT;
"""
INSERT = "INSERT OR IGNORE INTO transitions VALUES (NULL,?,?,?,?,?,?,?,?,?,?)"
STORED = "SELECT before, actions, after FROM transitions WHERE contributor = ? AND episode = ? AND step = ?"
INCLUDED = "contributor NOT IN (SELECT name FROM contributors WHERE excluded)"


class Conflict(PlannableError):
    """Another transition is stored under the same contributor, episode and step."""


@dataclass(frozen=True)
class Log:
    """Stored transitions, with those of an episode together and in order."""

    ids: Int[np.ndarray, "n"]  # which grow with time
    contributors: Shaped[np.ndarray, "n"]
    episodes: Shaped[np.ndarray, "n"]
    steps: Int[np.ndarray, "n"]
    before: Float[np.ndarray, "n latent"]
    actions: Float[np.ndarray, "n block action"]
    after: Float[np.ndarray, "n latent"]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, chosen: np.ndarray) -> "Log":
        return Log(*(column[chosen] for column in vars(self).values()))

    def predecessors(self) -> Int[np.ndarray, "n"]:
        """Say how many transitions lead up to each without a break."""
        linked = (np.diff(self.steps) == 1) & (self.after[:-1] == self.before[1:]).all(1)
        linked &= (self.episodes[:-1] == self.episodes[1:]) & (self.contributors[:-1] == self.contributors[1:])
        places = np.arange(len(self))
        return places - np.maximum.accumulate(np.where(np.concatenate([[False], linked])[: len(self)], 0, places))


class Ledger:
    """It takes the encoder and the shapes of its first transitions, and refuses others. Threads may share it."""

    def __init__(self, path: StrPath, contributor: str = LOCAL) -> None:
        self.path = Path(path)
        self.contributor = contributor
        self._lock = threading.RLock()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._errors():
            self._db = sqlite3.connect(self.path, timeout=30, isolation_level=None, check_same_thread=False)
            owner, version, tables = (
                self._db.execute(query).fetchone()[0]
                for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
            )
            require(owner == APPLICATION or not tables, f"{self.path} is a database, but not a plannable ledger.")
            require(version <= VERSION, f"{self.path} has format version {version}, not {VERSION}. Upgrade plannable.")
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;" + ("" if tables else SCHEMA))

    def __enter__(self) -> "Ledger":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def submit(self, transitions: Transitions, contributor: str | None = None) -> int:
        """Store all of them or none. Returns how many were new."""
        who = contributor or self.contributor
        trails = transitions.trails
        now = time.time()
        check_names([who, *transitions.episodes])
        arrays = [np.asarray(x, "<f4") for x in (trails.latents[:, -2], trails.actions[:, -1], trails.latents[:, -1])]
        require(all(np.isfinite(x).all() for x in arrays), "A transition holds NaN or infinity.")
        count, shapes = len(arrays[0]), [list(x.shape[1:]) for x in arrays[:2]]
        surprise = [None] * count if transitions.surprise is None else transitions.surprise.tolist()
        frames = [None] * count if transitions.observations is None else list(map(_packed, transitions.observations))
        keys = zip(transitions.episodes, transitions.steps.tolist(), strict=True)
        with self._writing():
            self.expect(transitions.encoder, shapes)
            new = anomalies = 0
            for key, score, frame, *values in zip(keys, surprise, frames, *arrays, strict=True):
                blobs = tuple(x.tobytes() for x in values)
                row = (now, who, *key, transitions.encoder, score, *blobs, frame)
                if self._db.execute(INSERT, row).rowcount:
                    new, anomalies = new + 1, anomalies + ((score or 0) > ANOMALOUS)
                elif self._db.execute(STORED, (who, *key)).fetchone() != blobs:
                    raise Conflict(f"Step {key[1]} of the episode '{key[0]}' is already stored with other values.")
            self._db.execute("INSERT OR IGNORE INTO contributors (name) VALUES (?)", (who,))
            self._db.execute(
                "UPDATE contributors SET transitions = transitions + ?, anomalies = anomalies + ?, last_seen = ? "
                "WHERE name = ?",
                (new, anomalies, now, who),
            )
        return new

    def expect(self, encoder: str, shapes: list[list[int]]) -> None:
        """Give those of a latent, and of a chunk of raw actions."""
        if (known := self.note("layout")) is None:
            self.set_note("layout", known := [encoder, shapes])
        require(
            known == [encoder, shapes],
            f"The ledger holds latents of the encoder {known[0]} with the shapes {known[1]}, not of {encoder} with "
            f"{shapes}. Use the model that it was begun with, or another ledger.",
        )

    def __len__(self) -> int:
        return self._rows("SELECT coalesce(sum(transitions), 0) FROM contributors")[0][0]

    def recent(self, count: int) -> Log:
        """Give the latest `count`, in equal shares of the contributors who have as many, so none is crowded out."""
        members = [row for row in self.contributors() if row["transitions"] and not row["excluded"]]
        rows: list[Any] = []
        for place, member in enumerate(sorted(members, key=lambda row: row["transitions"])):
            rows += self._rows(
                "SELECT id, contributor, episode, step, before, actions, after FROM transitions WHERE id IN "
                "(SELECT id FROM transitions INDEXED BY by_contributor WHERE contributor = ? ORDER BY id DESC LIMIT ?)",
                member["name"],
                (count - len(rows)) // (len(members) - place),
            )
        rows.sort(key=lambda row: row[1:4])
        latent, chunk = (self.note("layout") or ["", [[1], [1, 1]]])[1]
        keys: list[np.ndarray] = [
            np.array([row[i] for row in rows], kind) for i, kind in enumerate((int, object, object, int))
        ]
        before, actions, after = (
            np.frombuffer(bytearray().join(row[i] for row in rows), "<f4").reshape(-1, *shape)
            for i, shape in ((4, latent), (5, chunk), (6, latent))
        )
        return Log(keys[0], keys[1], keys[2], keys[3], before, actions, after)

    def timeline(self) -> list[tuple[float, float]]:
        """Give the time and the mean surprise of equal batches of the latest transitions."""
        last = self._rows("SELECT coalesce(max(id), 0) FROM transitions")[0][0]
        query = (
            f"SELECT max(time), avg(surprise) FROM transitions WHERE id > ? AND surprise NOT NULL AND {INCLUDED} "
            "GROUP BY (id - 1) / ? ORDER BY min(id)"
        )
        return self._rows(query, last - CHARTED, max(1, math.ceil(min(last, CHARTED) / CHART_POINTS)))

    def contributors(self) -> list[dict[str, Any]]:
        columns = ("name", "transitions", "anomalies", "last_seen", "excluded")
        rows = self._rows(f"SELECT {', '.join(columns)} FROM contributors ORDER BY name")
        return [dict(zip(columns, (*row[:-1], bool(row[-1])), strict=True)) for row in rows]

    def exclude(self, contributor: str) -> None:
        """Their transitions stay stored, but nothing reads them."""
        check_names([contributor])
        with self._writing():
            changed = self._db.execute("UPDATE contributors SET excluded = 1 WHERE name = ?", (contributor,))
            require(changed.rowcount, f"No contributor is named '{contributor}'.")

    def note(self, name: str) -> Any:
        rows = self._rows("SELECT value FROM notes WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def set_note(self, name: str, value: Any) -> None:
        self._rows("INSERT OR REPLACE INTO notes VALUES (?, ?)", name, json.dumps(value))

    def describe(self) -> dict[str, Any]:
        members = {member.pop("name"): member for member in self.contributors()}
        encoder, _ = self.note("layout") or (None, None)
        return {"kind": "ledger", "encoder": encoder, "transitions": len(self), "contributors": members}

    def to_dataset(
        self,
        out: StrPath,
        *,
        action_space: ActionSpace | None = None,
        declared: Declared | None = None,
        overwrite: bool = False,
    ) -> Dataset:
        """Each unbroken run of transitions that came with their observations becomes an episode."""
        keys = self._rows(
            f"SELECT contributor, episode, step, id FROM transitions WHERE observations NOT NULL AND {INCLUDED} "
            "ORDER BY 1, 2, 3"
        )
        require(keys, f"{self.path} holds no observations. Give agents keep_observations=True.")
        runs = groupby(enumerate(keys), lambda item: (*item[1][:2], item[1][2] - item[0]))
        episodes = (self._episode([key[3] for _, key in run]) for _, run in runs)
        schema = Schema.from_json(known) if (known := self.note("schema")) else Schema()  # which a fleet leaves here
        return store_episodes(
            episodes, out, action_space, {"format": "ledger"}, schema, declared, overwrite, [self.path]
        )

    def close(self) -> None:
        self._db.close()

    def _episode(self, ids: Sequence[int]) -> Episode:
        rows = [self._rows("SELECT actions, observations FROM transitions WHERE id = ?", i)[0] for i in ids]
        actions = np.frombuffer(b"".join(row[0] for row in rows), "<f4").reshape(-1, self.note("layout")[1][1][1])
        chunks = [_unpacked(row[1]) for row in rows]
        names = [name for name in chunks[0] if all(name in chunk for chunk in chunks)]
        return Episode(
            {n: np.concatenate([chunks[0][n][:1], *(chunk[n][1:] for chunk in chunks)]) for n in names}, actions
        )

    def _rows(self, query: str, *values: Any) -> list[Any]:
        with self._lock, self._errors():
            return self._db.execute(query, values).fetchall()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock, self._errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise OSError(f"The ledger {self.path} cannot be used: {error}.") from None


def is_ledger(path: StrPath) -> bool:
    path = Path(path)
    return path.suffix.lower() in (".sqlite", ".db") and path.is_file() and path.stat().st_size > 0


def check_names(names: Sequence[str]) -> None:
    require(
        all(0 < len(name) <= LONGEST_NAME and name.isprintable() for name in names),
        f"Contributors and episodes need printable names of 1 to {LONGEST_NAME} characters.",
    )


def _packed(frames: Frames) -> bytes:
    buffer = io.BytesIO()
    arrays = [shrink(x) if is_image(x.shape[1:]) else x for x in frames.values()]
    np.savez_compressed(buffer, np.array(list(frames)), *arrays, allow_pickle=False)
    return buffer.getvalue()


def _unpacked(blob: bytes) -> Frames:
    names, *arrays = np.load(io.BytesIO(blob), allow_pickle=False).values()
    return dict(zip(names.tolist(), arrays, strict=True))
