"""PushT: push a T-shaped block with a round agent, as in Diffusion Policy (Chi et al., 2023)."""
