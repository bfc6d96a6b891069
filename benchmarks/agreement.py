"""Our latents and 5-chunk rollouts against the peer's, on its checkpoint."""

import numpy as np
import torch

from benchmarks import peer
from benchmarks.timing import DEVICE, header, row
from plannable import State
from plannable.inference.folding import compile_between_products, optimised

relative_error = peer.REFERENCE["relative_error"]


@torch.no_grad()
def main():
    torch.backends.cudnn.allow_tf32 = False  # so that the peer's float32 is float32
    theirs, ours = peer.both_models()
    images = np.stack([episode.observations["pixels"][:11:5] for episode in peer.dataset()][:4])
    fast = optimised(ours)
    compile_between_products(fast)
    header("Path", "Known frames", "Latents", "5-chunk rollouts")
    for name, model in (("float32", ours), ("fast", fast)):
        for known in (1, 3):
            chunks = torch.randn(4, 1, known + 4, 10, device=DEVICE)
            wanted = theirs.rollout({"pixels": peer.pixels(images[:, None, :known])}, chunks)["predicted_emb"][:, 0]
            latents = model.encode(images[:, :known]).latent
            predicted = model.predict(State(latents, chunks[:, 0, : known - 1]), chunks[:, 0, known - 1 :])
            errors = (relative_error(latents, wanted[:, :known]), relative_error(predicted, wanted[:, known:]))
            row(name, known, *(f"{error:.1e}" for error in errors))
    torch.backends.cudnn.allow_tf32 = True
