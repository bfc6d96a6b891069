"""Put the figures of a comparison with a log into words, for a terminal, a finding or a report."""

from collections.abc import Mapping
from typing import Any

Summary = Mapping[str, Any]
AGENT, PICTURE, WRONG = "agent", "agent, picture as goal", "agent, wrong goal"
HOLD, LINE, LOG = "holding still", "straight line", "log"
VERDICTS = {
    "better": "The agent beats holding still.",
    "mixed": "The agent has not clearly beaten holding still, both in its first chunk and over its whole path.",
    "worse": "The agent is no better than holding still. Do not run it on a robot.",
    "undecidable": "The log cannot judge this agent, since its actions are no targets and need not go the direct way.",
}


def sentences(summary: Summary) -> list[str]:
    own, logged, at_goal = summary["rows"][AGENT], summary["rows"][LOG], summary["at_goal"]
    return [
        VERDICTS[summary["verdict"]],
        f"From {summary['starts']} starts in {len(summary['episodes'])} held-out episodes, with goals "
        f"{summary['ahead']} steps ahead, its first chunk has {_within(own, 'relative_error')} of the error of holding "
        f"still, and its whole path a fidelity of {_within(own, 'fidelity')}.",
        f"It reverses on {own['reversals']:.0%} of steps, and the log on {logged['reversals']:.0%}. With its start as "
        f"its goal, it drifts by up to {at_goal['drift']:.2g}, with the status {_shares(at_goal['statuses'])}.",
    ]


def table(summary: Summary) -> list[list[str]]:
    """Its first row is the header."""
    header = ["", "Error over holding still", "Fidelity", "Largest jump", "At the limit", "Reversals", "Status"]
    return [header] + [
        [
            name,
            *(_within(row, figure) for figure in ("relative_error", "fidelity")),
            *(f"{row[figure]:.1%}" for figure in ("largest_jump", "at_limit", "reversals")),
            _shares(row["statuses"]),
        ]
        for name, row in summary["rows"].items()
    ]


def _within(row: Summary, figure: str) -> str:
    low, high = row[f"{figure}_interval"]
    return f"{row[figure]:.0%} ({100 * low:.0f} to {100 * high:.0f})"


def _shares(statuses: Mapping[str, float]) -> str:
    return ", ".join(f"{status} {share:.0%}" for status, share in statuses.items())
