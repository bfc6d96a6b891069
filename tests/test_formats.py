"""What a released version wrote keeps opening. The files in fixtures/ are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import plannable

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("v*")), ids=lambda path: path.name)
def test_stored_files_open_and_predict_the_same(folder):
    data, model = plannable.open_dataset(folder / "data"), plannable.load(folder / "model", "cpu")
    expected, episode = json.loads((folder / "expected.json").read_text()), data[0]
    assert [stored.key() for stored in data] == data.keys == expected["keys"]
    first = {name: values[0] for name, values in episode.observations.items()}
    rollout = model.rollout(model.encode(first), episode.actions[:10], illustrative=True)
    np.testing.assert_allclose(rollout.illustrative, expected["latents"], atol=1e-4)
    np.testing.assert_allclose(rollout.epistemic, expected["epistemic"], rtol=1e-2)
    np.testing.assert_allclose(model.decode(rollout.illustrative)["position"], expected["decoded"], rtol=1e-3)
    for planner in ("guided", "hierarchical"):
        agent = plannable.Agent(model, planner=planner)
        agent.reset(first)
        assert np.abs(agent.act(first)).max() <= 1


def test_a_ledger_of_version_1_opens_whole(tmp_path):
    ledger = plannable.Ledger(shutil.copy(FIXTURES / "ledger-v1.sqlite", tmp_path))
    model, log = plannable.load(FIXTURES / "v2/model", "cpu"), ledger.recent(10)
    (episode,) = ledger.to_dataset(tmp_path / "data")
    np.testing.assert_allclose(model.encode(episode.observations).latent[5::5], log.after, atol=1e-4)
    np.testing.assert_array_equal(episode.actions, log.actions.reshape(10, 2))
    assert [(row["name"], row["transitions"]) for row in ledger.contributors()] == [("arm", 2)]
