"""One policy, from an observation to a chunk, and what wraps it: stepping, limits, recording and real time."""
