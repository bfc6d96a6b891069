"""Plain versions of what the library computes with caches and shortcuts."""

import torch
import torch.nn.functional as F


def randomised(module, seed=0):
    """Zero-initialised gates would hide most of a predictor, and fresh BatchNorm statistics most of a norm."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                noise = torch.randn(tensor.shape, generator=generator)
                scale = 0.5 / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 0.1
                tensor.add_(noise.abs() if "running_var" in name else noise * scale)
    return module.eval()


def predict_window(predictor, latents, actions):
    config, width = predictor.config, predictor.config.width
    x = latents + predictor.position[: latents.shape[1]]
    phases = x @ predictor.waves.frequencies
    x = predictor.embed(torch.cat([x, phases.sin(), phases.cos()], -1))
    if predictor.recall is not None:
        weights = predictor.recall.weight.chunk(config.history - 1, 1)
        for time in range(latents.shape[1]):
            for back, weight in enumerate(weights[:time]):
                at = time - back
                motion = [latents[:, at] - latents[:, at - 1], actions[:, at - 1], torch.ones(len(x), 1)]
                x[:, time] += torch.cat(motion, 1) @ weight.T
    parts = iter(predictor.condition(actions).split(width, -1))

    def residual(x, layer):
        shift, scale, gate = next(parts), next(parts), next(parts)
        return x + gate * layer(F.layer_norm(F.layer_norm(x, (width,), eps=1e-6) * (1 + scale) + shift, (width,)))

    for block in predictor.blocks:

        def attention(x, block=block):
            q, k, v = block.qkv(x).unflatten(-1, (3, config.heads, -1)).permute(2, 0, 3, 1, 4)
            return block.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))

        x = residual(residual(x, attention) if config.heads else x, block.mlp)
    return predictor.head(F.layer_norm(x, (width,))) + (0 if config.projector else latents)


def rollout(predictor, latents, actions):
    known, history = latents.shape[1], predictor.config.history
    for end in range(known, actions.shape[1] + 1):
        window = slice(max(0, end - history), end)
        latents = torch.cat([latents, predict_window(predictor, latents[:, window], actions[:, window])[:, -1:]], 1)
    return latents[:, known:]


def relative_error(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


def local_metric(chart, latent):
    """G = DTᵀDT."""
    derivative = torch.autograd.functional.jacobian(chart, latent)
    return derivative.T @ derivative
