"""Each reader returns what the format's own library wrote, with no step shifted."""

import json
import shutil
import tarfile
from pathlib import Path

import av
import gymnasium as gym
import h5py
import hdf5plugin
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from foreign import toy

import plannable
from plannable import ColumnChoice, Episode, PlannableError, import_dataset

FOREIGN = Path(__file__).parent / "foreign"


def assert_toy(data, positions, camera=None, lossy=0):
    assert len(data) == len(toy.EPISODES)
    for episode, (wanted, pixels, actions) in zip(data, toy.EPISODES, strict=True):
        np.testing.assert_array_equal(positions(episode), wanted)
        np.testing.assert_array_equal(episode.actions, actions[:-1])
        if camera:  # a step changes the grey level by at least 10
            np.testing.assert_allclose(episode.observations[camera].mean((1, 2, 3)), pixels[:, 0, 0, 0], atol=lossy)


def write_video(path, levels, size=(48, 64), tone_from=None, **options):
    with av.open(path, "w", options=options) as container:
        video = container.add_stream("libx264", 10, height=size[0], width=size[1], options={"crf": "5"})
        audio = None if tone_from is None else container.add_stream("aac", 44_100, layout="mono")
        for level in levels:
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.full((*size, 3), level, np.uint8))))
        container.mux(video.encode())
        if audio:
            time = np.arange(4410 * len(levels)) / 44_100
            wave = (0.5 * np.sin(2 * np.pi * 440 * time) * (time >= tone_from)).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(wave[None], "fltp", "mono")
            frame.sample_rate, frame.pts = 44_100, 0
            container.mux([*audio.encode(frame), *audio.encode()])
    return path


@pytest.fixture(params=["v2.1", "v3.0"])
def lerobot(request, tmp_path):
    return shutil.copytree(FOREIGN / f"lerobot-{request.param}", tmp_path / "robot log")


def edit_info(folder, **changes):
    (folder / "meta/info.json").write_text(json.dumps(json.loads((folder / "meta/info.json").read_text()) | changes))


def test_lerobot(lerobot, tmp_path, cli):
    assert cli("inspect", lerobot)["frames"] == sum(toy.LENGTHS)
    assert cli("import", lerobot, "--out", tmp_path / "data")["origin"]["unused_columns"] == ["task"]
    data = plannable.open_dataset(tmp_path / "data")
    assert_toy(data, lambda e: e.observations["observation.state"], "observation.images.top", lossy=4)
    assert_toy(data, lambda e: e.state, "observation.images.wrist")
    later = import_dataset(lerobot, tmp_path / "text", ColumnChoice(("*top", "task")), episodes=range(2, 3))
    assert later[0].observations["task"].tolist() == ["pull"] * 8
    np.testing.assert_array_equal(later[0].observations["pixels"], data[2].observations["observation.images.top"])


def test_lerobot_from_the_hub_cache(tmp_path, cli, monkeypatch):
    snapshot = shutil.copytree(FOREIGN / "lerobot-v3.0", tmp_path / "repository/snapshots/abc")
    video = next(snapshot.rglob("*.mp4"))
    video.symlink_to(video.rename(tmp_path / "repository/blob"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, name, repo_type: snapshot / name)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda repo, **options: snapshot)
    assert cli("import", "lab/toy", "--out", tmp_path / "data")["episodes"] == 3


@pytest.mark.parametrize(
    ("suffix", "damage", "cause"),
    [
        ("mp4", lambda file: file.write_bytes(file.read_bytes()[:700]), "truncated"),
        ("mp4", lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS pointer"),
        ("mp4", lambda file: write_video(file, [0]), "has no frame at"),
        ("mp4", Path.unlink, "missing"),
        ("parquet", Path.unlink, "missing"),
        ("parquet", lambda file: file.write_bytes(file.read_bytes()[:-50]), "truncated"),
        ("parquet", lambda file: pq.write_table(pq.read_table(file)[:-2], file), "6 of its rows, not 8"),
    ],
)
def test_a_damaged_file_is_named(lerobot, tmp_path, suffix, damage, cause):
    file = sorted((lerobot / ("videos" if suffix == "mp4" else "data")).rglob(f"*.{suffix}"))[-1]
    damage(file)
    with pytest.raises(PlannableError, match=f"{file.name}.*{cause}.*--skip-damaged"):
        import_dataset(lerobot, tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_the_intact_episodes_import_on_request(tmp_path, cli):
    source = shutil.copytree(FOREIGN / "lerobot-v2.1", tmp_path / "log")
    file = source / "data/chunk-000/episode_000000.parquet"
    rows = pq.read_table(file).to_pydict()
    rows["action"][3][1] = float("nan")
    pq.write_table(pa.table(rows), file)
    edit_info(source, total_episodes=4)
    skipped = cli("import", source, "--out", tmp_path / "data", "--skip-damaged")["origin"]["skipped"]
    assert "'actions' is NaN, empty or infinite at step 3" in skipped[0]
    assert "episode_000000.parquet" in skipped[0]
    assert "missing from meta/episodes" in skipped[1]
    for episode, (positions, pixels, _) in zip(
        plannable.open_dataset(tmp_path / "data"), toy.EPISODES[1:], strict=True
    ):
        np.testing.assert_array_equal(episode.state, positions)
        np.testing.assert_array_equal(episode.observations["observation.images.wrist"], pixels)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"codebase_version": "v9.0"}, "info.json has the unknown codebase_version v9.0"),
        ({"data_path": "../elsewhere.parquet"}, "outside"),
        ({"video_path": "/elsewhere.mp4"}, "outside"),
    ],
)
def test_bad_metadata_is_refused(lerobot, tmp_path, changes, cause):
    edit_info(lerobot, **changes)
    with pytest.raises(PlannableError, match=cause):
        import_dataset(lerobot, tmp_path / "data")


@pytest.mark.parametrize(("name", "lossy"), [("swm.h5", 0), ("swm.lance", 2)])
def test_stable_worldmodel(tmp_path, name, lossy):
    data = import_dataset(FOREIGN / name, tmp_path / "data")
    assert list(data.observations) == ["pixels"]
    assert_toy(data, lambda e: -e.state, "pixels", lossy)


@pytest.mark.parametrize("packing", ["h5.zst", "tar.zst"])
def test_a_packed_download_with_blosc(tmp_path, packing):
    with h5py.File(FOREIGN / "swm.h5") as plain, h5py.File(tmp_path / "old.h5", "w") as old:
        for name, array in plain.items():
            old.create_dataset(name, data=array[:], **hdf5plugin.Blosc())
    with pa.output_stream(tmp_path / f"old.{packing}", "zstd") as stream:
        if packing == "h5.zst":
            stream.write((tmp_path / "old.h5").read_bytes())
        else:
            with tarfile.open(fileobj=stream, mode="w|") as tar:
                tar.add(tmp_path / "old.h5", "old.h5")
    assert_toy(import_dataset(tmp_path / f"old.{packing}", tmp_path / "data"), lambda e: -e.state, "pixels")
    assert sorted(path.name for path in (tmp_path / "data").iterdir()) == ["dataset.json", "shard-00000"]


def test_hdf5_links_to_other_files_are_refused(tmp_path):
    with h5py.File(shutil.copy(FOREIGN / "swm.h5", tmp_path / "log.h5"), "a") as file:
        file["more"] = h5py.ExternalLink("other.h5", "/state")
    with pytest.raises(PlannableError, match="another file"):
        import_dataset(tmp_path / "log.h5", tmp_path / "data")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("storage", ["hdf5", "arrow", "parquet"])
def test_minari(tmp_path, monkeypatch, storage):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    seen = {"camera": gym.spaces.Box(0, 255, (64, 64, 3), np.uint8), "position": gym.spaces.Box(-99, 99, (2,))}
    buffers = [
        EpisodeBuffer(None, None, None, {"camera": x, "position": p}, a[:-1], *[[False] * (len(a) - 1)] * 3)
        for p, x, a in toy.EPISODES
    ]
    spaces = {"observation_space": gym.spaces.Dict(seen), "action_space": gym.spaces.Box(0, 3, (2,))}
    written = minari.create_dataset_from_buffers("toy-v0", buffers, data_format=storage, **spaces)
    data = import_dataset(tmp_path / "toy-v0", tmp_path / "data")
    assert_toy(data, lambda e: e.observations["observations/position"], "pixels", lossy=2)
    np.testing.assert_array_equal(data[1].observations["pixels"], written[1].observations["camera"])
    assert data.action_space.high == (3, 3)


def test_ogbench(tmp_path):
    positions, pixels, actions = map(np.concatenate, zip(*toy.EPISODES, strict=True))
    ends = np.isin(np.arange(1, len(actions) + 1), np.cumsum(toy.LENGTHS))
    np.savez_compressed(tmp_path / "a.npz", observations=pixels, actions=actions, terminals=ends, qpos=positions)
    assert_toy(import_dataset(tmp_path / "a.npz", tmp_path / "visual"), lambda e: e.state, "pixels")
    np.savez(tmp_path / "b.npz", observations=np.asfortranarray(positions), actions=actions, terminals=ends)
    assert_toy(import_dataset(tmp_path / "b.npz", tmp_path / "plain"), lambda e: e.observations["observations"])


def test_videos_are_passive_and_keep_their_sound_in_step(tmp_path):
    (tmp_path / "clips").mkdir()
    levels = 20 + 5 * np.arange(40)
    write_video(tmp_path / "clips/take2.MP4", levels, (480, 640), tone_from=2.0)
    write_video(tmp_path / "clips/take10.mkv", levels[:5])
    loud, silent = import_dataset(tmp_path / "clips", tmp_path / "data")
    assert loud.actions is None
    assert loud.observations["pixels"].shape == (40, 168, 224, 3)
    np.testing.assert_allclose(loud.observations["pixels"].mean((1, 2, 3)), levels, atol=2)
    np.testing.assert_array_equal(loud.observations["audio"].std(1) > 0.1, np.arange(40) > 20)
    assert list(silent.observations) == ["pixels"]


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mp4", {}), ("a.mkv", {})])
def test_a_cut_video_is_refused(tmp_path, name, options):
    file = write_video(tmp_path / name, np.random.default_rng(0).integers(256, size=200), **options)
    file.write_bytes(file.read_bytes()[: -file.stat().st_size // 4])
    with pytest.raises(PlannableError, match=f"{name} is truncated"):
        import_dataset(file, tmp_path / "data")


def test_an_export_imports_whole(tmp_path, cli, rng):
    frames = rng.integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    episodes = [
        Episode({"wrist": frames, "state": rng.random((4, 2)), "task": "öffnen"}, [[0], [2], [1]], rng.random((4, 3))),
        Episode({"wrist": frames[:3]}),
    ]
    data = plannable.write_dataset(episodes, tmp_path / "data", action_space=plannable.ActionSpace.discrete(4))
    cli("export", data.path, "--out", tmp_path / "out.h5")
    assert "--overwrite" in cli("export", data.path, "--out", tmp_path / "out.h5", fails=True)
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(file["action"][:, 0], [0, 2, 1, *[np.nan] * 4])
        np.testing.assert_array_equal([file["ep_len"], file["ep_offset"]], [[4, 3], [0, 4]])
    first, second = again = import_dataset(tmp_path / "out.h5", tmp_path / "again")
    assert again.action_space == data.action_space
    assert first.observations["task"][3] == "öffnen"
    np.testing.assert_array_equal(first.observations["observed_state"], data[0].observations["state"])
    assert (second.actions, second.state, list(second.observations)) == (None, None, ["pixels"])


def test_g1(shared, tmp_path):
    data = import_dataset(shared / "g1_lerobot", tmp_path / "data", episodes=range(6))
    assert data.origin["alignment"]["verdict"] == "aligned"
    with av.open(shared / "g1_lerobot/videos/chunk-000/observation.images.cam_high/episode_000001.mp4") as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    np.testing.assert_array_equal(data[1].observations["pixels"], frames)


def test_goals_and_depth_are_not_observed_and_grey_frames_are_frames(tmp_path):
    with h5py.File(shutil.copy(FOREIGN / "swm.h5", tmp_path / "log.h5"), "a") as file:
        file["goal"], file["obs/wrist"] = file["pixels"][:], file["pixels"][..., 0]
        file["depth"] = np.full((25, 16, 16, 1), 2.5)
    data = import_dataset(tmp_path / "log.h5", tmp_path / "data")
    assert data.describe()["kinds"] == {"obs/wrist": "image", "pixels": "image"}
    with pytest.raises(PlannableError, match="images lie in"):
        import_dataset(tmp_path / "log.h5", tmp_path / "depth", ColumnChoice(("depth",)))
