"""The one exception that users are meant to see."""


class PlannableError(ValueError):
    """Bad input or a failed job. The message names the cause and the way out."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise PlannableError(message)


def require_positive(**values: float | None) -> None:
    """Refuse zero, negative and non-finite settings. `None` means that a setting is absent."""
    for name, value in values.items():
        require(value is None or 0 < value < float("inf"), f"{name} must be positive, but is {value}.")
