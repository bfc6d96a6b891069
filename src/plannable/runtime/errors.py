"""The exceptions that users are meant to see."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class PlannableError(ValueError):
    """Bad input or a failed job. The message names the cause and the way out."""


class DistortedHandOff(PlannableError):
    """The latents that the planner would score are not those that the model was fitted with."""

    def __init__(self, problem: str, fix: str, cause: str = "twisted hand-off") -> None:
        super().__init__(problem, fix, cause)
        self.problem, self.fix, self.cause = problem, fix, cause

    def __str__(self) -> str:
        return f"{self.problem} {self.fix}"


def require(condition: object, message: str) -> None:
    if not condition:
        raise PlannableError(message)


def required[T](value: T | None, message: str) -> T:
    if value is None:
        raise PlannableError(message)
    return value


def require_positive(**values: float | None) -> None:
    """Refuse zero, negative and non-finite settings. `None` means that a setting is absent."""
    for name, value in values.items():
        require(value is None or 0 < value < float("inf"), f"{name} must be positive, but is {value}.")


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Start the message of any error within with where it happened."""
    try:
        yield
    except PlannableError as error:
        raise PlannableError(f"{place}: {error}") from None


def is_out_of_memory(error: BaseException) -> bool:
    """torch reports it as a RuntimeError, in words that depend on the device."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(x in str(error) for x in words))


def optional_import(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise PlannableError(f'This needs {error.name}. Install it with `pip install "plannable[{extra}]"`.') from None
