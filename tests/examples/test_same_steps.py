import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.extras
def test_a_run_that_is_killed_on_2_ranks_and_resumed_on_1_and_4_has_the_same_losses(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "same_steps.py"
    output = subprocess.check_output([sys.executable, example], text=True, cwd=tmp_path)
    assert "resumed, world size 2: 10 steps done, exit [-9, -9]" in output
    assert "resumed, world size 1: 22 steps done, exit [-9]" in output
    assert "resumed, world size 4: 30 steps done, exit [0, 0, 0, 0]" in output
    first, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first / 2
    assert float(re.search(r"at most (\S+)", output)[1]) < 1e-5
