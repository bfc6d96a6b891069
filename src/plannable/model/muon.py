"""Muon (Jordan et al., 2024) steps along the orthogonal factor of each matrix's momentum.

PyTorch's own works on one matrix at a time, and insists on bfloat16, which most CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from plannable.runtime.devices import fast_dtype

NARROWEST = 8  # rows or columns of a matrix that is worth orthogonalising


def suits(parameter: Tensor) -> bool:
    """Convolutions are left out, since keypoints settle in worse places under its steps."""
    return parameter.ndim == 2 and min(parameter.shape) >= NARROWEST


def orthogonalised(wide: Float[Tensor, "n rows columns"]) -> Float[Tensor, "n rows columns"]:
    """Take the singular values to about 1, by five Newton–Schulz iterations with the published coefficients."""
    x = (wide / (torch.linalg.matrix_norm(wide, keepdim=True) + 1e-12)).to(fast_dtype(wide.device))
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Muon(torch.optim.Optimizer):
    """A step's root mean square is `size` times the rate, so that it shares AdamW's rate (Liu et al., 2025)."""

    def __init__(self, matrices: Sequence[Tensor], rate: Tensor, decay: float, size: float, momentum: float) -> None:
        alike = defaultdict(list)
        for matrix in matrices:
            alike[_wide(matrix).shape].append(matrix)
        groups = [{"params": group} for group in alike.values()] or [{"params": []}]
        super().__init__(groups, {"lr": rate, "weight_decay": decay, "size": size, "momentum": momentum})
        self.state.update({matrix: {"momentum": torch.zeros_like(matrix)} for matrix in matrices})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (matrices := [matrix for matrix in group["params"] if matrix.grad is not None]):
                continue
            gradients, momenta = [x.grad for x in matrices], [self.state[x]["momentum"] for x in matrices]
            torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
            ahead = torch.stack([_wide(x) for x in torch._foreach_lerp(gradients, momenta, group["momentum"])])
            steps = orthogonalised(ahead) * (group["lr"] * group["size"] * ahead.shape[-1] ** 0.5)
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            for matrix, step in zip(matrices, steps, strict=True):
                _wide(matrix).sub_(step)


def _wide(matrix: Tensor) -> Float[Tensor, "rows columns"]:
    return matrix.T if len(matrix) > matrix.shape[1] else matrix
