"""The world model: a pure forward simulator that never chooses an action."""
