"""Costs, optimisers and the agent."""
