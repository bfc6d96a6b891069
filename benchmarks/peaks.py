"""Peak memory in MB, on Linux."""

import ctypes
import re
import subprocess
import sys
import time
from pathlib import Path


def _megabytes(pid, field):
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1000 if found else 0


def private_peak(*arguments):
    """Of a command: memory that no file backs."""
    peak, command = 0, [sys.executable, "-m", "plannable", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None:
            peak = max(peak, _megabytes(job.pid, "RssAnon"))
            time.sleep(0.02)
    assert not job.returncode
    return peak


def resident_peak(work, pid):
    """Of a process, while `work` runs."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    work()
    return _megabytes(pid, "VmHWM")


def added_peak(work):
    """What `work` adds to this process, once the heap has given back what earlier work freed."""
    ctypes.CDLL(None).malloc_trim(0)
    before = _megabytes("self", "VmRSS")
    return resident_peak(work, "self") - before
