import re
import runpy
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.extras
def test_the_example_learns_while_its_batches_and_lines_grow(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "growing_batches.py"))
    lines = re.findall(r"step (\d+): loss (\S+) on (\d+) x \(2, (\d+)\)", capsys.readouterr().out)
    steps, losses, counts, lengths = np.array(lines, float).T.tolist()
    assert steps == [0, 10, 25, 29, 39]
    assert counts == [1, 2, 4, 4, 4]
    assert lengths == [32, 32, 32, 32, 128]
    assert losses[-1] < losses[0] / 2
    assert (example["checkpoint"]["step"], example["checkpoint"]["within"]) == (30, [])
