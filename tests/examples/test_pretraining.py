import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.extras
def test_the_pretraining_example_learns_from_a_mix_that_changes(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "pretraining.py"
    output = subprocess.check_output([sys.executable, example], text=True, cwd=tmp_path)
    first, _, last = map(float, re.findall(r"loss (\S+)", output))
    _, half, whole = map(ast.literal_eval, re.findall(r"{.*}", output))
    assert last < first / 2
    assert (sum(half.values()), sum(whole.values())) == (30 * 512, 60 * 512)
    assert half["code"] / (30 * 512) == pytest.approx(1 / 4, abs=0.03)
    assert (whole["code"] - half["code"]) / (30 * 512) == pytest.approx(3 / 4, abs=0.03)
