"""No command removes what plannable did not write, or an input, and damaged files are noticed."""

import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import plannable
from plannable import Episode, Fleet, PlannableError, TrainConfig
from plannable.data import writing

FOREIGN, FIXTURES = (Path(__file__).parent / name for name in ("foreign", "fixtures"))
QUICK = TrainConfig(steps=2, batch=8)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def home(tmp_path, tiny_data, monkeypatch):
    """A dataset and a model, which are the working folder's `data` and `model`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_data.path, "data")
    shutil.copytree(FIXTURES / "v2/model", "model")
    shutil.copy(FOREIGN / "swm.h5", "log.h5")
    return tmp_path


@pytest.mark.parametrize(
    ("planted", "command", "cause"),
    [
        ("data/raw/log.h5", "import data/raw/log.h5 --out data", "holds the input"),
        ("data/notes.txt", "import log.h5 --out data", "notes.txt"),
        ("data/shard-00000/notes.txt", "collect tworoom --episodes 2 --out data", "notes.txt"),
        ("", "collect pusht --episodes 2 --demos data --out data", "holds the input"),
        ("model/report.html", "train data --steps 2 --out model", "report.html"),
        ("new.partial/notes.txt", "train data --steps 2 --out new", "holds no run.json"),
        ("theirs/dataset.json", "import log.h5 --out theirs", "no dataset.json of plannable's"),
        ("data/notes.txt", "demo --out .", "notes.txt"),
        ("", "audit model data --out data/dataset.json", "belongs to"),
        ("", "eval model --env tworoom --suite hard --out model/weights.safetensors", "belongs to"),
        ("", "eval model --env tworoom --suite go5 --data log.h5 --out log.h5", "belongs to"),
    ],
)
def test_overwrite_spares_inputs_and_other_peoples_files(home, cli, planted, command, cause):
    if planted:
        (home / planted).parent.mkdir(exist_ok=True)
        (home / planted).write_text(json.dumps({"version": 1, "labels": "precious"}))
    before = contents(home)
    assert cause in cli(*command.split(), "--overwrite", fails=True)
    assert contents(home) == before


def test_files_that_appear_during_a_job_and_backups_beside_it_survive(home, tiny_data):
    def episodes():
        (home / "data/notes/today.txt").parent.mkdir()
        (home / "data/notes/today.txt").write_text("precious")
        yield tiny_data[0]

    backup = shutil.copytree("data", ".data.old")
    assert len(plannable.write_dataset(episodes(), "data", overwrite=True)) == 1
    assert ((home / "data/notes/today.txt").read_text(), len(plannable.open_dataset(backup))) == ("precious", 12)
    assert not list(home.glob(".*plannable*"))


def test_a_fleet_deletes_only_what_it_made_and_retired(home):
    served = shutil.copytree("model", "models/version-1")
    for name in ("version-2", "version-final"):
        shutil.copytree("model", f"models/{name}")
    before = contents(home / "models")
    with Fleet(served, "models", device="cpu") as fleet:
        for _ in range(2):
            fleet.versions.promote(fleet.model.fork(), ["arm"])
        (home / "models/version-4/notes.txt").write_text("precious")
        assert fleet.roll_back() == 3
    assert [path.name for path in (home / "models/version-4").iterdir()] == ["notes.txt"]
    (home / "models/ledger.sqlite").rename("moved.sqlite")
    Fleet(served, "models", device="cpu").close()
    assert before.items() <= contents(home / "models").items()
    (home / "moved.sqlite").rename("models/ledger.sqlite")
    with Fleet("models/version-3", "models", device="cpu") as fleet:
        assert (fleet.versions.current.number, fleet.roll_back()) == (3, 0)
    assert plannable.load("models/version-3").heads  # which was retired, but is the served model


def test_fit_refuses_another_world_and_leaves_the_model_as_it_was(room_model, tmp_path):
    model = shutil.copytree(room_model, tmp_path / "model")
    before, other = contents(model), plannable.collect("maze", tmp_path / "maze", 20, image_size=32)
    with pytest.raises(PlannableError, match="another world"):
        plannable.fit(model, other)
    assert contents(model) == before


def test_resuming_a_finished_model_never_advises_destroying_it(home, cli):
    plannable.train("data", "done", QUICK)
    for out in ("done", "model"):
        refusal = cli("train", "data", "--out", out, "--steps", 9, "--resume", fails=True)
        assert "finished model" in refusal
        assert "overwrite" not in refusal


def zero_half(file):
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


@pytest.mark.parametrize("column", range(3))
def test_a_zeroed_column_is_caught_before_anything_uses_it(home, column):
    zero_half(home / f"data/shard-00000/column-{column}.bin")
    for use in (
        lambda: plannable.train("data", "new", QUICK),
        lambda: plannable.export_dataset("data", "new.h5"),
        lambda: plannable.open_dataset("data")[-1],
    ):
        with pytest.raises(PlannableError, match=f"column-{column}.bin is damaged"):
            use()


def test_zeros_are_caught_in_a_released_dataset_and_in_a_model(home, room_model):
    zero_half(shutil.copytree(FIXTURES / "v2/data", home / "old") / "shard-00000/column-0.bin")
    with pytest.raises(PlannableError, match="damaged"):
        plannable.train("old", "new", QUICK)
    zero_half(shutil.copytree(room_model, home / "room") / "fitted.safetensors")
    with pytest.raises(PlannableError, match="checksum"):
        plannable.load("room")


def test_many_shards_and_many_files_need_few_descriptors(tmp_path, monkeypatch, rng):
    monkeypatch.setattr(writing, "SHARD_BYTES", 1)
    episodes = [Episode({"x": rng.random((3, 1))}, rng.random((2, 1)), rng.random((3, 1))) for _ in range(90)]
    plannable.write_dataset(episodes, tmp_path / "data")
    (tmp_path / "logs").mkdir()
    for index in range(90):
        (tmp_path / f"logs/{index}.csv").write_text("x,action\n1,0.5\n2,0.1\n")
    program = (
        "import plannable as p; p.open_dataset('data').verify(); assert len(p.import_dataset('logs', 'out')) == 90"
    )
    subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        check=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_nothing_is_mapped_or_open_when_it_is_renamed_or_removed(home, monkeypatch):
    """Windows and NFS refuse that."""
    import os

    import pyarrow as pa

    held = []

    def watched(original):
        def call(path, *arguments, **options):
            folder = Path(f"/proc/self/fd/{options['dir_fd']}").readlink() if options.get("dir_fd") else "."
            target = Path(folder, path).resolve()
            links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
            used = [
                *links,
                *(line.split(None, 5)[-1].strip() for line in Path("/proc/self/maps").read_text().splitlines()),
            ]
            held.extend(
                x for x in used if Path(x).is_relative_to(target) and not x.endswith("lock") and Path(x).is_file()
            )
            return original(path, *arguments, **options)

        return call

    with pa.output_stream("log.h5.zst", "zstd") as stream:
        stream.write(Path("log.h5").read_bytes())
    Path("log.csv").write_text("x,action\n1,0.5\n2,0.1\n")
    for name in ("rename", "replace", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    for source in ("log.h5.zst", "log.csv"):
        plannable.import_dataset(source, "imported", overwrite=True)
    plannable.train("data", "trained", TrainConfig(steps=2, batch=8, image_size=20))
    plannable.fit("trained", "data", plannable.FitConfig(steps=2))
    assert not held
    mapped = np.memmap("log.csv")
    Path("log.csv").unlink()
    assert (len(held), len(mapped)) == (2, 21)  # so the watch does see a mapping, and its descriptor
