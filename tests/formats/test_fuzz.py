import subprocess
import sys
from pathlib import Path

import pytest

FUZZ = Path(__file__).resolve().parents[2] / "scripts" / "fuzz"


@pytest.mark.extras
@pytest.mark.parametrize("target", ["header", "zip", "manifest", "arrow"])
def test_only_our_own_errors_come_out_of_a_parser(tmp_path, target):
    command = [sys.executable, FUZZ, target, "--runs", "5000", "--seed", "1"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == f"{target}: 5,000 executions, no failure\n", result.stderr
