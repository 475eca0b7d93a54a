"""The machine and the text that a result was measured on."""

import os
import platform
import re
from pathlib import Path

import numpy as np
import psutil

from benchmarks.workloads import NOVELS


def cores() -> int:
    return len(os.sched_getaffinity(0))


def conditions() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{cores()} cores of {model[1] if model else platform.machine()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, "
        f"Python {platform.python_version()}, NumPy {np.__version__}; text: `{NOVELS.name}`"
    )
