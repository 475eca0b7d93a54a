import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.extras


@pytest.fixture
def one_thread(monkeypatch):
    """On busy cores, torch's threads spend most of a small step waiting for each other."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def run(name, folder, *arguments):
    example = Path(__file__).parents[2] / "examples" / name
    output = subprocess.check_output([sys.executable, example, *arguments], text=True, cwd=folder)
    return output, [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_the_torch_classifier_tells_the_topics_of_held_out_paragraphs(tmp_path, one_thread):
    output, _ = run("torch_classifier.py", tmp_path)
    accuracy, commonest_class = map(float, re.findall(r"([\d.]+)%", output))
    assert accuracy > 70 > 50 > commonest_class


def test_the_torch_classifier_takes_a_table_with_columns_of_other_names(tmp_path, one_thread):
    rows = ['"Where is my card, please?",card', "I forgot my PIN.,pin"] * 100
    (tmp_path / "table.csv").write_text("\n".join(["query,intent", *rows]))
    output, _ = run("torch_classifier.py", tmp_path, "table.csv", "--text=query", "--label=intent")
    assert "accuracy 100.0% on 40 texts" in output


def test_the_jax_loop_learns_and_compiles_once_a_width(tmp_path):
    output, (first, _, last) = run("jax_loop.py", tmp_path)
    assert last < first / 2
    assert "compiled for [(64, 8), (64, 16), (64, 32)]" in output


def test_the_lightning_recipe_resumes_mid_epoch(tmp_path):
    output, losses = run("lightning_recipe.py", tmp_path)
    steps = re.findall(r"epoch (\d): .* over (\d+) steps", output)
    assert steps == [("0", "20"), ("1", "10"), ("1", "10"), ("2", "20")]
    assert losses[-1] < losses[0] / 2


def test_the_accelerate_recipe_resumes_to_the_same_losses(tmp_path):
    _, losses = run("accelerate_recipe.py", tmp_path)
    assert len(losses) == 6
    assert losses[:3] == losses[3:]


def test_the_trainer_recipe_learns_and_resumes_to_the_same_loss(tmp_path):
    output, (before, unbroken, resumed) = run("trainer_recipe.py", tmp_path)
    assert unbroken == resumed < before / 2, output


def test_ddp_killed_on_two_ranks_resumes_on_three_with_every_row_once(tmp_path):
    output, (before, after) = run("ddp_resume.py", tmp_path)
    assert "2 ranks: steps [12, 12], exit [-9, -9]" in output
    assert re.search(r"3 ranks: steps \[(\d+), \1, \1\], exit \[0, 0, 0\]", output)
    assert "2000 rows trained on, 2000 distinct, of 2000" in output
    assert after < before


def test_packed_attention_equals_attention_on_each_sequence(tmp_path):
    assert "each sequence alone: True" in run("packed_attention.py", tmp_path)[0]
