"""`scripts/check_gpu`, on the CPU."""

import re
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).resolve().parents[1] / "scripts"
pytestmark = pytest.mark.extras


def test_every_check_is_right_on_the_cpu(run_with_frameworks, tmp_path):
    output = run_with_frameworks(SCRIPTS / "check_gpu", "--device=cpu", cwd=tmp_path)
    groups = set(re.findall(r"^ok +(\w+):", output, re.M))
    assert groups >= {"paths", "forms", "lag", "writes", "captures", "jax"}


def test_one_changed_value_and_a_lost_batch_are_noticed(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(SCRIPTS)
    import torch
    from gpu_checks.data import Data
    from gpu_checks.trainer import Trainer

    case, trainer = Data(tmp_path, tiny=True).small, Trainer(torch.device("cpu"))
    with case.load(output="torch") as loader:
        batches = list(loader)
    trainer.consume(batches, case.expected)
    with pytest.raises(ValueError, match="longer"):
        trainer.consume(batches[:-1], case.expected)
    batches[3]["ids"][-1, -1] += 1
    with pytest.raises(AssertionError, match="batch 3 has other values"):
        trainer.consume(batches, case.expected)
