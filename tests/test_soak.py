"""`scripts/soak`, for a short time."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[1] / "scripts" / "soak"


@pytest.mark.extras
def test_a_short_soak_gives_the_stream_of_no_workers():
    said = subprocess.check_output([sys.executable, SOAK, "--kills", "30"], text=True)
    assert re.search("matched on threads: .* interrupts.*\n.*on processes: .* 30 kills", said)
