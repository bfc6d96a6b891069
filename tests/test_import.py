import shutil
import subprocess
import sys

import numpy as np
import pytest
import zarr
from foreign.numbered import numbers, pictures, write_film

from plannable import ColumnChoice, PlannableError, import_dataset, open_dataset


def write_zarr(path, ends=(4, 10), **changes):
    steps = np.arange(10, dtype=np.float32)
    columns = {
        "img": np.broadcast_to(20 * steps[:, None, None, None], (10, 12, 16, 3)),
        "state": np.stack([steps, -steps, steps], 1),
        "action": np.stack([steps + 1, -steps - 1], 1),  # the absolute target that the next state reaches
        "n_contacts": steps[:, None],
    } | changes
    root = zarr.open_group(path, mode="w", zarr_format=2)
    for name, values in {**{f"data/{k}": v for k, v in columns.items()}, "meta/episode_ends": np.array(ends)}.items():
        root.create_array(name, data=np.array(values), chunks=(4, *values.shape[1:]))
    return path


@pytest.mark.parametrize("packing", ["folder", "zip", "zipped folder"])
def test_values_and_alignment_survive(tmp_path, cli, packing):
    source = write_zarr(tmp_path / "log.zarr")
    if packing != "folder":
        where = (source, ".") if packing == "zip" else (tmp_path, "log.zarr")
        source = shutil.make_archive(tmp_path / "log", "zip", *where)
    assert cli("inspect", source)["episodes"] == 2
    assert cli("import", source, "--out", tmp_path / "data")["origin"]["unused_columns"] == ["n_contacts"]
    episode = open_dataset(tmp_path / "data")[1]
    assert list(episode.observations) == ["pixels"]
    np.testing.assert_array_equal(episode.observations["pixels"][:, 0, 0, 0], 20 * np.arange(4, 10))
    np.testing.assert_array_equal(episode.actions, episode.state[1:, :2])


def test_relative_actions(tmp_path):
    data = import_dataset(write_zarr(tmp_path / "log.zarr"), tmp_path / "data", ColumnChoice(relative_to="state"))
    np.testing.assert_array_equal(data[1].actions, [[1, -1]] * 5)


def test_unit_range_channels_first_and_large_frames(tmp_path):
    source = write_zarr(tmp_path / "log.zarr", img=np.full((10, 3, 240, 448), 0.2, np.float32))
    frames = import_dataset(source, tmp_path / "data")[0].observations["pixels"]
    assert frames.shape == (4, 120, 224, 3)
    assert (frames == 51).all()


def test_faults_are_named(tmp_path):
    def refused(source, cause, **choice):
        with pytest.raises(PlannableError, match=cause):
            import_dataset(source, tmp_path / "data", ColumnChoice(**choice))
        assert not (tmp_path / "data").exists()

    refused(write_zarr(tmp_path / "a", ends=(4, 12)), "has 10 rows")
    refused(write_zarr(tmp_path / "b", action=np.full((10, 2), np.nan)), "'actions' is NaN")
    refused(write_zarr(tmp_path / "c"), "no column 'wrist'", observe=("wrist",))
    refused(tmp_path, "several datasets")
    refused(tmp_path / "c/meta", "no format")
    (tmp_path / "c/data/img/1.0.0.0").write_bytes(b"truncated")
    refused(tmp_path / "c", "Episode 1 .*data/img.*damaged")
    (tmp_path / "c/data/img/1.0.0.0").unlink()
    refused(tmp_path / "c", "lacks 1 of its 3 chunk files")


def test_human_pusht(shared, tmp_path):
    data = import_dataset(shared / "pusht_human.zarr", tmp_path / "data", episodes=range(1, 3))
    source = zarr.open_group(shared / "pusht_human.zarr", mode="r")
    np.testing.assert_array_equal(data[0].observations["pixels"], source["data/img"][161:279])
    np.testing.assert_array_equal(data[0].actions, source["data/action"][161:278])


def test_chunks_of_zeros_that_zarr_omits_are_no_damage(tmp_path):
    actions = np.sin(np.arange(20.0)).reshape(10, 2)
    actions[4:8] = 0
    source = write_zarr(tmp_path / "log.zarr", (10,), action=actions, img=pictures([0, 0, 0, 0, *range(1, 7)]))
    assert not (source / "data/action/1.0").exists()
    np.testing.assert_allclose(import_dataset(source, tmp_path / "data")[0].actions, actions[:-1], atol=1e-6)
    source = write_zarr(tmp_path / "cut.zarr", (10,), state=100 + np.arange(30.0).reshape(10, 3))
    (source / "data/state/1.0").unlink()
    with pytest.raises(PlannableError, match="lacks 1 of its 3 chunk files"):
        import_dataset(source, tmp_path / "cut")
    assert not import_dataset(source, tmp_path / "cut", ColumnChoice(fill_missing_chunks=True))[0].state[4:8].any()


@pytest.mark.parametrize("codec", ["Jpegxl", "Jpeg2k"])
def test_frames_under_an_image_codec(tmp_path, codec):
    codecs = pytest.importorskip("imagecodecs.numcodecs")
    codecs.register_codecs(verbose=False)
    source, frames = write_zarr(tmp_path / "log.zarr"), pictures(range(1, 11))
    options = {"chunks": (1, *frames.shape[1:]), "compressors": getattr(codecs, codec)(), "overwrite": True}
    zarr.open_group(source).create_array("data/img", data=frames, **options)
    command = [sys.executable, "-m", "plannable", "import", source, "--out", tmp_path / "data"]
    subprocess.run(command, check=True)  # in a process that has registered no codec
    assert numbers(open_dataset(tmp_path / "data")[1].observations["pixels"]).tolist() == [*range(5, 11)]


@pytest.mark.parametrize("given", ["", "replay_buffer.zarr"])
def test_a_real_robots_cameras_lie_beside_its_buffer(tmp_path, given):
    source = write_zarr(tmp_path / "robot/replay_buffer.zarr", timestamp=1.7e9 + np.r_[0:4, 50:56] / 10)
    shutil.rmtree(source / "data/img")
    for episode, camera in np.ndindex(2, 2):
        first = 100 * episode + 30 * camera
        write_film(tmp_path / f"robot/videos/{episode}/{camera}.mp4", range(first, first + 20), first)
    data = import_dataset(tmp_path / "robot" / given, tmp_path / "data")
    assert (numbers(data[1].observations["camera_1"]).tolist(), data.schema.rate) == ([*range(130, 148, 3)], 10)
