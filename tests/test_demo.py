import re
import subprocess
import sys
from pathlib import Path

import pytest

DEMO = Path(__file__).resolve().parents[1] / "examples" / "demo.py"


def demo(*arguments):
    return subprocess.run([sys.executable, DEMO, *arguments], capture_output=True, text=True)


def check_learns(done):
    assert done.returncode == 0, done.stderr
    epochs = re.findall(r"loss ([\d.]+), [\d,]+ rows/s, padding ([\d.]+)%", done.stdout)
    losses = [float(loss) for loss, _ in epochs]
    assert len(losses) == 4
    assert re.search(r"on threads; the kernel made ([\d,]+) of \1 batches", done.stdout)
    assert losses == sorted(set(losses), reverse=True)
    assert all(float(padding) < 30 for _, padding in epochs)


@pytest.mark.extras
def test_the_loss_falls_on_pythons_own_documentation():
    check_learns(demo())


def test_the_loss_falls_on_a_text_of_ones_own(tmp_path):
    (tmp_path / "a.txt").write_text("alone\n" + "the cat sat on the mat\na dog ran\n" * 100)
    check_learns(demo(tmp_path / "a.txt"))


def test_a_missing_text_gives_one_line():
    done = demo("missing.txt")
    assert done.returncode == 1
    assert done.stderr.startswith("demo: missing.txt: no such file")
    assert done.stderr.count("\n") == 1
