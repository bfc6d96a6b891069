import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from plannable import ColumnChoice, PlannableError, import_dataset

CLEAN = """episode,step,x,y,action_0,reward,state_angle
a,0,0.5,1,2.25,0,7
a,1,2.75,1,-1.5,0,8
a,2,1.25,1,,1,9
b,0,1000,2,0.5,0,7
b,1,1000.5,2,0,1,8
"""
LINES = CLEAN.splitlines(keepends=True)


def imported(tmp_path, content, **choice):
    (tmp_path / "log.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return import_dataset(tmp_path / "log.csv", tmp_path / "data", ColumnChoice(**choice), overwrite=True)


def assert_clean(data):
    first, second = data
    np.testing.assert_array_equal(first.observations["sensors"], [[0.5, 1, 7], [2.75, 1, 8], [1.25, 1, 9]])
    np.testing.assert_array_equal(first.actions, [[2.25], [-1.5]])
    np.testing.assert_array_equal(second.observations["sensors"], [[1000, 2, 7], [1000.5, 2, 8]])
    np.testing.assert_array_equal(second.state, [[7], [8]])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").upper(),
        CLEAN.replace(",", ", ").replace("\n", ",\n"),
        "Rig 4, run of 2 May\noperator,7\n\n" + CLEAN,
        "Rig 4,,,,,,\n,,,,,,\n" + CLEAN.replace("b,0", "\n,,,,,,\n  \nb,0") + "\n\n",
        CLEAN.replace("angle\n", "angle\n-,-,m,m,N,,rad\n"),
        "".join(LINES[i] for i in (0, 1, 4, 3, 5, 2)),
    ],
    ids=["clean", "german excel", "tabs and capitals", "padded", "titles", "blank rows", "units", "shuffled"],
)
def test_a_csv_reads_as_the_clean_one(tmp_path, content):
    assert_clean(imported(tmp_path, content))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("1000,", '"1,000",'), "'1,000' and '0.5'"),
        (CLEAN.replace(",7\n", ',"7,000"\n'), "decimals or thousands"),
        (CLEAN.replace("2.75", "2.75 V"), "'x' holds '2.75 V'"),
        (CLEAN.replace("2.75", ""), "'x' is NaN, empty or infinite at step 1"),
        (CLEAN.replace("2.75", "2,75"), "has 8 cells, not 7"),
        (CLEAN.replace("episode", "batch"), "--episode-column"),
        (CLEAN.replace("b,1", ",1"), "row 5 has no 'episode'"),
        (CLEAN.replace("b,0", "a,2").replace("b,1", "a,3"), "two episodes may share"),
        (CLEAN.replace(",y,", ",x,"), "more than one column"),
        (LINES[0], "no row of column names followed"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, content, cause):
    with pytest.raises(PlannableError, match=f"log.csv.*{cause}"):
        imported(tmp_path, content)


def test_columns_can_be_chosen(tmp_path):
    choice = {"observe": ("y", "state_*"), "action": "reward", "state": "none", "episode_column": "Batch"}
    data = imported(tmp_path, CLEAN.replace("episode", "batch").replace("-1.5,0", "-1.5,2"), **choice, discrete=True)
    np.testing.assert_array_equal(data[0].observations["sensors"], [[1, 7], [1, 8], [1, 9]])
    assert (data.action_space.choices, data[0].state) == (3, None)


def test_a_folder_has_an_episode_per_file(tmp_path):
    (tmp_path / "logs").mkdir()
    for name, rows in (("run2.csv", (0, 1, 2, 3)), ("run10.csv", (0, 4, 5))):
        (tmp_path / "logs" / name).write_text("".join(LINES[i].split(",", 1)[1] for i in rows))
    assert_clean(import_dataset(tmp_path / "logs", tmp_path / "data"))


def write_log(path, shift=0, lag=None):
    """A walk under random actions, or with `lag` a servo that follows smooth targets."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(20):
        actions = rng.normal(size=(120, 2))
        states = actions.cumsum(0) - actions
        if lag:
            actions = states.cumsum(0) / 30
            states = np.stack([np.roll(actions[:, 0], lag), np.roll(actions[:, 1], lag + 3)], 1)
        logged = zip(states[20:-20].tolist(), np.roll(actions, shift, 0)[20:-20].tolist(), strict=True)
        rows += [{"episode_id": episode, "joints": state, "action": action} for state, action in logged]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize("shift", [-5, -1, 0, 1, 2])
def test_a_shift_is_found_and_mended(tmp_path, shift):
    log = write_log(tmp_path / "log.parquet", shift)
    found = import_dataset(log, tmp_path / "data").origin["alignment"]
    assert (found["verdict"], found["shift"]) == ("shifted" if shift else "aligned", shift)
    mended = import_dataset(log, tmp_path / "mended", ColumnChoice(shift_actions=shift))[3]
    np.testing.assert_allclose(np.diff(mended.observations["joints"], axis=0), mended.actions, atol=1e-5)


def test_a_servos_lag_is_no_shift(tmp_path):
    data = import_dataset(write_log(tmp_path / "log.parquet", lag=5), tmp_path / "data")
    assert data.origin["alignment"]["verdict"] == "aligned"


def test_names_that_only_look_like_clocks_or_actions(tmp_path):
    header = "trial,T,index,A1,act_pos,cmdVel,action_logprob,next_x,step_idx\n"
    data = imported(tmp_path, header + "0,21,0.5,1,2,3,4,5,0\n0,20,0.9,1,2,3,4,5,1\n0,22,0.1,1,2,3,4,5,2\n")
    assert data.origin["columns"]["observe"] == ["T", "index", "A1", "act_pos"]
    assert data.origin["columns"]["action"] == "cmdVel"
    np.testing.assert_array_equal(data[0].observations["sensors"][:, 0], [21, 20, 22])


def test_trials_that_restart_in_each_session_stay_apart(tmp_path):
    rows = [f"{s},{trial},{t + s / 9},{t}\n" for s in range(2) for trial in range(2) for t in range(3)]
    content = "session,trial,time,x\n" + "".join(rows)
    for column in (None, "session,trial"):
        assert imported(tmp_path, content, episode_column=column).lengths.tolist() == [3] * 4


def test_a_lone_episode_needs_no_label_and_unused_columns_may_hold_anything(tmp_path):
    rows = [f'01.03.2026,"line one\nline two","{"1.234,5" if t else "2"}",{t * t},{2 * t + 1}\n' for t in range(5)]
    (episode,) = imported(tmp_path, content := "day,note,odd,x,action\n" + "".join(rows), observe=("x",))
    np.testing.assert_array_equal(np.diff(episode.observations["sensors"], axis=0), episode.actions)
    with pytest.raises(PlannableError, match=r"'odd' holds '1\.234,5'"):
        imported(tmp_path, content)


@pytest.mark.parametrize(("state", "observed"), [("state", 3), ("true_state", 1)])
def test_with_no_camera_the_state_is_observed_unless_it_is_the_true_one(tmp_path, state, observed):
    data = imported(tmp_path, f"{state}_0,{state}_1,battery,action\n1,2,99,0.5\n3,1,98,0.1\n2,2,97,0.3\n")
    assert (data[0].observations["sensors"].shape, data[0].state.shape) == ((3, observed), (3, 2))


def test_parts_of_an_action_come_with_it(tmp_path):
    rows = [{"observation": [t, 1.0], "action": [t, 0.5], "action.gripper": t / 4, "action_mask": 1} for t in (1, 0, 2)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "log.parquet")
    (episode,) = import_dataset(tmp_path / "log.parquet", tmp_path / "data")
    np.testing.assert_array_equal(episode.actions, [[1, 0.5, 0.25], [0, 0.5, 0]])
