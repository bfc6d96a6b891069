"""`torch.compile`, for machines that may have no compiler."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

MAX_SHAPES = 64  # compiled variants of one function; further shapes run uncompiled


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled on first use for each shape. If that fails, it runs as it is from then on."""
    from torch._dynamo import config, exc

    current = torch.compile(function, dynamic=False)

    def call(*arguments: Any) -> Any:
        nonlocal current
        if config.recompile_limit < MAX_SHAPES:  # each thread has a limit of its own
            config.recompile_limit = MAX_SHAPES
        try:
            return current(*arguments)
        except (exc.BackendCompilerFailed, exc.ShortenTraceback) as error:
            logging.getLogger(__name__).info("Running %s uncompiled: %s", function.__name__, error)
            current = function
            return function(*arguments)

    return call
