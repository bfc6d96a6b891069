import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plannable import Episode, PlannableError, open_dataset, write_dataset
from plannable.data import writing
from plannable.data.corpus import Corpus
from plannable.data.store import Column
from plannable.runtime.files import exclusive
from plannable.training.batches import Windows


def counter(first, frames):
    """Observation t is first + t, and so is the action that leaves it."""
    values = np.arange(first, first + frames, dtype=np.float32)[:, None]
    images = np.broadcast_to(values[:, None, None].astype(np.uint8), (frames, 20, 20, 3))
    return Episode({"count": values, "../camera": images}, values[:-1], -values)


@pytest.fixture
def counters(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 20_000)
    return write_dataset([counter(30 * i, 8 + 3 * i) for i in range(6)], tmp_path / "données d'essai")


def test_episodes_come_back_whole_across_shards(counters):
    assert len(list(counters.path.glob("shard-*"))) > 2
    for i, episode in enumerate(open_dataset(counters.path)):
        wanted = counter(30 * i, 8 + 3 * i)
        for name in wanted.observations:
            np.testing.assert_array_equal(episode.observations[name], wanted.observations[name])
        np.testing.assert_array_equal(episode.actions, wanted.actions)
        np.testing.assert_array_equal(episode.state, wanted.state)
    assert (counters.action_space.low, counters.action_space.high) == ((0.0,), (171.0,))


def test_windows_align_actions_and_stay_within_an_episode(counters, rng):
    corpus = Corpus.open(counters)
    frames, steps = Windows(corpus, frames=3, stride=4).sample(2000, rng)
    counts, actions = corpus.observations["count"].take(frames)[..., 0], corpus.actions.take(steps)[..., 0]
    assert (np.diff(counts) == 4).all()
    np.testing.assert_array_equal(actions, counts[:, :1] + np.arange(8))
    np.testing.assert_array_equal(corpus.observations["../camera"].take(frames)[..., 0, 0, 0], counts)
    assert len(np.unique(counts[:, 0])) == sum(3 * i for i in range(6))


def test_a_split_keeps_copies_of_an_episode_together(counters):
    train, held = Corpus.open([counters, counters]).split(0.34, span=5)
    assert (len(train), len(held)) == (8, 4)
    assert not set(train.keys) & set(held.keys)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.sampled_from([1, 400]))
def test_a_column_indexes_like_one_array(lengths, width):
    rng = np.random.default_rng(0)
    parts = [rng.normal(size=(n, width)) for n in lengths]
    rows = rng.integers(sum(lengths), size=(3, 5))
    np.testing.assert_array_equal(Column(parts).take(rows), np.concatenate(parts)[rows])


@pytest.mark.parametrize(
    ("episode", "cause"),
    [
        (Episode({"x": np.zeros((4, 2))}, np.zeros((4, 1))), "4 rows of 'actions', not 3"),
        (Episode({"x": np.array([[0.0], [np.nan]])}), "NaN, empty or infinite at step 1"),
        (Episode({"x": np.zeros((3, 8, 8, 3))}), "uint8"),
        (Episode({"x": np.zeros((1, 2))}), "needs two"),
        (Episode({"count": np.zeros((3, 2))}), "but the first has"),
    ],
)
def test_a_bad_episode_is_named_and_leaves_nothing(tmp_path, episode, cause):
    with pytest.raises(PlannableError, match=f"Episode 1.*{cause}"):
        write_dataset([counter(0, 5), episode], tmp_path / "data")
    assert not list(tmp_path.iterdir())


def test_output_is_replaced_only_on_request_and_only_by_a_whole_dataset(counters):
    with pytest.raises(PlannableError, match="--overwrite"):
        write_dataset([counter(0, 5)], counters.path)
    with pytest.raises(PlannableError, match="no episodes"):
        write_dataset([], counters.path, overwrite=True)
    assert len(open_dataset(counters.path)) == 6
    assert len(write_dataset([counter(0, 5)], counters.path, overwrite=True)) == 1


def test_a_foreign_folder_is_never_replaced(tmp_path):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "draft.tex").write_text("precious")
    with pytest.raises(PlannableError, match="never replaced"):
        write_dataset([counter(0, 5)], tmp_path / "thesis", overwrite=True)
    assert (tmp_path / "thesis" / "draft.tex").exists()


def test_a_second_writer_is_refused(tmp_path):
    with exclusive(tmp_path / "data"), pytest.raises(PlannableError, match="Another process"):
        write_dataset([counter(0, 5)], tmp_path / "data")


def test_damage_and_newer_versions_are_refused(counters):
    (counters.path / "shard-00001" / "column-0.bin").write_bytes(b"cut")
    with pytest.raises(PlannableError, match=r"column-0\.bin has 3 bytes"):
        open_dataset(counters.path)
    (counters.path / "dataset.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(PlannableError, match="version 99"):
        open_dataset(counters.path)
