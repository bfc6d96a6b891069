import pytest
import torch

from plannable.model.muon import Muon, orthogonalised


def test_singular_values_go_to_about_one_and_the_directions_stay():
    matrices = torch.randn(3, 12, 40, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 0, 12)[:, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalised(matrices) @ right.mT
    assert torch.allclose(core, torch.eye(12), atol=0.35)


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_steps_match_pytorchs_own(shape):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(shape, generator=generator)
    ours, theirs = (start.clone().requires_grad_() for _ in range(2))
    optimisers = (
        Muon([ours], torch.tensor(0.1), 0.1, 0.2, 0.95),
        torch.optim.Muon([theirs], 0.1, 0.1, 0.95, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(4):
        ours.grad = torch.randn(shape, generator=generator)
        theirs.grad = ours.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    assert (ours - theirs).norm() < 0.05 * (theirs - start).norm()
