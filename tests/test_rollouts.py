import numpy as np
import pytest
import torch

import plannable
from plannable import PlannableError
from plannable.envs.tworoom import TwoRoom
from plannable.heads.memory import Memory
from plannable.heads.noise import Noise
from plannable.world.rollouts import Trace

UP, DOWN = np.tile([0.0, -0.6], (5, 1)), np.tile([0.0, 0.6], (5, 1))


@pytest.fixture(scope="module")
def model(room_model):
    return plannable.load(room_model, "cpu")


def frame(x, y):
    return TwoRoom().observe(np.array([[x, y]], np.float32), 224, None)[0]


def test_each_trajectory_stops_at_its_first_event():
    latents = torch.arange(1.0, 5).view(1, 4, 1) * torch.tensor([0.1, 1, -1, 1, 1]).view(5, 1, 1)
    doubt = torch.tensor([[0, 0, 0, 0]] * 3 + [[0, 2, 2, 2], [0, 0, 0, 2]]).float()
    before = torch.cat([0 * latents[:, :1], latents[:, :-1]], 1)
    band = Trace(before, latents, doubt, torch.ones(5, 4), 10).cut(None, lambda z: (z[..., 0] - 1.5).abs() < 0.2, 0.5)
    assert (band.stop[1], band.steps[1]) == ("constraint", 2)  # which no chunk ends in
    rollout = Trace(before, latents, doubt, torch.ones(5, 4), 10).cut(
        lambda z: z[..., 0] >= 2, lambda z: z[..., 0] <= -3, 0.5
    )
    assert rollout.stop.tolist() == ["horizon", "goal", "constraint", "uncertain", "goal"]
    assert rollout.steps.tolist() == [4, 2, 3, 1, 2]
    assert rollout.latents[..., 0].isfinite().sum(1).tolist() == rollout.steps.tolist()
    assert torch.equal(rollout.aleatoric.isnan(), rollout.latents[..., 0].isnan())
    assert rollout.epistemic.max() == 1


def test_the_limit_of_16_chunks(model):
    state, actions = model.encode(frame(60, 120)), np.concatenate([UP, DOWN] * 10)
    rollout = model.rollout(state, actions)
    assert (rollout.steps, rollout.stop, rollout.latents.shape, rollout.illustrative) == (16, "horizon", (16, 32), None)
    illustrative = model.rollout(state, actions, illustrative=True).illustrative
    assert illustrative.shape == (20, 32)
    torch.testing.assert_close(illustrative[:16], rollout.latents)


def test_an_observation_serves_as_a_goal(model):
    rollout = model.rollout(model.encode(frame(60, 160)), np.concatenate([UP] * 6), goal=frame(60, 115))
    assert (rollout.steps, rollout.stop) == (3, "goal")
    with pytest.raises(PlannableError, match="booleans"):
        model.rollout(model.encode(frame(60, 160)), UP, constraint=lambda z: z)


def test_the_unfamiliar_is_refused_and_the_familiar_is_not(model, tmp_path):
    fresh = plannable.collect("tworoom", tmp_path / "fresh", 200, steps=25, seed=9)
    frames, actions = np.stack([e.observations["pixels"][0] for e in fresh]), np.stack([e.actions for e in fresh])
    assert (model.rollout(model.encode(frames), actions).stop == "uncertain").mean() <= 0.08
    for odd in ((frames[..., ::-1], actions), (frames, 3 * actions)):
        rollout = model.rollout(model.encode(odd[0]), odd[1])
        assert (rollout.stop == "uncertain").mean() >= 0.95
        assert rollout.latents[rollout.steps == 0].isnan().all()
        assert (rollout.epistemic.diff() >= 0).all()


def test_batch_axes_broadcast(model):
    states, actions = model.encode(np.stack([frame(60, 120), frame(170, 90)])), np.stack([UP, DOWN, 0 * UP])
    rollout = model.rollout(states, actions[None])
    assert rollout.latents.shape == (2, 3, 1, 32)
    torch.testing.assert_close(rollout.latents[1, 0], model.rollout(states[1], UP).latents)
    torch.testing.assert_close(model.rollout(states, UP).epistemic, rollout.epistemic[:, 0], rtol=1e-2, atol=0)
    with pytest.raises(PlannableError, match="batch shape"):
        model.rollout(states, actions)


def test_a_tree_holds_the_rollouts_of_its_paths(model):
    state = model.encode(frame(60, 140))
    tree = model.branch(state, lambda states: np.stack([UP, DOWN, 9 * UP, 0 * UP]), 3, 3, goal=frame(60, 110))
    assert set(tree.stop) == {"", "uncertain", "goal", "horizon"}
    assert torch.bincount(tree.depth).tolist() == [0, 3, 6, 9]
    for node in range(len(tree)):
        rollout = model.rollout(state, tree.actions[tree.path(node)].flatten(0, 1), goal=frame(60, 110))
        assert rollout.stop == (tree.stop[node] or "horizon")
        torch.testing.assert_close(tree.latents[node], rollout.latents[-1], equal_nan=True, atol=1e-4, rtol=0)
    assert model.branch(state, lambda states: 0 * UP[None], k=1, depth=30).depth.max() <= 16


def test_similar_trajectories_come_from_the_data(model, room_data):
    found = model.similar(model.encode(frame(60, 120)), count=4, chunks=2)
    assert len({moment.episode for moment in found}) == 4
    assert [moment.distance for moment in found] == sorted(moment.distance for moment in found)
    for moment in found:
        episode, span = room_data[moment.episode], slice(moment.step, moment.step + 11, 5)
        assert np.linalg.norm(episode.state[moment.step] - (60, 120)) < 6
        np.testing.assert_array_equal(moment.actions, episode.actions[moment.step :][: len(moment.actions)])
        np.testing.assert_allclose(moment.latents, model.encode(episode.observations["pixels"][span]).latent, atol=0.01)


def test_nearest_agrees_with_brute_force():
    torch.manual_seed(0)
    points = (torch.randn(20_050, 5) @ torch.randn(5, 16)).sin()
    latents, queries, blank = points[50:], points[:50], torch.zeros(20_000, 1)
    memory = Memory.build(Memory.Settings(), latents, blank, blank, torch.tensor([20_000]), torch.tensor([0]))
    wanted = torch.cdist(queries, latents).topk(10, largest=False).indices
    hits = [torch.isin(memory.nearest(query, 10)[0], rows) for query, rows in zip(queries, wanted, strict=True)]
    assert torch.stack(hits).float().mean() >= 0.95


@torch.no_grad()
def test_noise_head_against_plain_references():
    torch.manual_seed(0)
    head, residual = Noise(Noise.Settings(), 6, 2), torch.randn(6)
    features = 3 * head(torch.randn(6), torch.randn(2))
    own, factors = head.covariance(features)
    normal = torch.distributions.LowRankMultivariateNormal(torch.zeros(6), factors.T, own.square())
    wanted = -normal.log_prob(residual) - 3 * np.log(2 * np.pi)
    torch.testing.assert_close(head.negative_log_likelihood(features, residual), wanted)
    samples = head.sample(features, torch.randn(100_000, 6 + head.settings.rank))
    torch.testing.assert_close(samples.T.cov(), normal.covariance_matrix, atol=0.02, rtol=0.03)
    assert head.variance(features).item() == pytest.approx(samples.var(0).mean().item(), rel=0.03)
    masked = head.change(torch.nn.functional.dropout(features.expand(50_000, -1), head.settings.dropout))
    assert head.disagreement(features).item() == pytest.approx(masked.var(0).mean().item(), rel=0.03)
