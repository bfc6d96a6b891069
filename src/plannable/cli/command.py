"""What every command shares."""

import pkgutil
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from plannable.data.images import PICTURE_SUFFIXES
from plannable.data.schema import Schema
from plannable.runtime.errors import PlannableError, require
from plannable.runtime.progress import Progress

Output = dict[str, Any]
Overwrite = Annotated[bool, tyro.conf.arg(help="Replace existing output.")]
Device = Annotated[str, tyro.conf.arg(help="auto (CUDA, then MPS, then the CPU), cpu, cuda, cuda:N or mps.")]


@dataclass(frozen=True, kw_only=True)
class Command:
    json: bool = False
    """Print one JSON object on stdout."""

    def run(self, progress: Progress) -> Output:
        raise NotImplementedError

    def given(self, names: str) -> dict[str, Any]:
        """Pick the options that the library's function takes as they are."""
        return {name: getattr(self, name) for name in names.split()}

    def summarise(self, output: Output) -> str:
        return described(output)

    def status(self, output: Output) -> int:
        """Give the status to exit with."""
        return 0


def imported(option: str, name: str) -> Any:
    """Import the user's own function, whose module may lie in the current folder."""
    sys.path.append(str(Path.cwd()))
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise PlannableError(f"{option} {name} cannot be imported ({error}). Give MODULE:FUNCTION.") from None
    require(callable(function), f"{option} {name} is not a function. Give MODULE:FUNCTION.")
    return function


def parsed_goal(given: Sequence[str]) -> Any:
    """Read a goal from the words of a command line, if there are any."""
    from plannable.tasks.goals import Examples, Reward, Values

    if not given:
        return None
    if given[0] == "reward" and (len(given) == 1 or (len(given) == 2 and ":" in given[1])):
        return Reward(*(imported("--task reward", name) for name in given[1:]))
    if all(word.lower().endswith(PICTURE_SUFFIXES) for word in given):
        return Examples(list(given)) if len(given) > 1 else given[0]
    if len(given) == 1 and "/" in given[0] and Path(given[0]).is_dir():
        return Examples(given[0])
    if all(re.fullmatch(r"[^=]+=\S+", word) for word in given):
        pairs = (word.split("=", 1) for word in given)
        return Values({name: text.split(",") if "," in text else text for name, text in pairs})
    return " ".join(given)


def described(output: Output) -> str:
    """Give an outline, in which a schema is told in words."""
    text = outline({key: value for key, value in output.items() if key != "schema"})
    return f"{text}\n{Schema.from_json(output['schema']).summary()}" if "schema" in output else text


def outline(content: Mapping[str, Any], indent: str = "") -> str:
    lines = []
    for key, value in content.items():
        label = f"{indent}{key}:"
        nested = isinstance(value, Mapping) and value
        lines.append(f"{label}\n{outline(value, indent + '  ')}" if nested else f"{label} {brief(value)}")
    return "\n".join(lines)


def brief(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(brief, value)) or "none"
    return f"{value:.3g}" if isinstance(value, float) else "none" if value is None else str(value)


def fitted_summary(model: Output) -> str:
    """Give the held-out errors of a model's description, and end with the verdict on its agent."""
    from plannable.evaluation.verdict import sentences

    return "\n".join(
        [held_out_summary(model["held_out"]), *(sentences(model["offline"]) if "offline" in model else ())]
    )


def held_out_summary(errors: Mapping[str, Any]) -> str:
    lines = [
        f"On {errors['episodes']} held-out episodes, after {errors['chunks']} chunks:",
        f'  error {errors["error"]:.3f} of "nothing changes"; {errors["shuffled_error"]:.3f} with shuffled actions',
        f"  straightness {brief(errors['straightness'])}, effective rank {errors['effective_rank']:.1f}",
    ]
    if "probe_r2" in errors:
        lines.append(f"  linear probe R² by state dimension: {brief(errors['probe_r2'])}")
        lines.append(f"  the same, from predicted latents: {brief(errors['predicted_state_r2'])}")
        lines += ["  The model also observes that state, so the probe shows little."] * errors.get(
            "probes_input", False
        )
    return "\n".join(lines)
