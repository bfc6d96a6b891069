"""Run the named timings, by default all, on the best device here."""

import importlib
import sys

from benchmarks.timing import hardware

TIMINGS = ("agreement", "planning", "replanning", "training", "sampling", "decision", "memory")

if __name__ == "__main__":  # the peer's loader workers import this file again
    print(hardware())
    for name in sys.argv[1:] or TIMINGS:
        print(f"\n## {name}\n", flush=True)
        importlib.import_module(f"benchmarks.{name}").main()
