"""The adapters follow a step size and a recipe that change at a resume, and refuse a schedule."""

from pathlib import Path

import numpy as np
import pytest

import shardloader as sl

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore:::lightning")]
FRAMEWORKS = ("lightning", "accelerate", "trainer")


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.chdir(tmp_path)
    import steps_job

    return steps_job


def load(rows, sizes, total):
    return sl.load({"row": np.arange(200.0)}, rows, steps=sl.Steps(sizes, total=total))


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_resume_goes_on_with_larger_steps_and_batches(job, name, first):
    (loader := load(2, 2, first + job.SAVED_AT)).seek(first)
    before = job.trained(name, loader, 1, "run", group=2)["trained"]
    after = job.trained(name, load(3, 4, first + 5), 1, "run", resume=True, group=4)["trained"]
    assert [len(batch) for batch in before + after] == [2] * 6 + [3] * 8
    assert np.concatenate(before + after).tolist() == list(range(4 * first, 4 * first + 36))


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_schedule_of_step_sizes_is_refused(job, name):
    with pytest.raises(sl.ConfigError, match="steps go from 2 to 4 batches"):
        job.trained(name, load(2, {0: 2, 3: 4}, 5), 1, "run", group=2)


def test_lightning_refuses_a_schedule_in_a_bare_loader(job):
    trainer = job.lightning.Trainer(accelerator="cpu", barebones=True, max_epochs=1)
    steps = sl.Steps({0: 2, 3: 4}, total=5)
    loader = sl.load({"row": np.arange(200.0)}, 2, steps=steps, output="torch")
    with loader, pytest.raises(sl.ConfigError, match="steps go from 2 to 4 batches"):
        trainer.fit(job.Model(), loader)
