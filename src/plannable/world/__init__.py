"""The world model as users see it: its networks and heads together, its rollouts, and its files."""
