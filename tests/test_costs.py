import numpy as np
import pytest
import torch
from scipy.stats import spearmanr

import plannable
from plannable import ActionSpace, Episode, WorldModel
from plannable.data.corpus import Corpus
from plannable.envs.tworoom import TwoRoom, route_length
from plannable.heads.distances import Reach, ReachObjective, StateDistance
from plannable.model.latent_model import ActionCodec
from plannable.model.recipe import ModelConfig
from plannable.model.table import LatentTable
from plannable.model.trainer import Trainer
from plannable.runtime.progress import Budget, silent
from plannable.tasks.observation import Hybrid, make_cost


def test_reach_stitches_episodes_and_knows_a_one_way_ring(tmp_path):
    """Episodes cover 4 steps of a one-way ring of 12 places, so longer routes have to be stitched."""
    places = np.eye(12, dtype=np.float32)
    episodes = [Episode({"x": places[np.arange(i, i + 5) % 12]}, np.zeros((4, 1))) for i in range(12)]
    corpus = Corpus.open(plannable.write_dataset(episodes, tmp_path / "ring"))
    torch.manual_seed(0)
    model = WorldModel(ModelConfig({"x": (12,)}, 1, 1), ActionCodec(ActionSpace((0,), (0,)), [0.0], [1.0], 1))
    table = LatentTable(model, corpus, torch.tensor(corpus.observations["x"].take(corpus.rows()))[None])
    head, table.imagined = Reach(Reach.Settings(), 12, 64, 0), table.latents
    head.unit.fill_(5.0)
    Trainer(ReachObjective(head, table), 5e-3, 0, 0).finish(Budget(900), "", silent)
    steps = head(torch.eye(12)[:1], torch.eye(12)).detach()
    np.testing.assert_allclose(steps[:10], np.arange(10), atol=0.9)
    assert steps[11] > steps[1] + 8


def test_costs_rank_by_route_length_as_expected(room_model, rng):
    model, room = plannable.load(room_model, "cpu"), TwoRoom()
    starts, goals = room.sample_states(1000, rng), room.sample_states(1000, rng)
    latents, targets = (model.encode(room.observe(states, 32, rng)).latent for states in (starts, goals))
    rho = {
        name: spearmanr(make_cost(name, model)(latents[:, None, None], targets)[:, 0], route_length(starts, goals))[0]
        for name in ("latent", "trm", "reach", "trm_shuffled")
    }
    assert rho["reach"] > 0.93
    assert rho["reach"] > rho["trm"] > rho["latent"]
    assert rho["reach"] > rho["latent"] + 0.1
    assert abs(rho["trm_shuffled"]) < 0.4


def test_hybrid_z_scores_within_each_problem():
    first, second = torch.tensor([[0.0, 2.0], [500.0, 100.0]]), torch.tensor([[1.0, 7.0], [3.0, 4.0]])
    costs = Hybrid(lambda *_: first, lambda *_: second, 0.5)(None, None)
    assert costs.flatten().tolist() == pytest.approx([-1.5, 1.5, 0.5, -0.5], abs=1e-4)


@pytest.mark.parametrize("turn", [2 * torch.pi, 360.0])
def test_states_differ_by_the_short_way_round_an_angle(turn):
    rising = torch.linspace(0, 0.99, 100) * turn
    switch = (torch.arange(100) % 2).float()
    states = torch.stack([(rising + turn / 2) % turn, rising, switch], 1)
    distance = StateDistance(states, torch.full((100,), 99))
    assert distance.periods.tolist() == pytest.approx([turn, torch.inf, torch.inf])
    wanted = (torch.tensor([0.03 * turn, 0.03 * turn, 1.0]) / states.std(0)).norm()
    assert distance(torch.tensor([48]), torch.tensor([51])).item() == pytest.approx(wanted.item(), rel=1e-3)
