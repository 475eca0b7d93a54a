import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.extras
def test_the_click_model_learns_from_balanced_rows_of_other_users():
    example = Path(__file__).parents[2] / "examples" / "tabular.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    share, accuracy = re.findall(r"(\d+)% clicks in training, accuracy (\S+)", output)[-1]
    assert 47 <= int(share) <= 53
    assert float(accuracy) > 0.93
    assert "users in both parts: 0" in output
