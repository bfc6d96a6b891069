"""Each reader returns what the format's own library wrote, with no step shifted."""

import json
import re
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
from foreign.numbered import CAMERA, edit_info, numbers, write_film, write_lerobot

import plannable
from plannable import ColumnChoice, Episode, PlannableError, import_dataset
from plannable.cli.datasets import Inspect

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


def test_lerobot(lerobot, tmp_path, cli):
    assert cli("inspect", lerobot)["frames"] == sum(toy.LENGTHS)
    assert cli("import", lerobot, "--out", tmp_path / "data")["origin"]["columns"]["task"] == "task"
    data = plannable.open_dataset(tmp_path / "data")
    assert tuple(episode.task for episode in data) == toy.TASKS
    assert_toy(data, lambda e: e.observations["observation.state"], "observation.images.top", lossy=4)
    assert_toy(data, lambda e: e.state, "observation.images.wrist")
    later = import_dataset(lerobot, tmp_path / "text", ColumnChoice(("*top", "task")), episodes=range(2, 3))
    assert later[0].observations["task"].tolist() == ["pull"] * 8
    np.testing.assert_array_equal(later[0].observations["pixels"], data[2].observations["observation.images.top"])


@pytest.mark.parametrize(
    ("suffix", "damage", "cause"),
    [
        ("mp4", lambda file: file.write_bytes(file.read_bytes()[:700]), "truncated"),
        ("mp4", lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS pointer"),
        ("mp4", lambda file: write_video(file, [0]), "has no frame at"),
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
        EpisodeBuffer(
            None, None, None, {"camera": x, "position": p}, a[:-1], p[1:, 0], p[1:, 0] == p[-1, 0], p[1:, 0] < 0
        )
        for p, x, a in toy.EPISODES
    ]
    spaces = {"observation_space": gym.spaces.Dict(seen), "action_space": gym.spaces.Box(0, 3, (2,))}
    written = minari.create_dataset_from_buffers("toy-v0", buffers, data_format=storage, **spaces)
    data = import_dataset(tmp_path / "toy-v0", tmp_path / "data")
    assert_toy(data, lambda e: e.observations["observations/position"], "pixels", lossy=2)
    np.testing.assert_array_equal(data[1].observations["pixels"], written[1].observations["camera"])
    assert data.action_space.high == (3, 3)
    assert (data[1].rewards.tolist(), data[1].terminated) == (written[1].rewards.tolist(), True)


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
    data = plannable.write_dataset(episodes, tmp_path / "data", 12.5, action_space=plannable.ActionSpace.discrete(4))
    cli("export", data.path, "--out", tmp_path / "out.h5")
    assert "--overwrite" in cli("export", data.path, "--out", tmp_path / "out.h5", fails=True)
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_array_equal(file["action"][:, 0], [0, 2, 1, *[np.nan] * 4])
        np.testing.assert_array_equal([file["ep_len"], file["ep_offset"]], [[4, 3], [0, 4]])
    first, second = again = import_dataset(tmp_path / "out.h5", tmp_path / "again")
    assert again.action_space == data.action_space
    assert first.observations["task"][3] == "öffnen"
    np.testing.assert_array_equal(first.observations["state"], data[0].observations["state"])
    assert (again.schema, again.keys, again.schema.rate) == (data.schema, data.keys, 12.5)
    assert (second.actions, second.state, list(second.observations)) == (None, None, ["wrist"])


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


def imported_hdf5(tmp_path, choice=None, declared=None, **columns):
    with h5py.File(shutil.copy(FOREIGN / "swm.h5", tmp_path / "log.h5"), "a") as file:
        for name, values in columns.items():
            file.pop(name, None)
            file[name] = values
    return import_dataset(tmp_path / "log.h5", tmp_path / "data", choice, declared, overwrite=True)


def test_a_table_of_distances_is_depth_and_a_small_float_array_is_no_picture(tmp_path, rng):
    touch = rng.random((25, 8, 8, 3), np.float32)
    data = imported_hdf5(tmp_path, zed=rng.random((25, 60, 80)), skin=touch)
    assert data.describe()["kinds"] == {"pixels": "image", "skin": "sensors"}
    np.testing.assert_array_equal(data[0].observations["skin"], touch[:7].reshape(7, -1))


@pytest.mark.parametrize("shape", [(16, 16, 4), (16, 16, 2), (16, 16, 6), (6, 16, 16), (2, 16, 16, 3)])
def test_other_channels_are_refused_with_a_remedy_that_works(tmp_path, rng, shape):
    frames = rng.integers(256, size=(25, *shape), dtype=np.uint8)
    with pytest.raises(PlannableError, match="channels") as refusal:
        imported_hdf5(tmp_path, pixels=frames)
    first, end = map(int, re.search(r"--channels (\d+) (\d+)", str(refusal.value)).groups())
    stored = imported_hdf5(tmp_path, ColumnChoice(channels=(first, end)), pixels=frames)[0].observations["pixels"]
    last = (
        frames[:, -1]
        if len(shape) == 4
        else frames.transpose(0, 2, 3, 1)[..., 3:]
        if shape[0] == 6
        else frames[..., first:end]
    )
    np.testing.assert_array_equal(stored, np.broadcast_to(last[:7], stored.shape))


def test_integer_actions_are_choices_and_several_of_them_are_refused(tmp_path):
    assert imported_hdf5(tmp_path, action=np.arange(25) % 3).action_space.choices == 3
    several = np.arange(50).reshape(25, 2) % 3
    with pytest.raises(PlannableError, match="MultiDiscrete"):
        imported_hdf5(tmp_path, action=several)
    assert imported_hdf5(
        tmp_path, None, plannable.Declared(action_kind="relative"), action=several
    ).action_space.high == (2, 2)


def test_episodes_of_one_frame_are_left_out_and_counted(tmp_path):
    data = imported_hdf5(tmp_path, ep_len=[7, 1, 9, 8], ep_offset=[0, 7, 8, 17])
    assert (data.lengths.tolist(), data.origin["timing"]["single_frames"]) == ([7, 9, 8], 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("storage", ["hdf5", "arrow"])
def test_minari_with_only_an_env_spec_and_with_multidiscrete_actions(tmp_path, monkeypatch, storage):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    seen = gym.spaces.Dict(camera=gym.spaces.Box(0, 255, (64, 64, 3), np.uint8), position=gym.spaces.Box(-99, 99, (2,)))
    for name, space in (("box", gym.spaces.Box(0, 3, (2,))), ("multi", gym.spaces.MultiDiscrete([3, 3]))):
        buffers = [
            EpisodeBuffer(
                None,
                None,
                None,
                {"camera": x, "position": p},
                a[:-1].astype(space.dtype),
                *[[False] * (len(a) - 1)] * 3,
            )
            for p, x, a in toy.EPISODES
        ]
        minari.create_dataset_from_buffers(
            f"{name}-v0", buffers, data_format=storage, observation_space=seen, action_space=space
        )
    with pytest.raises(PlannableError, match="MultiDiscrete"):
        import_dataset(tmp_path / "multi-v0", tmp_path / "data")
    file = tmp_path / "box-v0/data/metadata.json"
    metadata = {key: value for key, value in json.loads(file.read_text()).items() if not key.endswith("_space")}
    file.write_text(json.dumps(metadata | {"env_spec": gym.spec("Pendulum-v1").to_json()}))
    data = import_dataset(tmp_path / "box-v0", tmp_path / "data")
    assert_toy(data, lambda e: e.observations["observations/position"], "pixels", lossy=2)


def write_blobs(path, rows):
    import lance

    table = pa.Table.from_pylist(rows)
    blob = pa.field("video_bytes", pa.large_binary(), metadata={"lance-encoding:blob": "true"})
    lance.write_dataset(table.cast(table.schema.set(len(table.schema) - 1, blob)), path, data_storage_version="2.0")


@pytest.mark.parametrize("given", ["set", "set/set.lance"])
def test_lance_with_videos_beside_it(tmp_path, given):
    import lance

    rows = [{"episode_idx": n // 10, "step_idx": n % 10, "state": [n], "action": [0.5]} for n in range(20)]
    lance.write_dataset(pa.Table.from_pylist(rows), tmp_path / "set/set.lance")
    films = {n: write_film(tmp_path / "film.mp4", range(10 * n, 10 * n + 10), 10 * n).read_bytes() for n in (1, 0)}
    write_blobs(
        tmp_path / "set/set_videos.lance",
        [{"episode_idx": n, "video_key": "pixels", "video_bytes": x} for n, x in films.items()],
    )
    data = import_dataset(tmp_path / given, tmp_path / "data")
    assert [numbers(e.observations["pixels"]).tolist() for e in data] == [e.state[:, 0].tolist() for e in data]


@pytest.fixture
def numbered(tmp_path):
    return write_lerobot(tmp_path / "log", "v3.0", [np.arange(10) / 30] * 2)


def assert_numbered(source):
    data = import_dataset(source, source.with_name("data"))
    assert list(data.observations) == ["pixels", "observation.state"]
    np.testing.assert_array_equal(numbers(data[1].observations["pixels"]), np.arange(10, 20))
    return data


def test_lerobot_stored_in_lance(numbered):
    import lance

    table = pq.read_table(numbered / "data/0.parquet")
    lance.write_dataset(
        table.rename_columns([name.replace(".", "_") for name in table.column_names]), numbered / "frames.lance"
    )
    film = next(numbered.rglob("*.mp4")).read_bytes()
    write_blobs(
        numbered / "videos.lance", [{"video_key": CAMERA, "chunk_index": 0, "file_index": 0, "video_bytes": film}]
    )
    for folder in ("data", "videos"):
        shutil.rmtree(numbered / folder)
    edit_info(numbered, storage_format="lance")
    assert_numbered(numbered)


def test_lerobot_templates_of_the_other_version_and_a_folder_called_video(numbered):
    (numbered / "videos").rename(numbered / "video")
    edit_info(numbered, data_path="data/{episode_chunk}.parquet")
    assert_numbered(numbered)
    edit_info(numbered, data_path="data/{shard}.parquet")
    with pytest.raises(PlannableError, match="unknown field 'shard'"):
        import_dataset(numbered, numbered.with_name("other"))


@pytest.mark.parametrize("flag", [{"info": {"is_depth_map": True}}, {"video_info": {"video.is_depth_map": True}}])
def test_lerobot_depth_is_left_out_and_a_video_keeps_its_real_shape(numbered, flag):
    def edit(features):
        features["observation.images.zed"] = features[CAMERA] | flag
        features["observation.range"] = {"dtype": "float32", "shape": [60, 80]}
        features[CAMERA]["shape"] = [64, 32, 3]

    edit_info(numbered, edit)
    assert assert_numbered(numbered)[0].observations["pixels"].shape[1:] == (32, 64, 3)


def test_a_declared_camera_with_no_files_gets_the_option_that_leaves_it_out(numbered, cli):
    edit_info(numbered, lambda features: features.update({"observation.images.cam_high": features[CAMERA]}))
    advice = cli("import", numbered, "--out", numbered.with_name("data"), fails=True).partition("leave it out with ")[2]
    assert cli("import", numbered, "--out", numbered.with_name("data"), *advice[:-1].split())["episodes"] == 2
    assert "observation.images.cam_high:" in Inspect(numbered).summarise(cli("inspect", numbered))


def test_a_video_of_another_shape_is_not_squashed(tmp_path):
    write_film(tmp_path / "clips/1.mp4", range(5))
    write_video(tmp_path / "clips/2.mp4", range(5), (64, 32))
    with pytest.raises(PlannableError, match=r"2\.mp4.*squashed"):
        import_dataset(tmp_path / "clips", tmp_path / "data")
