import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.extras


def run(name, folder):
    """Its output, once it is known that its data code has at most five lines."""
    example = Path(__file__).parents[2] / "examples" / name
    source = example.read_text()
    (data,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == "data")
    assert data.end_lineno - data.lineno <= 5
    assert source.count("sl.") == ast.get_source_segment(source, data).count("sl.")
    return subprocess.check_output([sys.executable, example], text=True, cwd=folder)


def test_the_image_classifier_learns(tmp_path):
    output = run("image_classifier.py", tmp_path)
    first, _, last = map(float, re.findall(r"loss (\S+)", output))
    assert "['across', 'down']" in output
    assert last < first / 2


def test_speech_comes_in_batches_of_bounded_duration(tmp_path):
    output = run("speech_batches.py", tmp_path)
    assert 25 < max(map(float, re.findall(r"clips in (\S+) s", output))) <= 30
    assert int(re.search(r"\n80 clips, (\d+)% padding", output)[1]) < 10
