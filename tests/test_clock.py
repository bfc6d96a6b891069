"""Clocks, gaps, rates and spans of video, against frames that spell their own number."""

from datetime import datetime, timedelta

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from foreign.numbered import numbers, pictures, write_film, write_lerobot
from hypothesis import given, settings
from hypothesis import strategies as st

import plannable
from plannable import ColumnChoice, Declared, PlannableError, import_dataset
from plannable.data.clock import timeline

ROWS = np.arange(120)
lengths = st.lists(st.integers(8, 30), min_size=1, max_size=4)
seeds = st.integers(0, 10_000)


def runs_of(line, count):
    rows = np.arange(count) if line.order is None else line.order
    return [rows[run].tolist() for run in line.runs]


def broken_clock(pieces, rng, jitter, restarts):
    """Ticks of 1 with jitter, and between the pieces a pause of at least two ticks, or a restart."""
    starts = (
        np.zeros(len(pieces)) if restarts else np.cumsum([0, *pieces[:-1]]) + rng.uniform(2, 50, len(pieces)).cumsum()
    )
    return np.concatenate(
        [start + np.arange(n) + rng.uniform(-jitter, jitter, n) for start, n in zip(starts, pieces, strict=True)]
    )


@settings(max_examples=200)
@given(
    lengths,
    seeds,
    st.floats(0, 0.1),
    st.booleans(),
    st.sampled_from(["stored", "reversed", "shuffled"]),
    st.floats(1e-3, 1e6),
)
def test_rows_are_sorted_and_split_at_every_gap_and_nowhere_else(pieces, seed, jitter, restarts, stored, unit):
    rng, total = np.random.default_rng(seed), sum(pieces)
    times = broken_clock(pieces, rng, jitter, restarts and stored != "shuffled") * unit
    rows = {"stored": np.arange(total), "reversed": np.arange(total)[::-1], "shuffled": rng.permutation(total)}[stored]
    if stored == "shuffled" and not 0.4 < (np.diff(rows) < 0).mean() < 0.6:
        rows = np.arange(total)  # such a shuffle could as well be restarts
    line = timeline(None, times[rows])
    assert [rows[run].tolist() for run in runs_of(line, total)] == [
        x.tolist() for x in np.split(np.arange(total), np.cumsum(pieces)[:-1])
    ]
    assert line.period == pytest.approx(unit, rel=0.05)


@settings(max_examples=100)
@given(seeds, st.floats(0, 0.45))
def test_jitter_and_a_late_tick_are_no_gap(seed, jitter):
    rng = np.random.default_rng(seed)
    times = np.arange(200) + rng.uniform(-jitter, jitter, 200)
    late = rng.integers(5, 195)
    times[late] = times[late + 1] - 0.05
    line = timeline(None, times)
    assert (len(line.runs), line.order, line.extremes) == (1, None, None)


def test_known_clocks():
    ticks = np.arange(60.0)
    assert len(timeline(None, np.delete(ticks, 30)).runs) == 2  # one lost row
    assert len(timeline(5 * ticks, None).runs) == 1
    coarse = timeline(None, np.floor(np.delete(np.arange(300) / 30, range(100, 200))))
    assert (len(coarse.runs), round(1 / coarse.period)) == (2, pytest.approx(30, abs=10))
    swapped = ticks[[*range(10), 11, 10, *range(12, 60)]]
    assert runs_of(timeline(None, swapped), 60) == [[*range(10), 11, 10, *range(12, 60)]]
    with pytest.raises(PlannableError, match="twice"):
        timeline(ticks.repeat(2), None)


def assert_paired(data):
    for episode in data:
        np.testing.assert_array_equal(numbers(episode.observations["pixels"]), episode.state[:, 0])
        np.testing.assert_array_equal(np.diff(episode.state[:, 0]), 1)


@settings(max_examples=12)
@given(lengths, seeds, st.sampled_from(["v2.1", "v3.0"]), st.floats(28, 32), st.floats(0, 0.2), st.booleans())
def test_one_frame_a_row_is_paired_by_position_whatever_the_clock(
    tmp_path_factory, counts, seed, version, rate, start, stalls
):
    folder, rng = tmp_path_factory.mktemp("log"), np.random.default_rng(seed)
    clocks = [start + broken_clock([5, n - 5] if stalls else [n], rng, 0.05, False) / rate for n in counts]
    data = import_dataset(write_lerobot(folder / "log", version, clocks), folder / "data")
    assert_paired(data)
    assert (len(data), data.lengths.sum(), data.schema.rate) == (len(counts) * (1 + stalls), sum(counts), 30)


@settings(max_examples=12)
@given(st.sampled_from(["v2.1", "v3.0"]), st.integers(2, 15), st.sampled_from(["head", "middle", "re-zeroed", "short"]))
def test_rows_and_frames_of_different_counts_are_paired_only_by_timestamps_that_tell(
    tmp_path_factory, version, cut, kind
):
    folder, frames = tmp_path_factory.mktemp("log"), np.arange(30)
    kept = np.delete(frames, range(5, 5 + cut)) if kind == "middle" else frames if kind == "short" else frames[cut:]
    clock, filmed = (kept - cut * (kind == "re-zeroed")) / 30, 30 - cut * (kind == "short")
    source = write_lerobot(folder / "log", version, [clock] * 2, [filmed] * 2, [kept] * 2)
    if kind in ("head", "middle"):
        assert_paired(import_dataset(source, folder / "data"))
    else:
        with pytest.raises(PlannableError, match=f"Episode 0.*{filmed} frames for its {len(kept)} rows"):
            import_dataset(source, folder / "data")


@pytest.mark.parametrize("second_start", [0, 12])
def test_two_episodes_may_not_claim_one_span(tmp_path, second_start):
    source = write_lerobot(tmp_path / "log", "v3.0", [np.arange(20) / 30] * 3, starts=[0, second_start, 40])
    with pytest.raises(PlannableError, match="episodes 0 and 1 claim the same span"):
        import_dataset(source, tmp_path / "data")
    assert_paired(intact := import_dataset(source, tmp_path / "data", skip_damaged=True))
    assert len(intact) == 1


def test_rows_out_of_order_keep_their_frames(tmp_path):
    source = write_lerobot(tmp_path / "log", "v2.1", [np.arange(40) / 30])
    file = next(source.rglob("*.parquet"))
    pq.write_table(pq.read_table(file).take(np.arange(40)[::-1]), file)
    assert_paired(import_dataset(source, tmp_path / "data"))


@pytest.mark.parametrize("clock", ["step_idx", "timestamp"])
def test_arrays_of_frames_are_sorted_and_split_too(tmp_path, cli, clock):
    rows = np.delete(np.arange(90), range(40, 47))[::-1]
    with h5py.File(tmp_path / "log.h5", "w") as file:
        columns = {"pixels": pictures(rows), "state": rows[:, None] * 1.0, "action": np.sin(rows)[:, None], clock: rows}
        file.update(columns | {"ep_len": [len(rows)], "ep_offset": [0]})
    assert cli("import", tmp_path / "log.h5", "--out", tmp_path / "data")["origin"]["timing"]["gaps"] == 1
    assert_paired(data := plannable.open_dataset(tmp_path / "data"))
    np.testing.assert_allclose(data[1].actions[:, 0], np.sin(np.arange(47, 89)), atol=1e-6)
    assert len(import_dataset(tmp_path / "log.h5", tmp_path / "whole", ColumnChoice(clock="none"))) == 1


def write_walk(path, clocks, rng, name="time", order=1):
    lines = [f"episode,{name},x,action_0"]
    for episode, clock in enumerate(clocks):
        actions = rng.uniform(-1, 1, len(clock))
        rows = zip(clock, actions.cumsum() - actions, actions, strict=True)
        lines += [f"{episode},{tick},{x},{action}" for tick, x, action in rows][::order]
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize(
    ("clock", "rate"),
    [
        ({"time": (ROWS / 80).round(2)}, 80),
        ({"time": ROWS * 1.28 // 1 / 64}, 50),
        ({"date": [f"{datetime(2026, 1, 1) + timedelta(int(row)):%d/%m/%Y}" for row in ROWS]}, 1 / 86_400),
        (
            {"Date": [f"2026-03-{1 + row // 24:02}" for row in ROWS], "Time": [f"{row % 24}:00" for row in ROWS]},
            1 / 3600,
        ),
        ({"header.stamp.sec": 1_700_000_000 + ROWS // 10, "header.stamp.nanosec": ROWS % 10 * 10**8}, 10),
        ({"t": ROWS / 10, "Ts": 50 + 30 * np.exp(-ROWS / 20)}, 10),
        ({"time": ROWS / 100, "frame": ROWS // 3, "run": ROWS // 10 % 2}, 100),
        ({"time_min": ROWS / 2}, 1 / 30),
        ({"altitude": ROWS / 10}, None),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_an_unbroken_log_stays_whole_and_in_order(tmp_path, rng, clock, rate):
    columns = {"episode": 0 * ROWS, **clock, "x": (places := rng.normal(size=len(ROWS))), "action": np.roll(places, -1)}
    rows = zip(*columns.values(), strict=True)
    (tmp_path / "log.csv").write_text("\n".join(",".join(map(str, row)) for row in [columns, *rows]))
    data = import_dataset(tmp_path / "log.csv", tmp_path / "data")
    np.testing.assert_allclose(data[0].observations["sensors"][:, -1], places, rtol=1e-6)
    assert data.schema.rate == (rate and pytest.approx(rate, rel=0.01))
    assert set(data.schema.fields["sensors"].names) == columns.keys() & {"x", "Ts", "run", "altitude"}


def test_a_done_flag_ends_an_episode(tmp_path):
    (tmp_path / "log.csv").write_text(
        "x,action,done\n" + "".join(f"{i % 7},{i % 3},{int(i % 20 == 19)}\n" for i in ROWS)
    )
    assert import_dataset(tmp_path / "log.csv", tmp_path / "data").lengths.tolist() == [20] * 6


NOON = datetime(2026, 3, 1, 23, 59, 58)
SPELLINGS = {
    "time": lambda t: (NOON + timedelta(seconds=t)).isoformat(timespec="milliseconds"),
    "recorded": lambda t: (NOON + timedelta(seconds=t)).isoformat(" ", "milliseconds") + "+01:00",
    "Date": lambda t: (NOON + timedelta(seconds=t)).strftime("%d.%m.%Y %H:%M:%S.%f"),
    "stamp": lambda t: int(1.77e18 + t * 1e9),
    "t_ms": lambda t: round(1000 * t),
    "dt": lambda t: t,
    "when": lambda t: 46_082.5 + t / 86_400,
    "Zeit": lambda t: 46_082.5 + t / 86_400,
}


@pytest.mark.parametrize(("name", "order"), [*((name, -1) for name in list(SPELLINGS)[:-1]), ("Zeit", 1)])
def test_a_clock_under_any_name_is_followed_and_not_observed(tmp_path, rng, name, order):
    clock = [SPELLINGS[name](tick / 10) for tick in (*range(30), *range(50, 80))]
    data = import_dataset(write_walk(tmp_path / "log.csv", [clock] * 2, rng, name, order), tmp_path / "data")
    assert (data.lengths.tolist(), data.schema.rate) == ([30] * 4, pytest.approx(10, rel=0.01))
    np.testing.assert_allclose(np.diff(data[3].observations["sensors"], axis=0), data[3].actions, atol=1e-5)


def test_the_time_since_the_last_row_is_a_clock_too(tmp_path, rng):
    data = import_dataset(
        write_walk(tmp_path / "log.csv", [[0.05] * 20 + [3] + [0.05] * 9], rng, "dt"), tmp_path / "data"
    )
    assert (data.lengths.tolist(), data.schema.rate, data.schema.fields["sensors"].keys) == ([20, 10], 20, ("x",))


@pytest.mark.parametrize(
    "clocks",
    [[np.arange(40) / 30, np.arange(40) / 10], [np.r_[np.arange(40) / 30, 4 / 3 + np.arange(20) / 10]]],
    ids=["between episodes", "within one"],
)
def test_actions_at_two_rates_are_refused(tmp_path, rng, clocks):
    with pytest.raises(PlannableError, match=r"(?=.* 30 Hz)(?=.* 10 Hz)"):
        import_dataset(write_walk(tmp_path / "log.csv", clocks, rng), tmp_path / "data")


def test_datasets_at_two_rates_do_not_join(tmp_path, rng):
    paths = [
        import_dataset(write_walk(tmp_path / "log.csv", [np.arange(40) / rate] * 2, rng), tmp_path / str(rate))
        for rate in (30, 10)
    ]
    with pytest.raises(PlannableError, match="10 Hz and 30 Hz"):
        plannable.train(paths, tmp_path / "model")


def test_videos_are_brought_to_one_rate(tmp_path):
    write_film(tmp_path / "clips/1.mp4", range(60))
    write_film(tmp_path / "clips/2.mp4", range(0, 60, 3))
    write_film(tmp_path / "clips/3.mp4", [*range(30), *range(30, 90, 3)])
    write_film(tmp_path / "clips/4.mp4", [*range(30), *range(60, 90)])
    data = import_dataset(tmp_path / "clips", tmp_path / "data")
    spans = ((0, 60), (0, 60), (0, 90), (0, 30), (60, 90))
    assert [numbers(episode.observations["pixels"]).tolist() for episode in data] == [[*range(*x, 3)] for x in spans]
    assert data.schema.rate == 10
    slower = import_dataset(tmp_path / "clips/1.mp4", tmp_path / "slower", declared=Declared(rate=5))
    assert numbers(slower[0].observations["pixels"]).tolist() == [*range(0, 60, 6)]
    with pytest.raises(PlannableError, match="above the data's 10 Hz"):
        import_dataset(tmp_path / "clips", tmp_path / "faster", declared=Declared(rate=30))
