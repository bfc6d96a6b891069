"""Datasets on the hub, served from loopback to the hub library's own downloader and cache."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import pytest

FOREIGN = Path(__file__).parent / "foreign"
REVISIONS = {"main": "a" * 40, "v2.1": "b" * 40, "newer": "c" * 40}
FOLDERS = {"a" * 40: FOREIGN / "lerobot-v2.1", "b" * 40: FOREIGN / "lerobot-v2.1", "c" * 40: FOREIGN / "lerobot-v3.0"}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api").split("/")[1:]
        (kind, _, name, action, revision), file = [*parts, "", ""][:5], "/".join(parts[5:])
        commit = REVISIONS.get(revision, revision)
        if name == "gated" or kind != "datasets":
            return self.answer(403 if name == "gated" else 404, code="GatedRepo" if name == "gated" else "RepoNotFound")
        if commit not in FOLDERS:
            return self.answer(404, code="RevisionNotFound")
        folder = FOLDERS[commit]
        if action == "resolve":
            self.server.downloads += [(commit, file)] * (self.command == "GET")
            return self.answer(200, (folder / file).read_bytes(), commit)
        files = {
            path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*") if path.is_file()
        }
        tree = [
            {"type": "file", "path": x, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for x, data in files.items()
        ]
        info = {"id": "lab/toy", "sha": commit, "siblings": [{"rfilename": x} for x in files]}
        return self.answer(200, json.dumps(tree if action == "tree" else info).encode())

    do_GET = do_HEAD

    def answer(self, status, content=b"", commit="", code=""):
        self.send_response(status)
        etag = hashlib.sha1(content).hexdigest()
        for name, value in {
            "Content-Length": len(content),
            "ETag": etag,
            "X-Repo-Commit": commit,
            "X-Error-Code": code,
        }.items():
            if value != "":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command == "GET"))

    def log_message(self, *message):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.downloads, url = [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
    monkeypatch.setattr(
        huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10)
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_chosen_episodes_are_downloaded_at_the_versions_tag(hub, cli):
    assert cli("import", "lab/toy", "--out", "data", "--episodes", 1, 2)["frames"] == 10
    taken = {(commit[0], Path(file).name) for commit, file in hub.downloads if not file.startswith("meta/")}
    assert taken == {("b", "episode_000001.parquet"), ("b", "episode_000001.mp4")}


def test_a_revision_can_be_named_and_its_files_may_lie_in_the_caches_shared_blobs(hub, cli, tmp_path):
    from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

    assert cli("import", "lab/toy@newer", "--out", "first")["origin"]["format"] == "LeRobot v3.0"
    for blob in list(tmp_path.glob("cache/datasets--lab--toy/blobs/*")):
        name, size = hashlib.sha256(blob.read_bytes()).hexdigest(), blob.stat().st_size
        assert publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash=name, cache_dir=tmp_path / "cache", expected_size=size
        )
    assert next(tmp_path.rglob("*.mp4")).resolve().is_relative_to(tmp_path / "cache/blobs")
    assert cli("import", "lab/toy@newer", "--out", "second")["episodes"] == 3


@pytest.mark.parametrize(("name", "cause"), [("lab/gated", "is gated"), ("lab/toy@v9", "no revision 'v9'")])
def test_what_the_hub_withholds_is_named(hub, cli, name, cause):
    assert cause in cli("import", name, "--out", "data", fails=True)
