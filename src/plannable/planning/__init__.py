"""Costs, optimisers and the guard."""
