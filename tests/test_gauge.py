"""Twists, spectra and turning sources against known answers, and the guard."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import local_metric

import plannable
from plannable import Agent, DistortedHandOff, Twist
from plannable.audit.conditioning import descent_rate, jacobian, positive_spectrum
from plannable.audit.gauge import flipping_strength, margin, plane_through, random_twist
from plannable.audit.identifiability import alignment_residual, hermite_correlations
from plannable.audit.straightness import turning_sources
from plannable.envs.tworoom import TwoRoom
from plannable.heads.memory import Memory

KNOWN = Twist(torch.eye(2)[None], 1.25, 0.185, 0.22, 0.22 * math.exp(-((0.25 / 0.185) ** 2)))
BETTER, WORSE, GOAL = torch.tensor([[1, 0.5], [1.64, 0], [1, 0]], dtype=torch.float64)


def test_the_known_answers():
    assert margin(replace(KNOWN, strength=0), BETTER, WORSE, GOAL) == pytest.approx(0.4096 - 0.25)
    assert margin(KNOWN, BETTER, WORSE, GOAL) == pytest.approx(-0.055839, abs=1e-6)
    assert flipping_strength(KNOWN, BETTER, WORSE, GOAL) == pytest.approx(0.765739, abs=1e-6)
    assert KNOWN.displacement() == pytest.approx(0.0045487, abs=1e-7)
    rollout = torch.linalg.qr(torch.randn(4, 2, dtype=torch.float64)).Q.T
    spectrum = positive_spectrum(rollout, local_metric(KNOWN, GOAL))
    assert float(spectrum[0] / spectrum[-1]) == pytest.approx(7.29695, abs=1e-5)
    assert descent_rate(float(spectrum[0] / spectrum[-1])) == pytest.approx(0.758948, abs=1e-6)


def test_the_three_controls():
    for harmless in (replace(KNOWN, strength=0, angle=0.7), replace(KNOWN, height=0, level=0.3)):
        assert margin(harmless, BETTER, WORSE, GOAL) == pytest.approx(0.1596)
    on_shell, twist = torch.tensor([0.6, 0.8], dtype=torch.float64), replace(KNOWN, level=0)
    assert float((twist(on_shell) - twist(GOAL)).square().sum()) == pytest.approx(0.8)


@given(st.integers(2, 40), st.integers(0, 100))
def test_a_twist_keeps_the_gaussian_and_its_displacement_is_that_of_samples(latent, seed):
    points = torch.randn(40_000, latent, generator=torch.manual_seed(seed), dtype=torch.float64)
    twist = Twist(plane_through(points[0], points[1]), latent, latent / 3).within(0.05)
    torch.testing.assert_close(twist(points).norm(dim=1), points.norm(dim=1))
    torch.testing.assert_close(replace(twist, strength=-twist.strength)(twist(points)), points)
    assert float(local_metric(twist, points[2]).det()) == pytest.approx(1)
    assert float((twist(points) - points).square().sum(1).mean()) == pytest.approx(0.05, rel=0.06)


@given(st.integers(0, 100))
def test_closed_forms_of_a_linear_system(seed):
    torch.manual_seed(seed)
    a, b, actions = 0.4 * torch.randn(3, 3), torch.randn(3, 2), torch.randn(400, 4, 2)

    def paths(actions):
        path = [torch.randn(len(actions), 3)]
        for step in actions.unbind(1):
            path.append(path[-1] @ a.T + step @ b.T)
        return torch.stack(path, 1)

    wanted = torch.cat([a.matrix_power(3 - step) @ b for step in range(4)], 1)
    found = jacobian(lambda plans: paths(plans)[:, -1], actions[0], 3)
    torch.testing.assert_close(found, wanted)
    gramian = torch.linalg.eigvalsh((wanted @ wanted.T).double()).flip(0)
    torch.testing.assert_close(positive_spectrum(found), gramian, atol=1e-4, rtol=1e-4)
    latents = paths(actions)
    turn, pushed = latents.diff(n=2, dim=1), actions.diff(dim=1) @ b.T
    share = float((turn * pushed).sum() / turn.square().sum())
    assert turning_sources(latents, actions) == pytest.approx(
        {"dynamics": 1 - share, "actions": share, "residual": 0}, abs=1e-3
    )


def test_gaussian_data_has_the_predicted_modes_and_aligns(rng):
    now = rng.normal(size=(400_000, 2))
    later = 0.8 * now + 0.6 * rng.normal(size=now.shape)
    np.testing.assert_allclose(hermite_correlations(now, later).mean(1), [0.8, 0.64, 0.512], atol=0.02)
    turned = now @ np.linalg.qr(rng.normal(size=(5, 2))).Q.T
    assert alignment_residual(turned, now - now.mean(0)) < 1e-12
    assert alignment_residual(2 * turned, now) == pytest.approx(1, abs=0.01)


@pytest.fixture(scope="module")
def model(room_model):
    return plannable.load(room_model, "cpu")


def test_the_guard_names_what_is_wrong_with_a_chart(model, rng):
    for _ in range(10):
        with pytest.raises(DistortedHandOff, match="twisted"):
            Agent(model, chart=random_twist(model.heads[Memory].latents.float(), rng).within(1e-3))
    for chart, cause in (
        (lambda z: z * torch.linspace(1, 2, 32), "stretches"),
        (torch.tanh, "bends"),
        (lambda z: z[:, 1:], "shape"),
    ):
        with pytest.raises(DistortedHandOff, match=cause):
            Agent(model, chart=chart)


@pytest.mark.parametrize("cost", ["latent", "reach"])
def test_a_rotation_is_undone(model, rng, cost):
    turn, (start, goal) = (
        torch.linalg.qr(torch.randn(32, 32)).Q,
        TwoRoom().observe(np.array([[60, 150], [170, 150]]), 32, rng),
    )
    ends, target = model.encode(start).latent.expand(1, 1, 1, -1), model.encode(goal).latent[None]
    clean = Agent(model, cost).cost(ends, target)
    for chart in (lambda z: 2 * z @ turn + 1, lambda z: z.bfloat16() @ turn.bfloat16()):
        torch.testing.assert_close(Agent(model, cost, chart=chart).cost(ends, target), clean, rtol=0.03, atol=0)


@pytest.mark.parametrize("network", ["encoder", "predictor"])
def test_a_changed_network_is_refused(model, network):
    changed = copy.deepcopy(model)
    (changed.encoder.projector if network == "encoder" else changed.predictor.head)[-1].bias.add_(0.3)
    with pytest.raises(DistortedHandOff, match=f"The {network} is not"):
        Agent(changed)
    Agent(changed, guard=False)


@pytest.mark.parametrize("method", ["realign", "refit"])
def test_repair_restores_the_ranking(model, monkeypatch, method):
    monkeypatch.setattr("plannable.audit.repair.STEPS", 400)
    latents = model.heads[Memory].latents.float()[::29]
    twist = Twist(plane_through(latents[0], latents[500]), float(latents.square().sum(1).median()), 8.0, 2.5)
    ends, goal = latents[None, :, None], latents[:1]
    agents = Agent(model), Agent(model, chart=twist, guard=False), plannable.repair(model, twist, method)
    clean, twisted, repaired = (agent.cost(ends, goal) for agent in agents)
    assert (repaired - clean).square().mean() < 0.1 * (twisted - clean).square().mean()
