"""Library code never prints: it reports to a callback."""

from collections.abc import Callable

Progress = Callable[[str, float, str], None]
"""Called with a task's name, the fraction of it that is done, and a short note."""


def silent(task: str, done: float, note: str) -> None:
    """Report nothing."""
