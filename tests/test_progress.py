"""When an agent has reached its goal, and when it is stuck."""

import numpy as np
import pytest

from plannable.model.recipe import Safety
from plannable.policy.progress import ProgressWatch


def told(gaps, remaining=None):
    watch, statuses = ProgressWatch(1, Safety()), []
    for gap, steps in zip(gaps, gaps if remaining is None else remaining, strict=True):
        watch.see(np.array([gap], float), np.array([steps], float))
        statuses.append("r" if watch.is_reached[0] else "s" if watch.is_stuck[0] else ".")
    return "".join(statuses), bool(watch.drifts[0])


@pytest.mark.parametrize(
    ("gaps", "statuses", "drifts"),
    [
        ([0, 0.2, 0.9], "rrr", False),  # it starts there, and noise does not wake it
        ([9, 4, 0.8, 0.4, 0.2, 0.1, 0.01], "......r", False),  # it goes on while it gains
        ([9, 0.5, 0.6, 0.5, 0.55], "....r", False),  # the goal's picture cannot be matched any better
        ([9, 0, 9], "...", False),  # it flies through
        ([0, 0.5, 3, 0.5, 0], "rr..r", True),  # it does not stay put
        ([9, 9, 9.2, 8.9, 9, 9, 9, 9, 5], ".....sss.", False),
        (200 - 2.5 * np.arange(20), "." * 20, False),  # slow progress adds up
        (40 - np.arange(8), ".....sss", False),  # but creeping does not
    ],
)
def test_statuses_of_known_histories(gaps, statuses, drifts):
    assert told(gaps) == (statuses, drifts)


def test_a_goal_that_is_no_place_is_neither_reached_nor_stuck():
    assert told([0] * 10, [np.nan] * 10)[0] == "." * 10
